"""Projected descent on pixels, which all optimised attacks share."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sluice.attacks.victim import CHUNK, Victim
from sluice.errors import InputError
from sluice.progress import track

Objective = Callable[[Tensor, list[Tensor], slice], Tensor]
"""The loss, from a chunk's features, its changes to the pixels (on the scale 0..1) and its place."""


def descend(
    changes: list[Tensor], loss: Callable[[], Tensor], *, bound: int, steps: int, stepped: Callable[[], None]
) -> None:
    """Lower `loss` with Adam, keeping `changes` within `bound` grey levels.

    The rate falls linearly to zero, from one that lets even a few steps reach the bound.
    """
    if steps < 1 or not 1 <= bound <= 255:
        raise InputError("an optimised attack needs at least one step, and a bound of 1 to 255 grey levels")
    limit = bound / 255
    optimiser = torch.optim.Adam(changes, betas=(0.7, 0.99), eps=1e-12)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = limit * max(4 / steps, 0.25) * (1 - step / steps)
        optimiser.zero_grad()
        loss().backward(inputs=changes)
        optimiser.step()
        with torch.no_grad():
            for change in changes:
                change.clamp_(-limit, limit)
        stepped()


def perturb(
    victim: Victim,
    pixels: Sequence[np.ndarray],
    objective: Objective,
    *,
    bound: int,
    steps: int,
    together: int = 1,
) -> list[np.ndarray]:
    """Give each image a change of its own. Groups of `together` consecutive images stay in one chunk."""
    size = max(1, CHUNK // together) * together

    def optimise(part: slice, advance: Callable[[int], None]) -> list[np.ndarray]:
        images = victim.tensors(pixels[part])
        changes = [torch.zeros_like(image, requires_grad=True) for image in images]

        def changed() -> list[Tensor]:
            return [(image + change).clamp(0, 1) for image, change in zip(images, changes, strict=True)]

        descend(
            changes,
            lambda: objective(victim.embed(changed()), changes, part),
            bound=bound,
            steps=steps,
            stepped=lambda: advance(len(images)),
        )
        return [
            (255 * image.detach()).round().byte().permute(1, 2, 0).cpu().numpy().copy() for image in changed()
        ]

    with track("Optimising the attack", len(pixels) * steps) as advance:
        parts = [slice(start, start + size) for start in range(0, len(pixels), size)]
        return [image for part in parts for image in optimise(part, advance)]
