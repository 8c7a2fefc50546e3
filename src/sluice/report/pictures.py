"""Images for the report: read from as few partitions as will do, and embedded within a budget."""

import base64
import io
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from markupsafe import Markup
from PIL import Image

from sluice.records import Partition
from sluice.store.objects import Store
from sluice.store.partitions import PartitionReader

Place = tuple[Partition, int]
"""A partition, and an offset in it."""

_TINY_SIDE = 64


class Budget:
    """The bytes that one part of the page may still add to it."""

    def __init__(self, size: int) -> None:
        self._left = size

    def take(self, size: int) -> bool:
        fits = size <= self._left
        if fits:
            self._left -= size
        return fits


def place_of(partitions: Sequence[Partition], row: int) -> Place:
    """Return where a batch keeps one of its rows."""
    partition = partitions[bisect_right(partitions, row, key=lambda partition: partition.first_row) - 1]
    return partition, row - partition.first_row


def read_pixels(store: Store, places: Iterable[Place], *, limit: int) -> Iterator[tuple[Place, np.ndarray]]:
    """Yield the images at `places`, reading at most `limit` bytes. Earlier places have the first claim."""
    wanted: dict[str, list[Place]] = defaultdict(list)
    for place in places:
        wanted[place[0].images.key].append(place)
    reads = Budget(limit)
    for group in wanted.values():
        partition = group[0][0]
        if reads.take(partition.images.size):
            offsets = [offset for _, offset in group]
            yield from zip(group, PartitionReader(store, partition).pixels(offsets), strict=True)


def is_tiny(pixels: np.ndarray) -> bool:
    return max(pixels.shape[:2]) <= _TINY_SIDE


def data_uri(pixels: np.ndarray, side: int, *, exact: bool = False) -> Markup:
    """Embed an image at no more than `side` pixels. `exact` keeps fine noise, which is then the evidence."""
    image = Image.fromarray(pixels)
    if exact:
        image.thumbnail((side, side), Image.Resampling.NEAREST, reducing_gap=None)
    else:
        image.thumbnail((side, side), Image.Resampling.BILINEAR)
    buffer = io.BytesIO()
    kind = "png" if exact and is_tiny(pixels) else "jpeg"
    image.save(buffer, kind, quality=88 if exact else 80, subsampling=0, optimize=kind == "jpeg")
    return Markup(f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}")


def difference(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, int]:
    """Return what washing took out, around mid-grey, and the gain that makes it visible."""
    removed = before.astype(np.int16) - after
    gain = int(np.clip(127 / max(float(np.percentile(np.abs(removed), 99)), 1), 1, 32))
    return (128 + gain * removed).clip(0, 255).astype(np.uint8), gain
