"""Served images: bytes that ingest has vouched for, and the pixels that they stand for."""

import hashlib
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from sluice.images.threads import decoding_threads, ordered_map

# No other Pillow plug-in ever sees a batch: some are little used, and one starts Ghostscript.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_SUFFIXES = {b"\x89P": ".png", b"\xff\xd8": ".jpg", b"BM": ".bmp", b"P6": ".ppm", b"RI": ".webp"}


def to_image(served: bytes) -> Image.Image:
    """Decode served bytes to an RGB image."""
    image = Image.open(io.BytesIO(served), formats=FORMATS)
    image.load()
    return image


def pixels_of(image: Image.Image) -> np.ndarray:
    """Return an RGB image as a writable (H, W, 3) uint8 array."""
    return np.frombuffer(bytearray(image.tobytes()), np.uint8).reshape(image.height, image.width, 3)


def to_pixels(served: bytes) -> np.ndarray:
    """Decode served bytes to (H, W, 3) uint8."""
    return pixels_of(to_image(served))


def all_to_pixels(served: Sequence[bytes]) -> list[np.ndarray]:
    return list(ordered_map(to_pixels, served, decoding_threads(sum(map(len, served)), len(served))))


def encode_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    # On photographs, the default level takes several times as long and saves a tenth.
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def image_id(pixels: np.ndarray) -> str:
    """Return a hash that is equal for equal pixels, whatever file they came in."""
    digest = hashlib.sha256(b"%dx%d:" % pixels.shape[:2])
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.hexdigest()


def suffix_of(served: bytes) -> str:
    """Return the file extension that fits served bytes."""
    return _SUFFIXES[served[:2]]
