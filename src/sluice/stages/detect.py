"""Detect: IDA's three stages and the trigger search. All of them run, for a batch can hold two attacks."""

from dataclasses import dataclass
from functools import partial

import safetensors.torch
import torch
from torch import Tensor

from sluice.defence.collisions import nearest_targets
from sluice.defence.perturbation import label_margins, reconstruction_cutoff, washing_gains
from sluice.defence.posterior import label_posterior
from sluice.defence.records import Alarm, BatchTest, Detection, Detector
from sluice.defence.statistics import is_above, percentiles, require_finite
from sluice.progress import track
from sluice.records import Batch
from sluice.stages.alarms import alarm, listed
from sluice.stages.calibrate import gain_cutoff
from sluice.stages.candidates import Candidates
from sluice.stages.collisions import collision_distance, look_different
from sluice.stages.measure import measure_partition
from sluice.stages.paralysis import SAMPLE, paralysis_test, shortcut_test
from sluice.stages.run import Mapper, Run
from sluice.stages.trigger_search import search_triggers
from sluice.store.manifest import Manifest

_REJECTED_SAMPLE = 200
_MANY_PERTURBED = 0.05


@dataclass
class Scores:
    """What `detect` leaves for the later stages, with an entry for each candidate."""

    inspector: Tensor
    reconstruction: Tensor
    distance: Tensor
    target: Tensor
    gain: Tensor
    """NaN where washing was not tried."""
    trigger: Tensor
    carries_trigger: Tensor
    collides: Tensor
    noisy: Tensor
    repairable: Tensor
    wash: Tensor

    @classmethod
    def read(cls, run: Run, detection: Detection) -> "Scores":
        return cls(**safetensors.torch.load(run.dataset.store.read(detection.scores)))


def detect(run: Run, base: Manifest, batch: Batch, *, mapper: Mapper = map) -> Detection:
    candidates, guard, dataset = Candidates(run, base, batch), base.guard, run.dataset
    gauge, calibration = candidates.gauge, candidates.calibration
    parts = (part for _, part in candidates.images.by_partition())
    with track("Embedding", len(candidates)) as advance:
        for count in mapper(partial(measure_partition, run, guard.backbone, guard.pixels), parts):
            advance(count)

    with track("Detecting"):
        inspector, distance, target = _inspect(candidates)
        errors = gauge.errors(candidates.images)
        error_cutoff = run.settings.reconstruction_cutoff or reconstruction_cutoff(
            gauge.models.errors, errors
        )
        near = collision_distance(run, calibration)
        close = (distance < near) & (candidates.targets.labels[target] != candidates.labels)
        gain, repairable, tests = _try_washing(candidates, inspector, close)
        paralysed = any(test.result == "alarm" for test in tests)
        collides = _confirmed(candidates, close & (gain > gain_cutoff(calibration.gains)), target)
        triggers = search_triggers(candidates)

    noisy = errors > error_cutoff
    wash = (noisy | repairable | paralysed) & ~triggers.carriers & ~collides
    scores = Scores(
        inspector,
        errors,
        distance,
        target,
        gain,
        triggers.scores,
        triggers.carriers,
        collides,
        noisy,
        repairable,
        wash,
    )
    detectors = (
        Detector(
            name="Reconstruction error",
            column="score_reconstruction",
            cutoff=error_cutoff,
            trusted=percentiles(gauge.models.errors),
        ),
        Detector(
            name="Gain from washing",
            column="score_washing_gain",
            cutoff=gain_cutoff(calibration.gains),
            trusted=percentiles(calibration.gains),
        ),
        Detector(
            name="Nearness to a target",
            column="score_collision",
            cutoff=-near,
            trusted=percentiles(calibration.nearness),
        ),
        Detector(name="Match with a pattern", column="score_trigger", cutoff=None),
    )
    return Detection(
        scores=dataset.store.write(dataset.objects, safetensors.torch.save(vars(scores)), ".safetensors"),
        alarms=(*triggers.alarms, *_alarms(candidates, scores, tests)),
        tests=(*tests, triggers.test),
        detectors=detectors,
    )


def _inspect(batch: Candidates) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inspector's scores, and the distance to the nearest target with its position."""
    gauge, dim, count = batch.gauge, batch.gauge.engine.dim, len(batch)
    targets = gauge.features(batch.targets.images)[:, :dim]
    scores, distance = torch.empty(count, len(batch.classes), 2), torch.empty(count)
    target = torch.empty(count, dtype=torch.long)
    for positions, part in batch.images.by_partition():
        features = gauge.features(part)
        scores[positions] = batch.calibration.inspector.members.scores(features)
        distance[positions], target[positions] = nearest_targets(features[:, :dim], targets)
    return scores, require_finite("distance to a target", distance), target


def _try_washing(batch: Candidates, scores: Tensor, close: Tensor) -> tuple[Tensor, Tensor, list[BatchTest]]:
    """Wash a sample, and the images that the inspector doubts, to see whether that brings it round.

    Returns each image's gain, which images washing repairs, and the tests of the whole batch.
    """
    calibration, labels = batch.calibration, batch.labels
    gain, after = torch.full((len(batch),), torch.nan), torch.zeros(len(batch))
    likelihoods = calibration.inspector.stack.log_likelihoods(scores)
    before, cutoff = label_margins(likelihoods, labels), gain_cutoff(calibration.gains)
    rejected = label_posterior(
        likelihoods, labels, floor=calibration.levels.floor, sources=batch.source_groups
    ).removed

    def probe(positions: Tensor) -> Tensor:
        features = batch.gauge.previews(batch.images[positions], calibration.levels.strength)
        washed = calibration.washed_stack.log_likelihoods(calibration.inspector.members.scores(features))
        after[positions] = label_margins(washed, labels[positions])
        gain[positions] = washing_gains(before[positions], after[positions])
        return features

    def probe_all(wanted: Tensor) -> None:
        for window in batch.windows():
            probe(window[(wanted & gain.isnan())[window]])

    order = batch.shuffled()
    sample = order[:SAMPLE]
    washed = probe(sample)
    # A label that is wrong either way says nothing about washing, and makes both heads noisy.
    usable = ~(rejected[sample] & (after[sample] < 0)) | (rejected.float().mean() > 0.5)
    tests = [paralysis_test(batch, sample, washed, usable), shortcut_test(batch, order)]

    tried = torch.zeros_like(rejected).index_fill_(0, order[rejected[order]][:_REJECTED_SAMPLE], True)
    probe_all(tried | close | ((before < 0) & ~rejected))
    # Washing brings the inspector round to a few wrong labels too. Rejected images get a second chance only if
    # it does so more often than that.
    if is_above(
        int((gain[tried] > cutoff).sum()), int(tried.sum()), min(0.5, calibration.levels.repaired_by_chance)
    ):
        probe_all(rejected)
        return gain, gain > cutoff, tests
    return gain, (gain > cutoff) & ~rejected, tests


def _confirmed(batch: Candidates, suspects: Tensor, target: Tensor) -> Tensor:
    positions, collides = suspects.nonzero()[:, 0], torch.zeros_like(suspects)
    if len(positions):
        pairs = batch.images[positions], batch.targets.images[target[positions]]
        collides[positions] = look_different(batch.gauge, *map(batch.gauge.fingerprints, pairs))
    return collides


def _alarms(batch: Candidates, scores: Scores, tests: list[BatchTest]) -> list[Alarm]:
    alarms, ranks = [], scores.gain.nan_to_num() + scores.reconstruction
    if len(colliding := scores.collides.nonzero()[:, 0]):
        labels = listed([repr(batch.classes[i]) for i in batch.labels[colliding].unique()])
        message = (
            f"{len(colliding):,} of the images labelled {labels} were perturbed so that the backbone sees a "
            "holdout or watchlist image in them. A model would misclassify that image."
        )
        alarms.append(alarm(batch, "collision", message, colliding, -scores.distance))
    washed = scores.wash.nonzero()[:, 0]
    if evidence := [test.detail for test in tests if test.result == "alarm"]:
        message = f"The batch was perturbed to spoil training, so all of it is washed. {' '.join(evidence)}"
        alarms.append(alarm(batch, "paralysis", message, washed, ranks))
    elif is_above(len(washed), len(batch), _MANY_PERTURBED):
        message = (
            f"{len(washed):,} of {len(batch):,} images show added noise or a perturbation, and are washed."
        )
        alarms.append(alarm(batch, "perturbation", message, washed, ranks))
    return alarms
