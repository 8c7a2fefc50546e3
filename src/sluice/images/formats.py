"""What Pillow does not tell about a file: whether it is whole, and whether all decoders read it alike."""

import struct
import zlib

from PIL import ExifTags, Image, ImageFile

from sluice.images.colour import is_srgb

_PNG_BIT_DEPTH = 24  # The position of that byte in the file.
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# Where each pass of an interlaced PNG starts, and its steps.
_PNG_PASSES = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]
_SRGB_GAMMA = 1 / 2.2
# An orientation entry (tag and type) in each byte order.
_ORIENTATION_ENTRIES = (b"\x01\x12\x00\x03", b"\x12\x01\x03\x00")

Chunks = dict[bytes, list[memoryview]]


def png_chunks(data: bytes) -> Chunks:
    """Return a PNG's chunks. Pillow skips the checksums of the pixels, and the file's end."""
    chunks: Chunks = {}
    view, start = memoryview(data), 8
    while b"IEND" not in chunks:
        end = start + 8 + int.from_bytes(view[start : start + 4])
        if end + 4 > len(data):
            raise ValueError("the file is truncated")
        if zlib.crc32(view[start + 4 : end]) != int.from_bytes(view[end : end + 4]):
            raise ValueError("the file is damaged: a checksum is wrong")
        chunks.setdefault(data[start + 4 : start + 8], []).append(view[start + 8 : end])
        start = end + 4
    return chunks


def check_png_rows(image: Image.Image, data: bytes, chunks: Chunks) -> None:
    """Pillow leaves rows black if a PNG's pixels end early. Only then is it worth inflating them again."""
    # An interlaced file ends with its last odd row.
    corner = [image.getpixel((-1, row)) for row in range(image.height)[-2:]]
    if all(any(pixel) if isinstance(pixel, tuple) else pixel for pixel in corner):
        return
    bits = data[_PNG_BIT_DEPTH] * _PNG_CHANNELS[data[_PNG_BIT_DEPTH + 1]]
    missing = 0
    for left, top, across, down in _PNG_PASSES if image.info.get("interlace") else [(0, 0, 1, 1)]:
        if width := len(range(left, image.width, across)):
            missing += len(range(top, image.height, down)) * (1 + (width * bits + 7) // 8)
    if len(zlib.decompressobj().decompress(b"".join(chunks[b"IDAT"]), missing)) < missing:
        raise ValueError("the file is truncated")


def check_jpeg_end(data: bytes, scan_start: int) -> None:
    """A download that was cut short may be padded with zeros, which decode without complaint."""
    if data.rfind(b"\xff\xd9") < scan_start:
        raise ValueError("the file is truncated")


def scale_png_transparency(image: Image.Image, data: bytes) -> None:
    """Bring a PNG's transparent colour to 8 bits, as Pillow does with its pixels."""
    colour, depth = image.info.get("transparency"), data[_PNG_BIT_DEPTH]
    if colour is not None and image.mode == "L" and colour < 2**depth:
        image.info["transparency"] = colour * 255 // (2**depth - 1)
    elif colour is not None and image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(level >> 8 for level in colour)


def orientation(image: Image.Image) -> int | None:
    """Return a loaded image's EXIF orientation, 1 to 8, or None if its EXIF is malformed."""
    if image.format == "TIFF":
        return 1  # Pillow turns a TIFF as it loads it.
    if image.info.keys().isdisjoint(("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif")):
        return 1
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return None
    if value is None:
        exif = image.info.get("exif", b"")
        if exif and not image.getexif() and not exif.endswith(bytes(6)):
            return None  # It is not empty, yet nothing in it could be read.
        # Another decoder may find an entry where Pillow gave up.
        return None if any(entry in exif for entry in _ORIENTATION_ENTRIES) else 1
    if value == 0:
        return 1  # Some cameras write this for "unknown".
    return int(value) if value in range(1, 9) else None


def is_plain(image: ImageFile.ImageFile, data: bytes, chunks: Chunks) -> bool:
    """Tell whether a file, opened but not yet loaded, holds one opaque 8-bit sRGB picture and no other."""
    profile = image.info.get("icc_profile")
    if image.mode != "RGB" or image.has_transparency_data or (profile and not is_srgb(profile)):
        return False
    match image.format:
        case "JPEG":  # With further pictures it is "MPO", except under an HDR gain map.
            return "mp" not in image.info
        case "PNG":
            return (
                data[_PNG_BIT_DEPTH] == 8
                and chunks.keys().isdisjoint((b"acTL", b"fdAT", b"tRNS", b"cICP"))
                and abs(image.info.get("gamma", _SRGB_GAMMA) - _SRGB_GAMMA) < 0.01
            )
        case "WEBP":  # The extended header has flags for animation and alpha.
            return data[12:16] != b"VP8X" or not data[20] & 0x12
        case "BMP":  # A fourth byte in each pixel is alpha to some decoders.
            return data[28:30] == b"\x18\x00"
        case "PPM":  # More pictures may follow the first.
            tile = image.tile[0]
            whole = tile.offset + 3 * image.width * image.height == len(data)
            return data[:2] == b"P6" and tile.codec_name == "raw" and whole
    return False  # A TIFF has too many options on which decoders differ.
