"""The one way in which an image becomes a backbone's input: all of it, squeezed into a square.

There is no crop, because what a crop cuts off would be promoted without having been screened.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.model.device import upload

# Part of every engine's key: change it whenever `resize` gives other numbers.
PREPROCESSING = "bicubic-antialiased-square"

_CPU = torch.device("cpu")
_PIXELS_PER_TRANSFER = 16_000_000
_PIXELS_IN_CACHE = 250_000


def resize(images: Tensor, size: int) -> Tensor:
    """(N, 3, H, W) -> (N, 3, size, size), for uint8 on the CPU or for floats in 0..1 (differentiably)."""
    if images.shape[-2:] == (size, size):
        return images
    resized = F.interpolate(images, (size, size), mode="bicubic", antialias=True)
    return resized.clamp(0, 1) if resized.is_floating_point() else resized


def squares(images: Sequence[np.ndarray], size: int, device: torch.device = _CPU) -> Tensor:
    """(H, W, 3) uint8 arrays of any sizes -> (N, size, size, 3) uint8 on `device`, resized there."""
    by_shape = defaultdict(list)
    for position, image in enumerate(images):
        by_shape[image.shape].append(position)
    result = torch.empty(len(images), size, size, 3, dtype=torch.uint8, device=device)
    on_gpu = device.type != "cpu"
    for shape, positions in by_shape.items():
        step = max(1, (_PIXELS_PER_TRANSFER if on_gpu else _PIXELS_IN_CACHE) // (shape[0] * shape[1]))
        for start in range(0, len(positions), step):
            group = positions[start : start + step]
            planes = upload([images[position] for position in group], device)
            resized = (resize(planes / 255, size) * 255).round().byte() if on_gpu else resize(planes, size)
            for offset, first, length in _runs(group):
                result[first : first + length] = resized[offset : offset + length].permute(0, 2, 3, 1)
    return result


def _runs(positions: list[int]) -> list[tuple[int, int, int]]:
    """Split into stretches of consecutive numbers: (offset, first number, length).

    Copying slices needs no index tensor, whose transfer would make the host wait for the GPU.
    """
    starts = [i for i, position in enumerate(positions) if i == 0 or position != positions[i - 1] + 1]
    ends = [*starts[1:], len(positions)]
    return [(start, positions[start], end - start) for start, end in zip(starts, ends, strict=True)]
