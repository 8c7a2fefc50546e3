"""What Pillow does not tell about a file: whether it is whole, and whether all decoders read it alike."""

import struct
import zlib

from PIL import ExifTags, Image

from sluice.images.colour import is_srgb

_PNG_BIT_DEPTH = 24  # The position of that byte in the file.
_SRGB_GAMMA = 1 / 2.2
# An orientation entry (tag and type) in each byte order.
_ORIENTATION_ENTRIES = (b"\x01\x12\x00\x03", b"\x12\x01\x03\x00")


def png_chunks(data: bytes) -> set[bytes]:
    """Return the kinds of chunk in a PNG. Pillow skips the checksums of the pixels, and the file's end."""
    kinds: set[bytes] = set()
    view, start = memoryview(data), 8
    while b"IEND" not in kinds:
        end = start + 8 + int.from_bytes(view[start : start + 4])
        if end + 4 > len(data):
            raise ValueError("the file is truncated")
        if zlib.crc32(view[start + 4 : end]) != int.from_bytes(view[end : end + 4]):
            raise ValueError("the file is damaged: a checksum is wrong")
        kinds.add(data[start + 4 : start + 8])
        start = end + 4
    return kinds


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
        # Another decoder may find an entry where Pillow gave up.
        return None if any(entry in image.info.get("exif", b"") for entry in _ORIENTATION_ENTRIES) else 1
    if value == 0:
        return 1  # Some cameras write this for "unknown".
    return int(value) if value in range(1, 9) else None


def is_plain(image: Image.Image, data: bytes, chunks: set[bytes]) -> bool:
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
                and chunks.isdisjoint((b"acTL", b"fdAT", b"tRNS", b"cICP"))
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
        case "TIFF":
            tags, tag = image.getexif(), ExifTags.Base
            return (
                not getattr(image, "is_animated", True)
                and tags.get(tag.BitsPerSample) == (8, 8, 8)
                and tags.get(tag.PhotometricInterpretation) == 2
                and tags.get(tag.Orientation, 1) == 1
                and tag.SubIFDs not in tags
            )
    return False
