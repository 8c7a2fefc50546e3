"""The trigger search over a batch, and over the batch together with those before it."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from sluice.defence.records import Alarm, BatchTest, Detector, Picture
from sluice.defence.statistics import percentiles
from sluice.defence.tensors import as_bytes
from sluice.defence.triggers import MIN_IMAGES, Marked, Search, Trigger, find_triggers
from sluice.images.decode import encode_png
from sluice.stages.screening.alarms import alarm
from sluice.stages.screening.candidates import Candidates
from sluice.stages.selection import Labelled, Selection

_REMEMBERED = 5000
_CAPTIONS = {
    "thumbnail": "The recovered pattern, with its contrast raised",
    "corners": "The recovered pattern: the images' four corners, joined",
    "ends": "The recovered pattern: the images' four corner regions, joined",
    "grain": "The recovered pattern: fine detail, folded into one tile",
    "texture": "Where the images' finest detail was dulled or sharpened, as by a warp",
    "spot": "The recovered patch, enlarged",
}
_PICTURE_SIDE = 192


@dataclass(frozen=True)
class TriggerSearch:
    carriers: Tensor
    scores: Tensor
    alarms: list[Alarm]
    test: BatchTest
    detector: Detector


def search_triggers(batch: Candidates, seen: Tensor) -> TriggerSearch:
    """`seen` is the class that the inspector takes each image for."""
    carriers, scores = torch.zeros(len(batch), dtype=torch.bool), torch.zeros(len(batch))
    found: dict[int, list[tuple[Trigger, int]]] = defaultdict(list)
    earlier, earlier_labels = _earlier(batch)
    trusted = torch.empty(0)
    for window in batch.windows():
        search = _search(batch, batch.images[window], batch.labels[window])
        scores[window], trusted = search.scores, search.trusted_scores
        for trigger in search.triggers:
            if _is_another_class(trigger, seen[window[trigger.members]]):
                continue
            carriers[window[trigger.members]] = True
            found[trigger.label].append((trigger, 0))
        if not len(earlier):
            continue
        # A few images a batch add up. Batches differ in honest ways too, so only a clear pattern counts here.
        rest = window[~carriers[window]]
        both = (
            Selection.joined([batch.images[rest], earlier]),
            torch.cat([batch.labels[rest], earlier_labels]),
        )
        for trigger in _search(batch, *both).triggers:
            new = trigger.members[trigger.members < len(rest)]
            if trigger.apart and 0 < len(new) < len(trigger.members):
                carriers[rest[new]] = True
                found[trigger.label].append((trigger, len(trigger.members) - len(new)))

    alarms = [_alarm(batch, label, triggers, carriers, scores) for label, triggers in sorted(found.items())]
    if alarms:
        test = BatchTest(
            name="trigger", result="alarm", detail=f"{int(carriers.sum()):,} images carry a pattern."
        )
    elif torch.cat([batch.labels, earlier_labels]).bincount(minlength=1).max() < MIN_IMAGES:
        test = BatchTest(
            name="trigger", result="not applicable", detail=f"It takes {MIN_IMAGES} images of a label."
        )
    else:
        test = BatchTest(name="trigger", result="passed", detail="No pattern goes with one label.")
    trusted = trusted[~trusted.isnan()]
    detector = Detector(
        name="Match with a pattern",
        column="score_trigger",
        cutoff=1,
        trusted=percentiles(trusted) if len(trusted) else (),
    )
    return TriggerSearch(carriers, scores, alarms, test, detector)


def _is_another_class(trigger: Trigger, seen: Tensor) -> bool:
    """A faint pattern in images of one other class is that class's own look. They go for their labels."""
    commonest = seen.mode().values
    return not trigger.apart and bool(commonest != trigger.label and (seen == commonest).float().mean() > 0.5)


def _search(batch: Candidates, images: Selection, labels: Tensor) -> Search:
    marked, order = Marked(batch.gauge.marks(images), labels), batch.shuffled(images)
    return find_triggers(marked, batch.gauge.models.reference, batch.scenes(images, labels, order), order)


def _earlier(batch: Candidates) -> tuple[Selection, Tensor]:
    """Return the most recently promoted images that have one of the batch's labels."""
    segments, count = [], 0
    for segment in reversed(batch.base.segments):
        if segment.kind != "trusted" and count < _REMEMBERED:
            segments.append(segment)
            count += segment.count
    members = Labelled.of_segments(batch.gauge.store, segments, batch.classes)
    chosen = torch.isin(members.labels, batch.labels).nonzero()[:_REMEMBERED, 0]
    return members.images[chosen], members.labels[chosen]


def _alarm(
    batch: Candidates, label: int, triggers: list[tuple[Trigger, int]], carriers: Tensor, scores: Tensor
) -> Alarm:
    concerned = (carriers & (batch.labels == label)).nonzero()[:, 0]
    message = (
        f"{len(concerned):,} of the images labelled {batch.classes[label]!r} share a pattern that other "
        "images lack. A model would learn it as a backdoor to that class."
    )
    if promoted := max(count for _, count in triggers):
        message += f" So do {promoted:,} images of earlier batches: see `sluice log` and `sluice retract`."
    pictures = {trigger.view: trigger.picture for trigger, _ in reversed(triggers)}
    return alarm(
        batch, "trigger", message, concerned, scores, [_picture(batch, *each) for each in pictures.items()]
    )


def _picture(batch: Candidates, view: str, pattern: Tensor) -> Picture:
    zoom, dataset = _PICTURE_SIDE // pattern.shape[1], batch.run.dataset
    pixels = as_bytes(pattern).permute(1, 2, 0).numpy().repeat(zoom, 0).repeat(zoom, 1)
    return Picture(
        caption=_CAPTIONS[view], png=dataset.store.write(dataset.objects, encode_png(pixels), ".png")
    )
