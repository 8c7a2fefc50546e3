"""Building a guard from trusted images, and adding to one."""

import os
from collections.abc import Sequence
from functools import partial

import torch

from sluice.defence.inspector import spread_over_classes
from sluice.defence.records import Guard
from sluice.errors import InputError
from sluice.model.records import BackboneRef
from sluice.progress import track
from sluice.records import Segment
from sluice.stages.features import prepare_backbone
from sluice.stages.measure import Gauge, measure_partition, two_at_a_time
from sluice.stages.run import Run
from sluice.stages.selection import Labelled
from sluice.stages.trust.calibrate import calibrate, calibration_key, fit_pixel_models
from sluice.stages.trust.review import review
from sluice.stages.trust.trusted import admit
from sluice.store.segments import segment_pixels

Source = str | os.PathLike[str] | None

_BACKBONE_SAMPLE = 224
_FEWEST_PER_CLASS = 2


def extend_guard(
    run: Run, guard: Guard | None, *, trusted: Source = None, holdout: Source = None, watchlist: Source = None
) -> Guard:
    """Add images to `guard`, or to nothing, and fit every detector again.

    Without a `holdout`, a share of `trusted` is set aside for it.
    """
    dataset = run.dataset
    admitted = admit(run, guard, trusted=trusted, holdout=holdout, watchlist=watchlist)
    classes, sets = admitted.classes, (admitted.trusted, admitted.holdout, admitted.watchlist)
    if guard and sets == (guard.trusted, guard.holdout, guard.watchlist):
        return guard

    def members(segments: Sequence[Segment]) -> Labelled:
        return Labelled.of_segments(dataset.store, segments, classes)

    known, targets = members(admitted.trusted), members(admitted.holdout + admitted.watchlist)
    _require_enough(known, admitted.holdout, classes)
    backbone = guard.backbone if guard else _backbone(run, known)
    if guard and admitted.trusted == guard.trusted:
        pixels = guard.pixels
    else:
        pixels = dataset.store.write(dataset.objects, fit_pixel_models(run, known).to_bytes(), ".safetensors")

    parts = [part for each in (known, targets) for _, part in each.images.by_partition()]
    with track("Embedding", sum(map(len, parts))) as advance:
        for count in two_at_a_time(partial(measure_partition, run, backbone, pixels), parts):
            advance(count)
    gauge = Gauge(run, backbone, pixels)
    calibration, unseen = calibrate(gauge, known, targets, classes)
    table, notes = review(gauge, admitted, calibration, unseen)
    return Guard(
        classes=classes,
        working_size=admitted.working_size,
        backbone=backbone,
        trusted=admitted.trusted,
        holdout=admitted.holdout,
        watchlist=admitted.watchlist,
        pixels=pixels,
        engine=calibration_key(gauge),
        calibration=dataset.store.write(dataset.objects, calibration.to_bytes(), ".safetensors"),
        review=table,
        notes=(*notes, *filter(None, [backbone.note])),
    )


def _require_enough(trusted: Labelled, holdout: Sequence[Segment], classes: Sequence[str]) -> None:
    if len(classes) < 2:
        raise InputError(f"The trusted images need at least two classes, and have only {list(classes)}.")
    counts = torch.bincount(trusted.labels, minlength=len(classes)).tolist()
    if short := [name for name, count in zip(classes, counts, strict=True) if count < _FEWEST_PER_CLASS]:
        raise InputError(
            f"Each class needs at least {_FEWEST_PER_CLASS} distinct trusted images, and 20 or more to be "
            f"screened well. Too few: {', '.join(map(repr, short[:10]))}."
        )
    if not holdout:
        raise InputError(
            "No image is left for the holdout. Give more trusted images, or a --holdout that differs from them."
        )


def _backbone(run: Run, trusted: Labelled) -> BackboneRef:
    chosen = spread_over_classes(trusted.labels, _BACKBONE_SAMPLE)
    sample = trusted.images[chosen]
    places = list(zip(sample.partition.tolist(), sample.offset.tolist(), strict=True))
    pixels = segment_pixels(run.dataset.store, sample.partitions, places)
    return prepare_backbone(run, pixels, trusted.labels[chosen].tolist())
