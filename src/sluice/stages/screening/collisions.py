"""IDA's target stage: images whose features sit on another image that they do not look like."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sluice.defence.calibration import COLLISION_FALSE_ALARMS, Calibration
from sluice.defence.collisions import nearest_targets
from sluice.defence.copies import fingerprints
from sluice.defence.statistics import calibrate_cutoff
from sluice.stages.measure import Gauge, marks_of
from sluice.stages.run import Run
from sluice.stages.screening.candidates import Candidates
from sluice.stages.selection import Labelled
from sluice.stages.trust.calibrate import open_calibration
from sluice.store.manifest import Manifest

_QUERY_FALSE_ALARMS = 0.005
_MOVED_AWAY = 1.5


def collision_distance(
    run: Run, calibration: Calibration, false_alarms: float = COLLISION_FALSE_ALARMS
) -> float:
    return run.settings.collision_cutoff or -calibrate_cutoff(calibration.nearness, false_alarms=false_alarms)


def _look_different(gauge: Gauge, prints: Tensor, others: Tensor) -> Tensor:
    """Near in features and in pixels is a copy, not a collision."""
    return (prints.float() - others.float()).norm(dim=1) > 2 * gauge.models.copy_radius


def confirm_collisions(batch: Candidates, suspects: Tensor, target: Tensor) -> Tensor:
    """Return the suspects that do not look like their target, and that washing moves well away from it.

    One wrong label in some tens of thousands does all that by chance. So a collision also needs speckles, or a
    second image on the same target.
    """
    positions, collides = suspects.nonzero()[:, 0], torch.zeros_like(suspects)
    if len(positions):
        gauge, images, targets = batch.gauge, batch.images[positions], batch.targets.images[target[positions]]
        goal, washed = gauge.features(targets), gauge.previews(images, batch.calibration.levels.strength)
        before, after = (
            (each - goal)[:, : gauge.engine.dim].norm(dim=1) for each in (gauge.features(images), washed)
        )
        different = _look_different(gauge, gauge.fingerprints(images), gauge.fingerprints(targets))
        moved = different & (after > _MOVED_AWAY * before)
        speckled = gauge.speckles(images) > batch.calibration.speckle_cutoff
        company = target[positions].bincount(moved.float())[target[positions]] > 1
        collides[positions] = moved & (speckled | company)
    return collides


def colliding_queries(
    run: Run, manifest: Manifest, features: Tensor, pixels: Sequence[np.ndarray]
) -> list[str | None]:
    """Return, for each query, the sha256 of a promoted image that collides with it."""
    guard = manifest.guard
    gauge = Gauge(run, guard.backbone, guard.pixels)
    promoted = [segment for segment in manifest.segments if segment.kind != "trusted"]
    members, dim = Labelled.of_segments(gauge.store, promoted, guard.classes), gauge.engine.dim
    result: list[str | None] = [None] * len(features)
    if not len(members.images) or not len(features):
        return result
    best, nearest = torch.full((len(features),), torch.inf), torch.zeros(len(features), dtype=torch.long)
    for positions, part in members.images.by_partition():
        distances, index = nearest_targets(features[:, :dim], gauge.features(part)[:, :dim])
        best, nearest = best.minimum(distances), positions[index].where(distances < best, nearest)
    # The cut-off was calibrated against the targets; a larger dataset has more chances to come near.
    targets = sum(segment.count for segment in guard.holdout + guard.watchlist)
    rate = _QUERY_FALSE_ALARMS * min(1, targets / len(members.images))
    close = (best < collision_distance(run, open_calibration(gauge, guard), rate)).nonzero()[:, 0]
    if len(close):
        queries = fingerprints(marks_of([pixels[i] for i in close], False, gauge.device)["thumbnail"])
        for i in close[_look_different(gauge, queries, gauge.fingerprints(members.images[nearest[close]]))]:
            result[i] = members.sha256[nearest[i]]
    return result
