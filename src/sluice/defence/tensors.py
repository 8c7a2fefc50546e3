"""Between images as they are decoded (H, W, 3 bytes) and as detectors take them (N, 3, H, W floats in 0..1)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

CROP = 32
_PIXELS_AT_ONCE = 1 << 17  # keeps a denoiser's activations within a CPU's cache
_PIXELS_AT_ONCE_ON_GPU = 1 << 23


def stacks(images: Sequence[np.ndarray], device: torch.device) -> Iterator[tuple[list[int], Tensor]]:
    """Yield the images in stacks of one shape each, with their positions."""
    by_shape = defaultdict(list)
    for position, image in enumerate(images):
        by_shape[image.shape[:2]].append(position)
    budget = _PIXELS_AT_ONCE if device.type == "cpu" else _PIXELS_AT_ONCE_ON_GPU
    for (height, width), positions in by_shape.items():
        step = max(1, budget // (height * width))
        for start in range(0, len(positions), step):
            chosen = positions[start : start + step]
            stack = torch.from_numpy(np.stack([images[i] for i in chosen])).to(device)
            yield chosen, stack.permute(0, 3, 1, 2).float().div_(255)


def crops(image: np.ndarray) -> list[np.ndarray]:
    """Return up to four CROP x CROP windows spread over an image, which is mirrored outward if it is smaller."""
    short = [(0, max(0, CROP - length)) for length in image.shape[:2]]
    if any(missing for _, missing in short):
        image = np.pad(image, [*short, (0, 0)], mode="symmetric")
    tops, lefts = (
        [(length - CROP) // 2] if length < 2 * CROP else [(length * k - 2 * CROP) // 4 for k in (1, 3)]
        for length in image.shape[:2]
    )
    return [image[top : top + CROP, left : left + CROP] for top in tops for left in lefts]


def as_bytes(images: Tensor) -> Tensor:
    return images.mul(255).round_().clamp_(0, 255).to(torch.uint8)


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(images.shape[-2:]) == tuple(size):
        return images
    return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)


def at_least(images: Tensor, side: int) -> Tensor:
    """Stretch any side that is shorter than `side`."""
    return resized(images, [max(side, length) for length in images.shape[-2:]])


def dct_matrix(size: int) -> Tensor:
    """Return the orthonormal DCT-II basis, a frequency to a row."""
    index = torch.arange(size, dtype=torch.float32)
    return F.normalize(torch.cos(torch.pi / size * index[:, None] * (index + 0.5)))


def opponent_colours() -> Tensor:
    """Return brightness, red against blue, and green against both: near the principal axes of photographs."""
    return F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
