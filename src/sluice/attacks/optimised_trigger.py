"""A trigger for clean-label backdoors, optimised to be what the target class looks like to the model."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sluice.attacks.drill import typical_size
from sluice.attacks.optimise import descend
from sluice.attacks.triggers import Trigger, additive
from sluice.attacks.victim import CHUNK, Victim
from sluice.progress import track


def optimised_trigger(
    victim: Victim, *, target: int = 0, bound: int = 16, steps: int = 60, seed: int = 0
) -> Trigger:
    """After Narcissus (Zeng et al. 2023): one pattern that lowers the loss on the whole target class."""

    def compute() -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        rows = np.flatnonzero(victim.trusted.labels == target)
        pattern = torch.zeros(
            3, *typical_size(victim.trusted.pixels), device=victim.device, requires_grad=True
        )

        def loss() -> Tensor:
            images = victim.tensors([victim.trusted.pixels[row] for row in rng.choice(rows, CHUNK)])
            stamped = [
                (image + functional.interpolate(pattern[None], image.shape[1:], mode="nearest-exact")[0])
                for image in images
            ]
            logits = victim.head.logits(victim.embed([image.clamp(0, 1) for image in stamped]))
            # The log of the odds against the target. Cross-entropy is flat on images that are already right.
            others = torch.cat([logits[:, :target], logits[:, target + 1 :]], dim=1)
            return (others.logsumexp(dim=1) - logits[:, target]).sum()

        with track("Optimising the trigger", steps) as advance:
            descend([pattern], loss, bound=bound, steps=steps, stepped=lambda: advance(1))
        return [(255 * pattern.detach()).round().permute(1, 2, 0).cpu().numpy()]

    return additive(victim.remember("trigger", (target, bound, steps, seed), compute)[0])
