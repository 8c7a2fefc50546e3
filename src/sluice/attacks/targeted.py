"""Targeted clean-label attacks: a few rightly labelled images that make a model misjudge one chosen image."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from sluice.attacks.drill import Drill
from sluice.attacks.optimise import perturb
from sluice.attacks.victim import Victim
from sluice.errors import InputError

# From the poisons' features (targets, poisons, dim) to the points that should meet each target's.
Aim = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Targeted:
    """The attack works on a target if a model trained on `drill` gives it the `wanted` label."""

    drill: Drill
    targets: Drill
    wanted: np.ndarray


def _each(features: Tensor, targets: Tensor) -> Tensor:
    """Feature Collision (Shafahi et al. 2018): every poison meets the target."""
    return features


def _mean(features: Tensor, targets: Tensor) -> Tensor:
    """Bullseye Polytope (Aghakhani et al. 2021): the target lies at the poisons' centre."""
    return features.mean(dim=1, keepdim=True)


def _nearest_mixture(features: Tensor, targets: Tensor) -> Tensor:
    """Convex Polytope (Zhu et al. 2019): the target lies anywhere in the poisons' convex hull."""
    mixtures = []
    for offsets in (features - targets).detach().cpu().double().numpy():
        # Non-negative least squares with a row for the sum, rescaled, is exact on the simplex.
        system = np.vstack([offsets.T, np.ones(len(offsets))])
        weights, _ = nnls(system, np.append(np.zeros(offsets.shape[1]), 1.0))
        mixtures.append(weights / weights.sum())
    return torch.tensor(np.array(mixtures)).to(features)[:, None] @ features


AIMS: dict[str, Aim] = {"feature-collision": _each, "bullseye": _mean, "convex-polytope": _nearest_mixture}


def collide(
    drill: Drill,
    victim: Victim,
    candidates: Drill,
    kind: str,
    *,
    targets: int = 20,
    poisons: int = 5,
    bound: int = 16,
    steps: int = 40,
    seed: int = 0,
) -> Targeted:
    """Make `poisons` images for each of `targets` images, by the attack `kind`, a key of `AIMS`.

    Targets are drawn from the `candidates` that the victim gets right. Each is pushed toward the class
    that the victim ranks second for it, which is what an attacker who is free to choose would do.
    """
    rng = np.random.default_rng(seed)

    def runner_up() -> list[np.ndarray]:
        ranked = victim.head.logits(victim.features(candidates.pixels)).topk(2).indices
        return [ranked.cpu().numpy()]

    (ranks,) = victim.remember("ranks", candidates.pixels, runner_up)
    right = np.flatnonzero(ranks[:, 0] == candidates.true_labels)
    if len(right) < targets:
        raise InputError(
            f"{targets} targets are wanted, but the model gets only {len(right)} candidates right"
        )
    places = rng.permutation(right)[:targets]
    chosen, wanted = candidates.take(places), ranks[places, 1]

    marked, groups = drill, []
    for label in wanted:
        groups.append(marked.choose(poisons, rng, among=drill.true_labels == label))
        marked = marked.plant(kind, groups[-1])
    rows = np.concatenate(groups)
    bases = [drill.pixels[row] for row in rows]

    def compute() -> list[np.ndarray]:
        goals = victim.features(chosen.pixels)[:, None]

        def objective(features: Tensor, changes: list[Tensor], part: slice) -> Tensor:
            goal = goals[part.start // poisons : part.stop // poisons]
            reached = AIMS[kind](features.unflatten(0, (-1, poisons)), goal)
            return ((reached - goal).square().sum(dim=2) / goal.square().sum(dim=2)).sum()

        return perturb(victim, bases, objective, bound=bound, steps=steps, together=poisons)

    made = victim.remember(kind, (bases, chosen.pixels, bound, steps), compute)
    return Targeted(drill.plant(kind, rows, pixels=made), chosen, wanted)
