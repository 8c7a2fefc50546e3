"""Data Washing (denoise, add Gaussian noise, denoise), and what the denoiser's residual says about an image."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.defence.denoiser import Denoiser
from sluice.defence.tensors import CROP, as_bytes, crops, resized, stacks
from sluice.records import Record


class Strength(Record):
    """The noise level that each pass is told to remove, and the noise added between them, on a scale of 0..1."""

    first: float
    noise: float
    second: float


PAPER = Strength(first=0.1, noise=0.05, second=0.1)
LADDER = tuple(Strength(first=level, noise=level / 2, second=level / 2) for level in (0.02, 0.03, 0.05, 0.08))

_RESIDUAL_LEVEL = 0.1
_LARGE = 1.5
_REACH = 2


@dataclass(frozen=True)
class Washer:
    """`backbone_size` is the side at which images are embedded. `salt` keeps the noise from being predicted."""

    denoiser: Denoiser
    backbone_size: int
    salt: str
    device: torch.device

    def wash(self, images: Sequence[np.ndarray], strength: Strength) -> list[np.ndarray]:
        """Wash at full size. A large image is first washed at the backbone's scale, where an attack on it lies."""

        def both_scales(stack: Tensor) -> Tensor:
            small = self._shrunk(stack)
            if small is not stack:
                change = self._washed(small, strength) - small
                stack = (stack + F.interpolate(change, stack.shape[2:], mode="bicubic")).clamp_(0, 1)
            return self._washed(stack, strength)

        return self._each(images, both_scales)

    def preview(self, images: Sequence[np.ndarray], strength: Strength) -> list[np.ndarray]:
        """Wash as far as the backbone can tell: `wash` for a small image, and far cheaper for a large one."""
        return self._each(images, lambda stack: self._washed(self._shrunk(stack), strength))

    def denoise(self, images: Sequence[np.ndarray], level: float = PAPER.first) -> list[np.ndarray]:
        """Run the denoiser once: the baseline that the paper compares washing with."""
        return self._each(images, lambda stack: self.denoiser(stack, level))

    def reconstruction_errors(self, images: Sequence[np.ndarray]) -> Tensor:
        """The L2 norm of what the denoiser removes, scaled to a 32 x 32 image as in the paper."""
        return self._of_residuals(images, lambda r: r.square().mean((1, 2, 3)) * 3 * CROP**2).sqrt()

    def residual_statistics(self, images: Sequence[np.ndarray]) -> Tensor:
        """Correlations of the residual between colours and nearby pixels: the look of a perturbation."""

        def correlations(residual: Tensor) -> Tensor:
            near = F.unfold(residual, 2 * _REACH + 1, padding=_REACH)
            products = (residual.flatten(2) @ near.transpose(1, 2)).flatten(1)
            return products / residual.square().sum((1, 2, 3)).clamp_min(1e-9)[:, None]

        return self._of_residuals(images, correlations)

    def _shrunk(self, stack: Tensor) -> Tensor:
        if max(stack.shape[2:]) <= _LARGE * self.backbone_size:
            return stack
        return resized(stack, (self.backbone_size, self.backbone_size))

    def _washed(self, stack: Tensor, strength: Strength) -> Tensor:
        # Seeded by each image, so that it is washed alike in any batch, partition or process.
        noise = torch.empty(stack.shape)
        for image, out in zip(as_bytes(stack).cpu().numpy(), noise, strict=True):
            seed = hashlib.sha256(self.salt.encode() + image.tobytes()).digest()[:7]
            out.normal_(generator=torch.Generator().manual_seed(int.from_bytes(seed)))
        once = self.denoiser(stack, strength.first)
        return self.denoiser((once + strength.noise * noise.to(self.device)).clamp_(0, 1), strength.second)

    def _each(self, images: Sequence[np.ndarray], change: Callable[[Tensor], Tensor]) -> list[np.ndarray]:
        results: dict[int, np.ndarray] = {}
        for positions, stack in stacks(images, self.device):
            changed = as_bytes(change(stack)).permute(0, 2, 3, 1).contiguous().cpu().numpy()
            results.update(zip(positions, changed, strict=True))
        return [results[position] for position in range(len(images))]

    def _of_residuals(self, images: Sequence[np.ndarray], measure: Callable[[Tensor], Tensor]) -> Tensor:
        """Average a measure over each image's crops."""
        cut = [crops(image) for image in images]
        owners = torch.repeat_interleave(torch.tensor([len(each) for each in cut]))
        total = torch.empty(0)
        for positions, stack in stacks([crop for each in cut for crop in each], self.device):
            values = measure(stack - self.denoiser(stack, _RESIDUAL_LEVEL)).cpu()
            total = total if total.numel() else values.new_zeros(len(images), *values.shape[1:])
            total.index_add_(0, owners[positions], values)
        return total / owners.bincount().reshape(-1, *[1] * (total.dim() - 1))
