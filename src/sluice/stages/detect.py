"""Detect: IDA's three stages and the trigger search. All of them run, for a batch can hold two attacks."""

from dataclasses import dataclass
from functools import partial

import safetensors.torch
import torch
from torch import Tensor

from sluice.defence.calibration import COLLISION_FALSE_ALARMS, TAMPERING_FALSE_ALARMS
from sluice.defence.collisions import nearest_targets
from sluice.defence.perturbation import gain_cutoff, reconstruction_cutoff, tampering
from sluice.defence.records import Alarm, BatchTest, Detection, Detector
from sluice.defence.statistics import calibrate_cutoff, is_above, percentiles, require_finite
from sluice.progress import track
from sluice.report.text import listed
from sluice.stages.measure import measure_partition, two_at_a_time
from sluice.stages.run import Mapper, Run
from sluice.stages.screening.alarms import alarm
from sluice.stages.screening.candidates import Candidates
from sluice.stages.screening.collisions import collision_distance, confirm_collisions
from sluice.stages.screening.probe import try_washing
from sluice.stages.screening.trigger_search import search_triggers

_MANY_PERTURBED = 0.05
_MOSTLY_PERTURBED = 1 / 3


@dataclass
class Scores:
    """What `detect` leaves for the later stages, with an entry for each candidate."""

    inspector: Tensor
    reconstruction: Tensor
    distance: Tensor
    target: Tensor
    gain: Tensor
    """NaN where washing was not tried."""
    tampering: Tensor
    trigger: Tensor
    carries_trigger: Tensor
    collides: Tensor
    noisy: Tensor
    repairable: Tensor
    wash: Tensor

    @property
    def perturbed(self) -> Tensor:
        """The washed images whose raw form says nothing: those with signs of it, or all if many have."""
        shown = self.noisy | self.repairable
        return self.wash & (shown | (shown.float().mean() > _MOSTLY_PERTURBED))

    @classmethod
    def read(cls, run: Run, detection: Detection) -> "Scores":
        return cls(**safetensors.torch.load(run.dataset.store.read(detection.scores)))


def detect(candidates: Candidates, *, mapper: Mapper = two_at_a_time) -> Detection:
    run, guard, dataset = candidates.run, candidates.base.guard, candidates.run.dataset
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
        probe = try_washing(candidates, inspector, close)
        if probe.paralysed:  # moving a whole batch about brings some of it near a target by chance
            close &= distance < collision_distance(run, calibration, COLLISION_FALSE_ALARMS / 10)
        collides = confirm_collisions(
            candidates, close & (probe.gain > gain_cutoff(calibration.gains)), target
        )
        triggers = search_triggers(
            candidates, calibration.inspector.stack.log_likelihoods(inspector).argmax(1)
        )

    usual_signs = tampering(calibration.speckles, calibration.changes, calibration)
    signs_cutoff = calibrate_cutoff(usual_signs, false_alarms=TAMPERING_FALSE_ALARMS)
    noisy = (errors > error_cutoff) | (probe.tampering > signs_cutoff)
    scores = Scores(
        inspector=inspector,
        reconstruction=errors,
        distance=distance,
        target=target,
        gain=probe.gain,
        tampering=probe.tampering,
        trigger=triggers.scores,
        carries_trigger=triggers.carriers,
        collides=collides,
        noisy=noisy,
        repairable=probe.repairable,
        wash=(noisy | probe.repairable | probe.paralysed) & ~triggers.carriers & ~collides,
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
        Detector(
            name="Signs of tampering",
            column="score_tampering",
            cutoff=signs_cutoff,
            trusted=percentiles(usual_signs),
        ),
        triggers.detector,
    )
    return Detection(
        scores=dataset.store.write(dataset.objects, safetensors.torch.save(vars(scores)), ".safetensors"),
        alarms=(*triggers.alarms, *_alarms(candidates, scores, probe.tests)),
        tests=(*probe.tests, triggers.test),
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


def _alarms(batch: Candidates, scores: Scores, tests: tuple[BatchTest, ...]) -> list[Alarm]:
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
