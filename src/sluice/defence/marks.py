"""Small fixed-size views of an image, in which a pattern that many images share shows.

Each view answers a family of triggers. They are cut once for each image and cached, so that the search never
needs the image again.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.defence.tensors import as_bytes, as_floats, at_least, resized

SIDE = 32
SPOT = 5
LARGE_VIEWS = ("corners", "ends", "grain")
_FINE_SIDE = 128
_TEXTURE_SIDE = 10


def cut_marks(images: Tensor, *, large: bool) -> dict[str, Tensor]:
    """Return each view of a stack of byte images as (N, 3, S, S) bytes.

    A thumbnail loses small and fine patterns, so a dataset of `large` images gets more views.
    """
    images = at_least(images, SIDE // 2)
    # Sums and differences of bytes are exact in 16 bits, which take half the memory of floats.
    planes = images.to(torch.int16, memory_format=torch.contiguous_format)
    marks = {
        "thumbnail": resized(images, (SIDE, SIDE)),
        "texture": as_bytes(_texture(planes)),
        "spot": _spot(planes).byte(),
    }
    if large:
        # A pattern in a corner may have a size in pixels, or one in proportion to an image of any shape.
        scale = 2 * SIDE / min(images.shape[2:])
        evenly = resized(images, [min(8 * SIDE, round(side * scale)) for side in images.shape[2:]])
        marks |= {"corners": _corners(images), "ends": _corners(evenly), "grain": as_bytes(_grain(images))}
    return marks


def _colours_added(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return red + green + blue


def _texture(images: Tensor) -> Tensor:
    """Map how much of the local detail is of the finest kind. Warping resamples, which dulls it in set places."""
    grey, step = _colours_added(images), max(1, min(images.shape[2:]) // _FINE_SIDE)
    lines = (
        F.pad(grey[:, :, ::step] / (3 * 255), (4, 4, 0, 0), "reflect"),
        F.pad(grey[..., ::step] / (3 * 255), (0, 0, 4, 4), "reflect"),
    )
    across, down = lines[0].diff(n=2, dim=3) / 4, lines[1].diff(n=2, dim=2) / 4
    detail = [across.diff(n=6, dim=3) / 64, down.diff(n=6, dim=2) / 64, across[..., 3:-3], down[..., 3:-3, :]]
    energy = torch.cat([F.adaptive_avg_pool2d(each.abs(), _TEXTURE_SIDE) for each in detail], dim=1)
    energy.add_(5e-4).log_()
    ratios = energy[:, :2] - energy[:, 2:]
    return torch.cat([ratios, ratios.mean(1, keepdim=True)], dim=1) / 6 + 0.75


def _spot(images: Tensor) -> Tensor:
    """Cut out the busiest few pixels, wherever they are: a pasted patch is busier than a lens allows."""
    checker = _colours_added(images.diff(dim=2).diff(dim=3).abs_()).float()
    roots = checker.rsqrt_().reciprocal_()  # on AMD processors, several times as fast as torch's `sqrt`
    busy = F.pad(roots, (1, 1, 1, 1), mode="replicate")
    for gap in (1, 2):  # sums over 4 x 4, far faster than pooling
        busy = busy[:, :, gap:] + busy[:, :, :-gap]
        busy = busy[..., gap:] + busy[..., :-gap]
    each = torch.arange(len(images), device=images.device)
    row = busy[:, 0].amax(2).argmax(1)
    column = busy[each, 0, row].argmax(1)
    span = torch.arange(SPOT, device=images.device) - 1
    rows = (row[:, None] + span).clamp(0, images.shape[2] - 1)
    columns = (column[:, None] + span).clamp(0, images.shape[3] - 1)
    return images[each[:, None, None], :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def _corners(images: Tensor) -> Tensor:
    """Join the four corners."""
    half = SIDE // 2
    rows = torch.cat([images[:, :, :half], images[:, :, -half:]], dim=2)
    return torch.cat([rows[..., :half], rows[..., -half:]], dim=3)


def _sums_of_nine(images: Tensor) -> Tensor:
    """Add up each pixel's 3 x 3 neighbourhood, far faster than pooling does."""
    padded = F.pad(images, (1, 1, 1, 1))
    rows = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
    return rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]


def _grain(images: Tensor) -> Tensor:
    """Add up the fine detail of all tiles. A fixed noise pattern adds up alike in every image that has it."""
    fine = as_floats(resized(images, (_FINE_SIDE, _FINE_SIDE)).contiguous())
    detail = fine - _sums_of_nine(fine) / _sums_of_nine(torch.ones_like(fine[:1, :1]))
    tiles = _FINE_SIDE // SIDE
    return detail.clamp_(-0.05, 0.05).reshape(-1, 3, tiles, SIDE, tiles, SIDE).mean((2, 4)) * 10 + 0.5
