"""Sets of any size, and large photographs, made from the images that the speed suite is given."""

import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from sluice.images.sources import read_images
from sluice.progress import track

_SCHEMA = pa.schema(
    [("image", pa.struct([("bytes", pa.binary()), ("path", pa.string())])), ("label", pa.string())]
)
_ROW_GROUP = 1000
_KEPT_BYTES = 250_000
_GRAIN = 12


class Source(NamedTuple):
    data: bytes
    label: str


def read_sources(location: Path) -> list[Source]:
    """Return a labelled set's files in a fixed random order. Large ones are held at the working size."""
    sources = [
        Source(
            item.data if len(item.data) <= _KEPT_BYTES else _encode(Image.fromarray(item.pixels), "JPEG"),
            item.label,
        )
        for item in read_images(str(location))
        if item.pixels is not None and item.label is not None
    ]
    return [sources[i] for i in np.random.default_rng(0).permutation(len(sources))]


def write_set(path: Path, sources: Sequence[Source], rows: range, *, relabel: float = 0) -> Path:
    """Write `rows` of an endless set: the sources as they are, then distinct variations of them.

    `relabel` is the share of rows that get the label of some other row.
    """
    rng = np.random.default_rng(1)

    def row(number: int) -> dict[str, object]:
        data, label = sources[number % len(sources)]
        if number >= len(sources):
            with Image.open(io.BytesIO(data)) as image:
                data = _encode(
                    _vary(image.convert("RGB"), number), "JPEG" if image.format == "JPEG" else "PNG"
                )
        if rng.random() < relabel:
            label = sources[int(rng.integers(len(sources)))].label
        return {"image": {"bytes": data, "path": f"{number}"}, "label": label}

    with pq.ParquetWriter(path, _SCHEMA) as writer, track(f"Making {path.name}", len(rows)) as advance:
        for start in range(0, len(rows), _ROW_GROUP):
            group = [row(number) for number in rows[start : start + _ROW_GROUP]]
            writer.write_table(pa.Table.from_pylist(group, _SCHEMA))
            advance(len(group))
    return path


def write_photographs(folder: Path, sources: Sequence[Source], count: int, size: tuple[int, int]) -> Path:
    """Enlarge sources to `size`, with a sensor's grain so that the JPEGs weigh what a camera's do."""
    width, height = size
    values = width * height * 3
    grain = np.random.default_rng(2).integers(0, _GRAIN + 1, 2 * values // 3, np.uint8).repeat(3)
    classes = {label: number for number, label in enumerate(sorted({source.label for source in sources}))}

    def make(number: int) -> None:
        data, label = sources[number % len(sources)]
        image = Image.open(io.BytesIO(data)).convert("RGB")
        image = (image if number < len(sources) else _vary(image, number)).point(
            lambda v: v * (1 - _GRAIN / 255)
        )
        offset = 3 * int(np.random.default_rng([number, len(sources)]).integers(width * height))
        pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR))
        pixels = pixels + grain[offset : offset + values].reshape(pixels.shape)
        # Classes go by number, because a label need not be a safe name for a folder.
        path = folder / f"class-{classes[label]}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_encode(Image.fromarray(pixels), "JPEG"))

    with ThreadPoolExecutor(os.cpu_count()) as pool, track("Making photographs", count) as advance:
        for _ in pool.map(make, range(count)):
            advance(1)
    return folder


def _vary(image: Image.Image, seed: int) -> Image.Image:
    """Another view of the same thing: cropped a little askew, perhaps mirrored, with other colour gains."""
    rng = np.random.default_rng(seed)
    corners = np.array([[0, 0], [0, 1], [1, 1], [1, 0]], float)
    corners += (0.5 - corners) * rng.uniform(0, 0.4, (4, 2))
    corners = corners[::-1] if rng.random() < 0.5 else corners
    quad = (corners * image.size).ravel().tolist()
    view = image.transform(image.size, Image.Transform.QUAD, quad, Image.Resampling.BICUBIC)
    return Image.fromarray((np.asarray(view) * rng.uniform(0.9, 1.05, 3)).clip(0, 255).astype(np.uint8))


def _encode(image: Image.Image, kind: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=90)
    return buffer.getvalue()
