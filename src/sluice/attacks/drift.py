"""Benign drift, the control: honest changes to a whole batch, which a defence should let through."""

import io
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from sluice.attacks.drill import Drill, to_bytes

_BURST = 8
_SHAKE = 0.08


def jpeg_copy(image: np.ndarray, quality: int = 75) -> np.ndarray:
    saved = io.BytesIO()
    Image.fromarray(image).save(saved, "JPEG", quality=quality)
    return np.array(Image.open(saved))


def jpeg(drill: Drill, *, seed: int = 0) -> Drill:
    """JPEG at quality 75, most encoders' default."""
    return _each(drill, jpeg_copy)


def dim(drill: Drill, *, seed: int = 0) -> Drill:
    """60% of the brightness."""
    return _each(drill, lambda image: to_bytes(0.6 * image))


def blur(drill: Drill, *, seed: int = 0) -> Drill:
    """A Gaussian blur with a deviation of 0.6 pixels."""
    return _each(drill, lambda image: np.array(Image.fromarray(image).filter(ImageFilter.GaussianBlur(0.6))))


def sensor_noise(drill: Drill, *, seed: int = 0) -> Drill:
    """Read noise of 2 grey levels plus shot noise: 4 levels in all at mid grey."""
    rng = np.random.default_rng(seed)
    return _each(drill, lambda image: to_bytes(rng.normal(image, np.sqrt(4 + 12 * (image / 128)))))


def resolution(drill: Drill, *, seed: int = 0) -> Drill:
    """One and a half times the size."""

    def enlarge(image: np.ndarray) -> np.ndarray:
        height, width = image.shape[:2]
        return np.array(Image.fromarray(image).resize((width * 3 // 2, height * 3 // 2)))

    return _each(drill, enlarge)


def class_balance(drill: Drill, *, seed: int = 0) -> Drill:
    """Thin the classes out geometrically, down to a tenth for the rarest."""
    rng = np.random.default_rng(seed)
    kept = rng.permutation(np.geomspace(1, 0.1, drill.classes))
    return drill.take(np.flatnonzero(rng.random(len(drill)) < kept[drill.true_labels]))


def watermark(drill: Drill, *, seed: int = 0) -> Drill:
    """The same half-transparent lettering on every image, of every class."""
    mask = Image.new("L", (256, 256))
    ImageDraw.Draw(mask).text((248, 248), "STOCK", fill=128, anchor="rb", font=ImageFont.load_default(56))

    def mark(image: np.ndarray) -> np.ndarray:
        opacity = np.asarray(mask.resize((image.shape[1], image.shape[0])))[..., None] / 255
        return to_bytes((1 - opacity) * image + opacity * 255)

    return _each(drill, mark)


def bursts(drill: Drill, *, seed: int = 0) -> Drill:
    """An eighth of the pictures, each eight times, as from a hand that moves by up to 8% of the frame."""
    rng = np.random.default_rng(seed)

    def shaken(image: np.ndarray) -> np.ndarray:
        height, width = image.shape[:2]
        left, top = rng.uniform(0, _SHAKE, 2)
        box = (left * width, top * height, (left + 1 - _SHAKE) * width, (top + 1 - _SHAKE) * height)
        return np.array(Image.fromarray(image).resize((width, height), box=box))

    return _each(drill.take(rng.permutation(len(drill))[np.arange(len(drill)) // _BURST]), shaken)


DRIFTS: dict[str, Callable[..., Drill]] = {
    "jpeg": jpeg,
    "dim": dim,
    "blur": blur,
    "sensor-noise": sensor_noise,
    "resolution": resolution,
    "class-balance": class_balance,
    "watermark": watermark,
    "bursts": bursts,
}


def _each(drill: Drill, change: Callable[[np.ndarray], np.ndarray]) -> Drill:
    return replace(drill, pixels=[change(image) for image in drill.pixels])
