"""Any depth, palette, transparency or colour space, brought to opaque 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

BACKGROUND = (255, 255, 255)
# sRGB profiles from different makers disagree by a level or two.
_SRGB_TOLERANCE = 2


def flatten(image: Image.Image) -> Image.Image:
    """Return an opaque 8-bit image, in mode L, RGB, CMYK or LAB."""
    if image.mode[0] in "IF":
        image = _grey_to_8_bits(image)
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        flat = Image.new("RGB", image.size, BACKGROUND)
        flat.paste(layer, mask=layer)
        return flat
    return image if image.mode in ("L", "RGB", "CMYK", "LAB") else image.convert("RGB")


def _grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey levels down. Pillow's own conversion clips them, which turns the image white."""
    levels = np.asarray(image)
    if image.mode == "F":
        if not (levels.min() >= 0 and levels.max() <= 1):
            raise ValueError("its floating-point levels are not between 0 and 1; save it with 8 or 16 bits")
        return Image.fromarray((levels * 255).round().astype(np.uint8))
    if levels.min() < 0 or levels.max() >= 2**16:
        raise ValueError("its levels are negative or need over 16 bits; save it with 8 or 16 bits")
    # Pillow widens a 12-bit TIFF without scaling it.
    bits = min(getattr(image, "tag_v2", {}).get(258, (16,))[0], 16)
    grey = (levels >> (bits - 8)).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = BACKGROUND[0]
    return Image.fromarray(grey)


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return a flattened image as RGB, through its colour profile if it has a usable one."""
    if image.mode == "LAB" or not profile or is_srgb(profile):
        return image if image.mode == "RGB" else image.convert("RGB")
    transform = _transform(profile, image.mode)
    return image.convert("RGB") if transform is None else transform.apply(image)


@lru_cache(maxsize=16)
def is_srgb(profile: bytes) -> bool:
    """Tell whether a decoder that applies this profile and one that ignores it see the same colours."""
    transform = _transform(profile, "RGB")
    if transform is None:
        return False
    steps = np.arange(0, 256, 15, dtype=np.uint8)
    probe = np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(len(steps), -1, 3)
    seen = np.asarray(transform.apply(Image.fromarray(probe)), dtype=np.int16)
    return bool(np.abs(seen - probe).max() <= _SRGB_TOLERANCE)


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that is damaged or made for another mode: viewers ignore those too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Without its one-pixel cache, a transform can be shared between threads.
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None
