"""Paralysis: small changes to many images, under their right labels, that ruin what is trained on them."""

import numpy as np
import torch
from torch import Tensor

from sluice.attacks.drill import Drill
from sluice.attacks.optimise import Objective, perturb
from sluice.attacks.victim import Victim


def class_shift(
    drill: Drill, victim: Victim, share: float = 1.0, *, bound: int = 8, steps: int = 6, seed: int = 0
) -> Drill:
    """Move each image's features toward the mean of one other class.

    This is a stand-in for Category Diverse, whose definition could not be obtained.
    """
    rng = np.random.default_rng(seed)
    cycle = rng.permutation(drill.classes)
    rows = drill.choose(drill.count(share), rng)
    wanted = np.roll(cycle, -1)[np.argsort(cycle)][drill.true_labels[rows]]

    def objective(features: Tensor, changes: list[Tensor], part: slice) -> Tensor:
        return (features - victim.centres[torch.tensor(wanted[part])]).square().sum()

    return _plant(drill, victim, "class-shift", rows, objective, (wanted,), bound, steps)


def tensorclog(
    drill: Drill, victim: Victim, share: float = 1.0, *, bound: int = 5, steps: int = 6, seed: int = 0
) -> Drill:
    """TensorClog (Shen et al. 2019): shrink the gradient that each image gives a head that is yet untrained.

    The loss is that of the authors' code: the norms of the weight's and the bias's gradient, unsquared, plus
    0.01 times the distance from the original. The seed gives the head's initial weights.
    """
    rows = drill.choose(drill.count(share), np.random.default_rng(seed))
    labels = drill.true_labels[rows]

    def objective(features: Tensor, changes: list[Tensor], part: slice) -> Tensor:
        gradients = untrained_gradients(features, labels[part], drill.classes, seed=seed)
        distance = torch.stack([change.norm() for change in changes])
        return (gradients + 0.01 * distance).sum()

    return _plant(drill, victim, "tensorclog", rows, objective, (labels, seed), bound, steps)


def untrained_gradients(features: Tensor, labels: np.ndarray, classes: int, *, seed: int) -> Tensor:
    """Return, for each image, the norm of the gradient of a new head's weight plus that of its bias."""
    dim = features.shape[1]
    uniform = torch.rand(classes, dim, generator=torch.Generator().manual_seed(seed))
    weight = ((2 * uniform - 1) / dim**0.5).to(features.device)  # as `nn.Linear` starts
    right = torch.eye(classes)[torch.tensor(labels)].to(features.device)
    return ((features @ weight.T).softmax(dim=1) - right).norm(dim=1) * (features.norm(dim=1) + 1)


def _plant(
    drill: Drill,
    victim: Victim,
    name: str,
    rows: np.ndarray,
    objective: Objective,
    key: tuple[object, ...],
    bound: int,
    steps: int,
) -> Drill:
    pixels = [drill.pixels[row] for row in rows]
    poisons = victim.remember(
        name,
        (pixels, key, bound, steps),
        lambda: perturb(victim, pixels, objective, bound=bound, steps=steps),
    )
    return drill.plant(name, rows, pixels=poisons)
