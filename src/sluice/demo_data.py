"""The demo's images: real ones, split four ways and written as Parquet."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from natsort import natsorted
from PIL import Image

from sluice.attacks.drill import Drill
from sluice.errors import InputError
from sluice.images.config import InputConfig
from sluice.images.decode import encode_png
from sluice.images.sources import read_images
from sluice.progress import track

# The shares of each class that become the trusted set, the holdout, and the two batches.
_SHARES = (0.25, 0.2, 0.35, 0.2)

# The demo samples a large set, so that it stays quick.
_CLASSES = 10
_FEWEST_PER_CLASS, _MOST_PER_CLASS = 40, 200
_SIDE = 192


def digits() -> tuple[Drill, list[str]]:
    """Return the 1,797 handwritten digits that scikit-learn ships, enlarged to 32 px, and their classes."""
    from sklearn.datasets import load_digits

    data = load_digits()
    small = (Image.fromarray(image) for image in (data.images * 255 / 16).astype(np.uint8))
    pixels = [np.array(image.resize((32, 32), Image.Resampling.BICUBIC).convert("RGB")) for image in small]
    return Drill.clean(pixels, data.target), [str(digit) for digit in range(10)]


def sample(location: str, config: InputConfig) -> tuple[Drill, list[str]]:
    """Return the first images of a labelled set's first large classes, and those classes."""
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    with track("Reading images") as advance:
        for item in read_images(location, config.model_copy(update={"working_size": _SIDE})):
            advance(1)
            if item.pixels is None or not item.label or len(found[item.label]) == _MOST_PER_CLASS:
                continue
            found[item.label].append(item.pixels)
            if len(found[item.label]) == _FEWEST_PER_CLASS and len(_large(found)) > _CLASSES:
                break
    classes = natsorted(_large(found)[:_CLASSES])
    if len(classes) < 2:
        raise InputError(
            f"The demo needs two classes of at least {_FEWEST_PER_CLASS} readable images, and {location} has "
            f"{len(classes)}. Give a larger set, or leave --data out to use the digits."
        )
    labels = [number for number, name in enumerate(classes) for _ in found[name]]
    return Drill.clean((image for name in classes for image in found[name]), labels), classes


def _large(found: dict[str, list[np.ndarray]]) -> list[str]:
    names = [name for name, images in found.items() if len(images) >= _FEWEST_PER_CLASS]
    return sorted(names, key=lambda name: -len(found[name]))


def split(images: Drill, seed: int) -> list[Drill]:
    """Return the trusted set, the holdout and two batches: shuffled, each with its share of every class."""
    rng = np.random.default_rng(seed)
    part = np.empty(len(images), int)
    for label in range(images.classes):
        rows = rng.permutation(np.flatnonzero(images.labels == label))
        part[rows] = np.searchsorted(np.cumsum(_SHARES), (np.arange(len(rows)) + 0.5) / len(rows))
    return [images.take(rng.permutation(np.flatnonzero(part == number))) for number in range(len(_SHARES))]


def write(path: Path, images: Drill, classes: Sequence[str]) -> str:
    files = [
        {"bytes": encode_png(pixels), "path": f"{origin}.png"}
        for pixels, origin in zip(images.pixels, images.origins, strict=True)
    ]
    pq.write_table(pa.table({"image": files, "label": [classes[label] for label in images.labels]}), path)
    return str(path)
