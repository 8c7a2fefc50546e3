"""Small real images, and the forms in which a batch arrives."""

from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from sluice.images.decode import encode_png

SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


@cache
def _all_digits():
    from sklearn.datasets import load_digits  # Slow to import, and many tests do without it.

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    return (data.images[order] * 255 / 16).astype(np.uint8), data.target[order]


def digits(start, stop):
    """Return 32x32x3 images and their labels, "0" to "9". There are 1,797; the template store uses 900."""
    images, labels = _all_digits()
    resized = (
        Image.fromarray(image).resize((32, 32), Image.Resampling.BICUBIC) for image in images[start:stop]
    )
    return [np.array(image.convert("RGB")) for image in resized], [str(label) for label in labels[start:stop]]


def write_parquet(path, pixels, labels, **columns):
    """Write a batch as Parquet. An image is an array, or the bytes of a file."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": _file(image), "path": f"{row}.png"} for row, image in enumerate(pixels)]
    pq.write_table(pa.table({"image": images, "label": list(labels), **columns}), path)
    return path


def write_folder(path, pixels, labels):
    """Write a batch as a folder per class, with files named `<row>.png`."""
    files = enumerate(zip(pixels, labels, strict=True))
    return write_files(path, {f"{label}/{row}.png": image for row, (image, label) in files})


def write_files(path, files):
    """Write a mapping of relative paths to arrays, bytes or text."""
    for name, content in files.items():
        file = Path(path) / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else _file(content))
    return Path(path)


def _file(image):
    return image if isinstance(image, bytes) else encode_png(image)


def shared(relative):
    """Return a path in the public test data beside the checkout, or skip the test."""
    path = SHARED_DATA / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{relative}, which is not part of the project")
    return path
