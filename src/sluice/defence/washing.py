"""Data Washing (denoise, add Gaussian noise, denoise), and what the denoiser's residual says about an image."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.defence.denoiser import Denoiser
from sluice.defence.tensors import as_bytes, as_floats, crops, map_stacks, resized
from sluice.records import Record


class Strength(Record):
    """The noise level that each pass is told to remove and the noise added between them, on a scale of 0..1.

    `shift` then moves the picture by this share of its side. An optimised perturbation is fitted to the pixel
    grid, so that breaks it at almost no cost to a clean image.
    """

    first: float
    noise: float
    second: float
    shift: float = 0


PAPER = Strength(first=0.1, noise=0.05, second=0.1)
LADDER = tuple(Strength(first=first, noise=0.01, second=0.01, shift=1 / 32) for first in (0.03, 0.05, 0.08))

_ERROR_LEVEL = 0.1
_FINE_LEVEL = 0.03  # leaves more of the picture out of the residual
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
        return self._each(images, lambda stack: as_bytes(self.wash_stack(as_floats(stack), strength)))

    def wash_stack(self, stack: Tensor, strength: Strength) -> Tensor:
        """Wash at full size. A large image is first washed at the backbone's scale, where an attack on it lies."""
        generators, small = self._generators(stack.detach()), self._shrunk(stack)
        if small is not stack:
            change = (self._washed(small, strength, generators) - small).contiguous()  # resizes twice as fast
            stack = (stack + F.interpolate(change, stack.shape[2:], mode="bicubic")).clamp(0, 1)
        return _shifted(self._washed(stack, strength, generators), strength.shift, generators).clamp(0, 1)

    def preview(self, images: Sequence[np.ndarray], strength: Strength) -> list[np.ndarray]:
        """Wash as far as the backbone can tell: `wash` for a small image, far cheaper for a large one."""
        return self.wash(self._each(images, self._shrunk), strength)

    def denoise(self, images: Sequence[np.ndarray], level: float = PAPER.first) -> list[np.ndarray]:
        """Run the denoiser once: the baseline that the paper compares washing with."""
        return self._each(images, lambda stack: as_bytes(self.denoiser(as_floats(stack), level)))

    def reconstruction_errors(self, images: Sequence[np.ndarray]) -> Tensor:
        """The L2 norm of what the denoiser removes, scaled to a 32 x 32 image as in the paper."""
        return self.errors_of_crops([crops(image) for image in images])

    def errors_of_crops(self, cut: list[list[np.ndarray]]) -> Tensor:
        return self._of_residuals(cut, _ERROR_LEVEL, lambda residual: residual.square().sum((1, 2, 3))).sqrt()

    def residual_statistics(self, images: Sequence[np.ndarray]) -> Tensor:
        """Correlations of the residual between colours and nearby pixels: the look of a perturbation."""

        def correlations(residual: Tensor) -> Tensor:
            near = F.unfold(residual, 2 * _REACH + 1, padding=_REACH)
            products = (residual.flatten(2) @ near.transpose(1, 2)).flatten(1)
            return products / residual.square().sum((1, 2, 3)).clamp_min(1e-9)[:, None]

        return self._of_residuals([crops(image) for image in images], _FINE_LEVEL, correlations)

    def _shrunk(self, stack: Tensor) -> Tensor:
        if max(stack.shape[2:]) <= _LARGE * self.backbone_size:
            return stack
        return resized(stack, (self.backbone_size, self.backbone_size))

    def _generators(self, stack: Tensor) -> list[torch.Generator]:
        """Seed by each image, so that it is washed alike in any batch, partition or process."""
        seeds = (
            hashlib.sha256(self.salt.encode() + image.tobytes()) for image in as_bytes(stack).cpu().numpy()
        )
        return [torch.Generator().manual_seed(int.from_bytes(seed.digest()[:7])) for seed in seeds]

    def _washed(self, stack: Tensor, strength: Strength, generators: list[torch.Generator]) -> Tensor:
        noise = torch.stack([torch.randn(stack.shape[1:], generator=each) for each in generators])
        once = self.denoiser(stack, strength.first)
        return self.denoiser((once + strength.noise * noise.to(self.device)).clamp(0, 1), strength.second)

    def _each(self, images: Sequence[np.ndarray], change: Callable[[Tensor], Tensor]) -> list[np.ndarray]:
        def work(stack: Tensor) -> np.ndarray:
            return change(stack).permute(0, 2, 3, 1).contiguous().cpu().numpy()

        results: dict[int, np.ndarray] = {}
        for positions, changed in map_stacks(work, images, self.device):
            results.update(zip(positions, changed, strict=True))
        return [results[position] for position in range(len(images))]

    def _of_residuals(
        self, cut: list[list[np.ndarray]], level: float, measure: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Average a measure over each image's crops."""

        def work(stack: Tensor) -> Tensor:
            stack = as_floats(stack)
            return measure(stack - self.denoiser(stack, level)).cpu()

        owners = torch.repeat_interleave(torch.tensor([len(each) for each in cut]))
        total = torch.empty(0)
        for positions, values in map_stacks(work, [crop for each in cut for crop in each], self.device):
            total = total if total.numel() else values.new_zeros(len(cut), *values.shape[1:])
            total.index_add_(0, owners[positions], values)
        return total / owners.bincount().reshape(-1, *[1] * (total.dim() - 1))


def _shifted(stack: Tensor, share: float, generators: list[torch.Generator]) -> Tensor:
    """Move each image toward one of its corners, and repeat the edge that this uncovers."""
    height, width = stack.shape[2:]
    down, across = round(height * share), round(width * share)
    padded = F.pad(stack, (across, across, down, down), mode="replicate")
    corners = (torch.randint(2, (2,), generator=each).tolist() for each in generators)
    return torch.stack(
        [
            image.narrow(1, 2 * down * top, height).narrow(2, 2 * across * left, width)
            for image, (top, left) in zip(padded, corners, strict=True)
        ]
    )
