"""Signs that one image was perturbed: what the denoiser removes, and what washing does for its label."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sluice.defence.calibration import GAIN_FALSE_ALARMS, RECONSTRUCTION_FALSE_ALARMS, Calibration
from sluice.defence.statistics import calibrate_cutoff
from sluice.defence.tensors import CROP, crops, opponent_colours

_MIN_IMAGES = 30
_SENSOR_NOISE = 8 / 255  # the most that counts as drift when a whole batch has it


def reconstruction_cutoff(trusted: Tensor, batch: Tensor) -> float:
    """Return the calibrated cut-off, raised by any mild noise that even the batch's cleanest images have."""
    cutoff = calibrate_cutoff(trusted, false_alarms=RECONSTRUCTION_FALSE_ALARMS)
    if len(batch) < _MIN_IMAGES:
        return cutoff
    added = (
        batch.quantile(0.25).square() - trusted.quantile(0.25).square()
    )  # independent noise adds in squares
    return float((cutoff**2 + added.clamp(0, 3 * (CROP * _SENSOR_NOISE) ** 2)).sqrt())


def gain_cutoff(gains: Tensor) -> float:
    """Most clean images gain nothing, so no tail can be fitted: take the rank, and at least odds of 20 to 1."""
    return max(3.0, float(gains.quantile(1 - GAIN_FALSE_ALARMS, interpolation="higher")))


def speckles(images: Sequence[np.ndarray]) -> Tensor:
    """Return the typical size, as a logarithm, of colour changes from one pixel to the next.

    Cameras and codecs keep colour smooth. An optimiser moves the three channels apart.
    """
    cut = [crops(image) for image in images]
    stack = torch.from_numpy(np.stack([crop for each in cut for crop in each])).float()
    detail = stack.diff(dim=1).diff(dim=2) @ opponent_colours()[1:].T
    sizes = detail.abs_().add_(0.5).log_().mean((1, 2, 3))
    return torch.segment_reduce(sizes, "mean", lengths=torch.tensor([len(each) for each in cut]))


def without_shared_noise(batch: Tensor, trusted: Tensor) -> Tensor:
    """Lower a batch's speckles by as much as even its smoothest images exceed the trusted ones."""
    if len(batch) < _MIN_IMAGES:
        return batch
    return batch - (batch.quantile(0.25) - trusted.quantile(0.25)).clamp_min(0)


def tampering(speckle: Tensor, change: Tensor, calibration: Calibration) -> Tensor:
    """Add two weak signs, each in standard deviations: speckles, and a label that gains from washing.

    Honest noise has the first and a hard image may have the second, but a faint perturbation has both.
    """
    pairs = (speckle, calibration.speckles), (change, calibration.changes)
    first, second = ((ours - trusted.mean()) / trusted.std().clamp_min(0.25) for ours, trusted in pairs)
    return first + second


def label_margins(log_likelihoods: Tensor, labels: Tensor) -> Tensor:
    """Return the log-odds of each label against the likeliest other class."""
    own = log_likelihoods.gather(1, labels[:, None])[:, 0]
    return own - log_likelihoods.scatter(1, labels[:, None], -torch.inf).amax(1)


def washing_gains(raw: Tensor, washed: Tensor) -> Tensor:
    """From label margins: how far washing turned the inspector from another class to the label, else 0."""
    return (washed - raw).where((raw < 0) & (washed > 0), 0)
