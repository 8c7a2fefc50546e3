"""Files in many formats, and what ingest makes of them."""

import io
import json
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from sluice.images.config import InputConfig
from sluice.images.sources import read_images
from support.data import write_files, write_parquet


def picture(seed=0, size=(24, 16)):
    """Return a smooth RGB image that no other seed gives."""
    corners = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize(size, Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def png(seed=0):
    return saved(picture(seed))


def raw_png(width, height, pixels, *, depth=8, colour_type=2, chunks=()):
    """Return a PNG whose header may claim anything. `pixels` are its rows, each after a filter byte."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = [(b"IHDR", header), *chunks, (b"IDAT", zlib.compress(pixels)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4) for kind, data in parts
    )


def write_archive(path, files):
    """Write a zip or, by the name's ending, a tar of (name, bytes or text) pairs."""
    pairs = files.items() if isinstance(files, dict) else files
    pairs = [(name, data.encode() if isinstance(data, str) else data) for name, data in pairs]
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in pairs:
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return path
    compression = {".tar": "", ".tgz": "gz"}.get(path.suffix, path.suffix[1:])
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, data in pairs:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def read(location, labelled=True, **config):
    return list(read_images(location, InputConfig(**config), labelled))


def listing(location, **config):
    """Return each input's path with its label or, if it cannot be read, with why."""
    return [(item.source, item.error or item.label) for item in read(location, **config)]


def random_batch(rng, folder, labels=("a", "b c", "é", "007")):
    """Write a batch of a random form. Return it, and each input's bytes and whether they can be read."""
    contents, inputs = {"README.md": "x", "a/.DS_Store": b"\0"}, []
    rows = []
    for number in range(rng.integers(1, 25)):
        image = picture(int(rng.integers(6)), tuple(rng.integers(1, 90, 2)))
        mode, format = [("RGB", "JPEG"), ("CMYK", "TIFF"), ("P", "GIF"), ("RGBA", "WEBP"), ("1", "PNG")][
            number % 5
        ]
        data = saved(image.convert(mode), format)
        readable = number == 0 or rng.random() < 0.7
        data = data if readable else data[: rng.integers(len(data) // 2)]
        label = str(rng.choice(labels))
        path = f"{label}/{rng.choice(['', 'sub/'])}{number}{rng.choice(['.jpg', '.PNG'])}"
        contents[path] = data
        inputs.append((data, readable))
        rows.append({"file": path, "label": label})
    form = rng.choice(["classes", "table", "parquet"])
    if form == "parquet":
        return write_parquet(
            folder / "b.parquet", [data for data, _ in inputs], [row["label"] for row in rows]
        ), inputs
    if form == "table":
        twice = int(rng.integers(len(rows)))
        listed = [row for number, row in enumerate(rows) if number == twice or rng.random() < 0.8]
        listed += [rows[twice], {"file": "gone.png", "label": "a"}]
        inputs += [inputs[twice], (b"", False)]
        contents["metadata.jsonl"] = "\n".join(map(json.dumps, listed))
    wrapper = rng.choice(["", "wrap/"])
    contents = {f"{wrapper}{path}": data for path, data in contents.items()}
    name = str(rng.choice(["b", "b.zip", "b.tgz"]))
    return (write_files if name == "b" else write_archive)(folder / name, contents), inputs


def untidy(pixels, labels):
    """Return the files of a batch whose pixels and labels are those given, in forms that hide that."""
    turned = Image.Exif()
    turned[0x112] = 6
    forms = [
        lambda image: saved(image, "BMP"),
        lambda image: saved(image.convert("RGBA"), "TIFF"),
        lambda image: saved(image.convert("L"), "GIF"),
        lambda image: saved(image.transpose(Image.Transpose.ROTATE_90), exif=turned),
        lambda image: saved(Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257)),
    ]
    files = {
        f"w/images/é {row}.JPG": forms[row % 5](Image.fromarray(image)) for row, image in enumerate(pixels)
    }
    lines = [f"images\\é {row}.JPG;{label} ;shop {row}" for row, label in enumerate(labels)]
    table = "\r\n".join(["\ufeffDelivery;;", "", "File Name;Class;place", *lines])
    return files | {"w/labels.csv": table, "w/README": "hello", "__MACOSX/._w": b"\0"}
