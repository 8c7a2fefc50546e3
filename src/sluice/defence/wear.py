"""The wear that honest images suffer. The inspector learns from worn copies, so that wear is not a wrong label."""

import io
import zlib

import numpy as np
from PIL import Image

_QUALITY = (40, 95)
_NOISE = (2, 8)  # in grey levels


def worn(image: np.ndarray) -> np.ndarray:
    """Return the image compressed or noisy, by an amount that its pixels choose."""
    rng = np.random.default_rng(zlib.crc32(image.tobytes()))
    if rng.random() < 0.5:
        noise = rng.uniform(*_NOISE) * rng.standard_normal(image.shape, np.float32)
        return (image + noise).round().clip(0, 255).astype(np.uint8)
    saved = io.BytesIO()
    Image.fromarray(image).save(saved, "JPEG", quality=int(rng.integers(*_QUALITY)))
    return np.array(Image.open(saved))
