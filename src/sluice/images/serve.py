"""From the bytes that arrived to the image that is screened and, later, served to a trainer."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from sluice.images import colour, formats
from sluice.images.decode import FORMATS, encode_png, pixels_of, to_pixels
from sluice.images.shrink import decode_less, fitted, resized

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_JPEG = ("JPEG", "MPO")
_JPEG_QUALITY = 95
# Larger images are decoded one at a time, so that memory does not grow with the number of cores.
_GIANT_PIXELS = 25_000_000
_one_giant = threading.Lock()


class Unreadable(Exception):
    """An input that cannot become an image. The message is its verdict's reason."""


class Served(NamedTuple):
    """`pixels` is exactly the decode of `data`."""

    data: bytes
    pixels: np.ndarray


@contextmanager
def strict_decoding() -> Iterator[None]:
    """Wrap calls of `serve`, outside any threads: both of these settings belong to the process."""
    # Training scripts often turn this on, and a truncated file would then pass as clean.
    tolerated, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings():
            # Pillow warns of malformed metadata and of large images; `serve` deals with both.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = tolerated


def serve(data: bytes, *, working_size: int, max_pixels: int) -> Served:
    """Return the upright, flattened, first-frame RGB image, no larger than the working size."""
    if not data:
        raise Unreadable("the file is empty")
    too_large = f"the image has more than {max_pixels:,} pixels, the limit (max_pixels)"
    try:
        image = Image.open(file := io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise Unreadable(too_large)
        if image.format in _JPEG:
            formats.check_jpeg_end(data, file.tell())
        with _one_giant if image.width * image.height > _GIANT_PIXELS else nullcontext():
            return _serve(image, data, working_size)
    except Image.DecompressionBombError:
        raise Unreadable(too_large) from None
    except UnidentifiedImageError:
        raise Unreadable(_unidentified(data)) from None
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of every type on a damaged file.
        raise Unreadable(f"the image cannot be decoded: {error}") from None


def _unidentified(data: bytes) -> str:
    if data.startswith(b"version https://git-lfs"):
        return "the file is a Git LFS pointer, not the image: run git lfs pull"
    if data[4:8] == b"ftyp":
        return "the file is HEIC, AVIF or a video: convert it to JPEG or PNG"
    return "the file is not a JPEG, PNG, WebP, TIFF, BMP, GIF or PPM image, or its header is damaged"


def _serve(image: ImageFile.ImageFile, data: bytes, working_size: int) -> Served:
    chunks: formats.Chunks = {}
    if image.format == "PNG":
        chunks = formats.png_chunks(data)
        formats.scale_png_transparency(image, data)
    shrink = max(image.size) > working_size
    plain = not shrink and formats.is_plain(image, data, chunks)
    is_jpeg = image.format in _JPEG
    size = fitted(image.size, working_size)
    box = decode_less(image, working_size) if shrink and is_jpeg else None
    if is_jpeg:  # In one piece: after each, a thread waits for the interpreter lock.
        image.decodermaxblock = len(data)
    image.load()
    if chunks:
        formats.check_png_rows(image, data, chunks)
    turn = formats.orientation(image)
    if plain and turn == 1:
        return Served(data, pixels_of(image))

    flat = colour.flatten(image)
    if max(flat.size) > working_size:
        flat = resized(flat, size if is_jpeg else fitted(flat.size, working_size), box)
    flat = colour.to_srgb(flat, image.info.get("icc_profile"))
    if turn in _UPRIGHT:
        flat = flat.transpose(_UPRIGHT[turn])
    if shrink and is_jpeg:
        buffer = io.BytesIO()
        # Without chroma subsampling, whose reversal differs between decoders, and without the original's comment.
        flat.save(buffer, "JPEG", quality=_JPEG_QUALITY, subsampling="4:4:4", comment=b"")
        return Served(buffer.getvalue(), to_pixels(buffer.getvalue()))
    pixels = pixels_of(flat)
    return Served(encode_png(pixels), pixels)
