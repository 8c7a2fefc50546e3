"""Signs that one image was perturbed: what the denoiser removes, and what washing does for its label."""

import torch
from torch import Tensor

from sluice.defence.calibration import GAIN_FALSE_ALARMS, RECONSTRUCTION_FALSE_ALARMS
from sluice.defence.statistics import calibrate_cutoff
from sluice.defence.tensors import CROP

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


def label_margins(log_likelihoods: Tensor, labels: Tensor) -> Tensor:
    """Return the log-odds of each label against the likeliest other class."""
    own = log_likelihoods.gather(1, labels[:, None])[:, 0]
    return own - log_likelihoods.scatter(1, labels[:, None], -torch.inf).amax(1)


def washing_gains(raw: Tensor, washed: Tensor) -> Tensor:
    """From label margins: how far washing turned the inspector from another class to the label, else 0."""
    return (washed - raw).where((raw < 0) & (washed > 0), 0)
