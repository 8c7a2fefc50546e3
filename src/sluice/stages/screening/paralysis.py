"""IDA's first stage: whether the batch as a whole was perturbed to spoil training."""

import math

import torch
from torch import Tensor

from sluice.defence.inspector import rank_in_class
from sluice.defence.paralysis import MIN_IMAGES, accuracy_beside_trusted, shortcut_accuracy, washing_gain
from sluice.defence.records import BatchTest
from sluice.stages.screening.candidates import Candidates

_RESIDUAL_SAMPLE = 1000
_SIGMAS = 3.3
_SMALLEST_GAIN = 0.03  # washing can win a little on honest sensor noise
_SMALLEST_SHORTCUT = 0.2  # of the way from what clean images give to certainty


def pass_unwashed(batch: Candidates, sample: Tensor) -> BatchTest | None:
    """Pass the paralysis test if the sample trains so well as it is that washing has nothing to win back."""
    calibration, labels = batch.calibration, batch.labels[sample]
    if _not_applicable("paralysis", labels):
        return None
    raw = batch.gauge.features(batch.images[sample])[:, : batch.gauge.engine.dim]
    ours, theirs = accuracy_beside_trusted(raw, labels, calibration.features, calibration.inspector.labels)
    if theirs - ours > _alarming_gain(batch, len(sample)) / 2:
        return None
    return BatchTest(
        name="paralysis",
        result="passed",
        detail=f"A head trained on a sample of the images gets {ours:.1%} of trusted images right, "
        f"against {theirs:.1%} for one trained on as many trusted images.",
    )


def paralysis_test(batch: Candidates, sample: Tensor, washed: Tensor, usable: Tensor) -> BatchTest:
    """Compare heads trained on the `usable` images of the sample, raw and with their `washed` features."""
    calibration, dim = batch.calibration, batch.gauge.engine.dim
    sample, washed = sample[usable], washed[usable]
    labels = batch.labels[sample]
    if skipped := _not_applicable("paralysis", labels):
        return skipped
    raw = batch.gauge.features(batch.images[sample])
    before, after, error = washing_gain(
        raw[:, :dim], washed[:, :dim], labels, calibration.features, calibration.inspector.labels
    )
    gain = after - before + min(0, calibration.levels.washing_cost)  # beyond what clean images gain
    return BatchTest(
        name="paralysis",
        result="alarm" if gain > max(_alarming_gain(batch, len(sample)), _SIGMAS * error) else "passed",
        detail=f"A head trained on {len(sample):,} of the images gets {before:.1%} of trusted images right, "
        f"and {after:.1%} if they are washed first.",
    )


def _alarming_gain(batch: Candidates, images: int) -> float:
    return max(_SMALLEST_GAIN, _SIGMAS * batch.calibration.levels.paralysis_spread / math.sqrt(images))


def shortcut_test(batch: Candidates, order: Tensor) -> BatchTest:
    """Compare how well the denoiser's residual predicts the label, here and on as many trusted images."""
    calibration, classes = batch.calibration, len(batch.classes)
    sample = order[:_RESIDUAL_SAMPLE]
    # One image of each scene, or its other views would give its label away.
    places = torch.arange(len(sample))
    sample = sample[batch.scenes(batch.images[sample], batch.labels[sample], places) == places]
    sets = batch.labels[sample], calibration.residual_labels
    shared = torch.minimum(*(labels.bincount(minlength=classes) for labels in sets))
    ours, theirs = (rank_in_class(labels) < shared[labels] for labels in sets)
    if skipped := _not_applicable("shortcut", sets[0][ours]):
        return skipped
    found = shortcut_accuracy(batch.gauge.residuals(batch.images[sample[ours]]), sets[0][ours])
    natural = shortcut_accuracy(calibration.residuals[theirs], sets[1][theirs])
    kinds = int(shared.count_nonzero())
    effective = kinds**2 / float(shared[shared > 0].reciprocal().sum())  # rare classes weigh as much as any
    chance = math.sqrt(0.5 / effective) * kinds / (kinds - 1)
    return BatchTest(
        name="shortcut",
        result="alarm"
        if found - natural > max(_SMALLEST_SHORTCUT * (1 - natural), _SIGMAS * chance)
        else "passed",
        detail=f"The images' fine noise alone predicts their labels with a skill of {found:.2f}, "
        f"against {natural:.2f} on trusted images.",
    )


def _not_applicable(name: str, labels: Tensor) -> BatchTest | None:
    if len(labels) >= MIN_IMAGES and len(labels.unique()) > 1:
        return None
    return BatchTest(
        name=name, result="not applicable", detail=f"It takes {MIN_IMAGES} images and two classes."
    )
