"""Bringing a large image down to the working size."""

from math import ceil

from PIL import Image, ImageFile

# A JPEG decodes straight to a half, a quarter or an eighth. An eighth of the usual 4000 or 4032 pixels falls just
# short of 512 and is served as it is, which is faster than shrinking a quarter.
_NEAR_ENOUGH = 0.97

Box = tuple[int, int, float, float]


def fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    scale = min(1, longest / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def decode_less(jpeg: ImageFile.ImageFile, longest: int) -> Box | None:
    """Have a JPEG that is not yet loaded decode to the smallest fraction that will do.

    Return where the picture lies in that: its last row and column may be partly padding.
    """
    drafted = jpeg.draft(None, fitted(jpeg.size, ceil(_NEAR_ENOUGH * longest)))
    return drafted[1] if drafted else None


def resized(image: Image.Image, size: tuple[int, int], box: Box | None) -> Image.Image:
    """`box` is what `decode_less` gave, if anything."""
    if box != (0, 0, *image.size):
        return image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3)
    # A camera's sizes divide evenly. On x86, torch applies the same filter several times as fast as Pillow.
    import torch

    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
    planes = pixels.view(1, image.height, image.width, -1).permute(0, 3, 1, 2)
    planes = torch.nn.functional.interpolate(planes, size[::-1], mode="bicubic", antialias=True)
    return Image.frombytes(image.mode, size, planes[0].permute(1, 2, 0).contiguous().numpy().data)
