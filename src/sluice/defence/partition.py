"""SPIA and RPIA: Algorithms 1 and 2 of the partition-and-inspection paper, over cached predictions."""

import torch
from torch import Tensor

# Accuracies are ratios of small integers, so a part can sit exactly on the threshold; rounding must not sink it.
_TIE = 1e-9


def spia(agrees: Tensor, *, parts: int, accuracy: float, delta: float) -> Tensor:
    """Return which images are removed, given whether the inspector agrees with each label, in batch order.

    The first `m mod parts` parts hold one image more than the rest. A part goes if the inspector's accuracy on
    it is below `accuracy - delta`. With more parts than images, the empty ones are skipped.
    """
    parts = min(parts, len(agrees))
    if parts == 0:
        return torch.zeros(0, dtype=torch.bool)
    size, larger = divmod(len(agrees), parts)
    sizes = size + (torch.arange(parts) < larger)
    part = torch.repeat_interleave(sizes)
    correct = torch.bincount(part, weights=agrees.double(), minlength=parts)
    return (correct / sizes < accuracy - delta - _TIE)[part]


def rpia(
    agrees: Tensor, *, parts: int, rounds: int, accuracy: float, delta: float, generator: torch.Generator
) -> Tensor:
    """Return which images are removed by `rounds` inspections of random partitions of those that remain."""
    remaining = torch.arange(len(agrees))
    for _ in range(rounds):
        remaining = remaining[torch.randperm(len(remaining), generator=generator)]
        remaining = remaining[~spia(agrees[remaining], parts=parts, accuracy=accuracy, delta=delta)]
    return torch.ones_like(agrees).index_fill_(0, remaining, False)
