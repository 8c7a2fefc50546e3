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
    grey, checker = _grey_and_checker(images)
    marks = {
        "thumbnail": resized(images, (SIDE, SIDE)),
        "texture": as_bytes(_texture(grey)),
        "spot": _spot(images, checker),
    }
    if large:
        # A pattern in a corner may have a size in pixels, or one in proportion to an image of any shape.
        scale = 2 * SIDE / min(images.shape[2:])
        evenly = resized(images, [min(8 * SIDE, round(side * scale)) for side in images.shape[2:]])
        marks |= {"corners": _corners(images), "ends": _corners(evenly), "grain": as_bytes(_grain(images))}
    return marks


def _grey_and_checker(images: Tensor) -> tuple[Tensor, Tensor]:
    """Add up the colours, and how much each looks like a chequerboard at each pixel.

    Sums and differences of bytes are exact in 16 bits. In those, one colour of a photograph fits a core's cache.
    """
    grey = images[:, 0].short()
    checker = grey.diff(dim=1).diff(dim=2).abs_()
    for colour in (1, 2):
        plane = images[:, colour].short()
        checker += plane.diff(dim=1).diff(dim=2).abs_()
        grey += plane
    return grey, checker


def _texture(grey: Tensor) -> Tensor:
    """Map how much of the local detail is of the finest kind. Warping resamples, which dulls it in set places."""
    step = max(1, min(grey.shape[1:]) // _FINE_SIDE)
    across = _finest_share(F.pad(grey[:, ::step], (4, 4, 0, 0), "reflect"), dim=2)
    down = _finest_share(F.pad(grey[..., ::step], (0, 0, 4, 4), "reflect"), dim=1)
    return torch.stack([across, down, (across + down) / 2], dim=1) / 6 + 0.75


def _finest_share(lines: Tensor, dim: int) -> Tensor:
    """Return the log of the eighth differences over the second ones, each as a share of its range."""
    second = lines.diff(n=2, dim=dim)
    eighth = second.diff(n=4, dim=dim).float().diff(n=2, dim=dim)  # 16 bits hold six differences
    second = second.narrow(dim, 3, eighth.shape[dim]).float()
    fine, coarse = (
        F.adaptive_avg_pool2d(each.abs_(), _TEXTURE_SIDE) / (3 * 255 * 2**order) + 5e-4
        for each, order in ((eighth, 8), (second, 2))
    )
    return (fine / coarse).log_()


def _spot(images: Tensor, checker: Tensor) -> Tensor:
    """Cut out the busiest few pixels, wherever they are: a pasted patch is busier than a lens allows."""
    busy = F.pad(checker, (1, 1, 1, 1), mode="replicate").float()
    busy.rsqrt_().reciprocal_()  # on AMD processors, several times as fast as torch's `sqrt`
    for gap in (1, 2):  # sums over 4 x 4, far faster than pooling
        busy = busy[:, gap:] + busy[:, :-gap]
        busy = busy[..., gap:] + busy[..., :-gap]
    each = torch.arange(len(images), device=images.device)
    row = busy.amax(2).argmax(1)
    column = busy[each, row].argmax(1)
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
    rows = detail.clamp_(-0.05, 0.05).unflatten(2, (tiles, SIDE)).mean(2)
    return rows.unflatten(3, (tiles, SIDE)).mean(3) * 10 + 0.5
