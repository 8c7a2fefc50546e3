"""Cut-offs and tests."""

import math

import torch
from torch import Tensor

from sluice.errors import SluiceError

_TAIL = 0.1
EXCEEDANCES = 5  # a quantile is trusted when this many scores lie beyond it


def require_finite(name: str, scores: Tensor) -> Tensor:
    """A NaN is below every cut-off, so it would pass for clean."""
    if not scores.isfinite().all():
        raise SluiceError(f"The {name} came out as not a number, so nothing can be promoted.")
    return scores


def calibrate_cutoff(clean: Tensor, *, false_alarms: float) -> float:
    """Return the score that this share of clean images exceeds.

    With too few scores to read that off, an exponential tail is fitted to the top tenth. Real tails are mostly
    lighter, so the estimate errs toward leaving images alone.
    """
    require_finite("calibration", clean)
    if len(clean) * false_alarms >= EXCEEDANCES:
        return float(clean.quantile(1 - false_alarms))
    start = clean.quantile(1 - _TAIL)
    scale = (clean[clean >= start] - start).mean()
    return float(start + scale * math.log(_TAIL / false_alarms))


def percentiles(scores: Tensor) -> tuple[float, ...]:
    return tuple(scores.quantile(torch.linspace(0, 1, 101)).tolist())


def _log_choose(n: Tensor | int, k: Tensor | int) -> Tensor:
    n, k = torch.as_tensor(n, dtype=torch.float64), torch.as_tensor(k, dtype=torch.float64)
    return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()


def excess_p_value(hits: int, images: int, other_hits: int, other_images: int) -> float:
    """Fisher's exact test that hits are more common in the first group. (SciPy's costs a second to import.)"""
    total = hits + other_hits
    at_least = torch.arange(hits, min(total, images) + 1)
    ways = _log_choose(images, at_least) + _log_choose(other_images, total - at_least)
    return float((ways.logsumexp(0) - _log_choose(images + other_images, total)).exp())


def paired_gain(after: Tensor, before: Tensor) -> tuple[float, float]:
    """Return the mean gain over paired outcomes, and its standard error."""
    gain = after.float() - before.float()
    return float(gain.mean()), float(gain.std(correction=0)) / math.sqrt(len(gain))


def is_above(count: float, images: int, share: float) -> bool:
    """Whether `count` of `images` is more than `share` of them, beyond what chance gives once in 1,000."""
    return count > images * share + 3.1 * math.sqrt(images * share * (1 - share)) + 1
