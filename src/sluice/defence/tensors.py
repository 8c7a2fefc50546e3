"""Between images as they are decoded (H, W, 3 bytes) and as detectors take them (N, 3, H, W floats in 0..1)."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.model.device import upload
from sluice.model.lanes import in_lanes

T = TypeVar("T")

CROP = 32
_PIXELS_AT_ONCE = 1 << 16  # keeps a denoiser's activations within a CPU's cache
_PIXELS_AT_ONCE_ON_GPU = 1 << 23
_STACKS_IN_ALL_LANES = 64  # bounds memory, whatever the cores and the working size


def map_stacks(
    work: Callable[[Tensor], T],
    images: Sequence[np.ndarray],
    device: torch.device,
    pixels: int = _PIXELS_AT_ONCE,
) -> Iterator[tuple[list[int], T]]:
    """Call `work` on (N, 3, H, W) byte stacks of one shape each, and yield their positions with its results.

    On a CPU a stack holds up to `pixels`, or one image.
    """
    by_shape = defaultdict(list)
    for position, image in enumerate(images):
        by_shape[image.shape[:2]].append(position)
    budget = pixels if device.type == "cpu" else _PIXELS_AT_ONCE_ON_GPU
    pieces = []
    for (height, width), positions in by_shape.items():
        step = max(1, budget // (height * width))
        pieces += [positions[start : start + step] for start in range(0, len(positions), step)]

    def of_piece(positions: list[int]) -> T:
        return work(upload([images[i] for i in positions], device))

    largest = max([budget, *(height * width for height, width in by_shape)])
    at_once = _STACKS_IN_ALL_LANES * budget // largest if device.type == "cpu" else 1
    return zip(pieces, in_lanes(of_piece, pieces, at_once), strict=True)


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


def as_floats(images: Tensor) -> Tensor:
    return images.float().div_(255)


def as_bytes(images: Tensor) -> Tensor:
    return images.mul(255).round_().clamp_(0, 255).to(torch.uint8)


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(images.shape[-2:]) == tuple(size):
        return images
    if images.dtype == torch.uint8 and not images.is_cpu:
        # Only a CPU resizes bytes, six times as fast as floats. It rounds after each direction.
        across = as_bytes(resized(as_floats(images), (images.shape[2], size[1])))
        return as_bytes(resized(as_floats(across), size))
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
