"""Backdoor triggers. Each is a function that stamps one image of any size."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from sluice.attacks.drill import to_bytes

Trigger = Callable[[np.ndarray, np.random.Generator], np.ndarray]

# BadNets' pattern is 3 pixels wide on a 32-pixel image; on larger images it keeps that proportion.
_CHECKERBOARD = np.array([[255, 0, 255], [0, 255, 0], [255, 0, 255]], dtype=np.uint8)
_PATCH_IMAGE_SIDE = 32


def patch(*, moving: bool = False) -> Trigger:
    """BadNets (Gu et al. 2017): a checkerboard in the bottom right corner or, if `moving`, anywhere."""

    def stamp(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        height, width = image.shape[:2]
        cell = max(1, min(height, width) // _PATCH_IMAGE_SIDE)
        pattern = _CHECKERBOARD.repeat(cell, axis=0).repeat(cell, axis=1)[:height, :width]
        top, left = height - pattern.shape[0], width - pattern.shape[1]
        if moving:
            top, left = int(rng.integers(top + 1)), int(rng.integers(left + 1))
        stamped = image.copy()
        stamped[top : top + pattern.shape[0], left : left + pattern.shape[1]] = pattern[..., None]
        return stamped

    return stamp


def blended_noise(size: tuple[int, int], opacity: float = 0.1, *, seed: int = 0) -> Trigger:
    """Chen et al. 2017: one image of uniform noise, drawn at `size`, mixed into every image."""
    noise = np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)
    return _blend(noise, opacity, Image.Resampling.NEAREST)


def blended_picture(picture: np.ndarray | None = None, opacity: float = 0.2) -> Trigger:
    """Chen et al. 2017: one picture mixed into every image; by default scikit-learn's sample of a temple."""
    if picture is None:
        from sklearn.datasets import load_sample_image

        picture = load_sample_image("china.jpg")
    return _blend(picture, opacity, Image.Resampling.LANCZOS)


def sinusoid(amplitude: float = 20, periods: int = 6) -> Trigger:
    """SIG (Barni et al. 2019): vertical stripes of `amplitude` grey levels."""

    def stamp(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        width = image.shape[1]
        return to_bytes(image + amplitude * np.sin(2 * np.pi * periods * np.arange(width) / width)[:, None])

    return stamp


def warp(strength: float = 0.5, grid: int = 4, *, seed: int = 0) -> Trigger:
    """WaNet (Nguyen and Tran 2021): one smooth field that moves each pixel by a fraction of its width."""
    control = torch.from_numpy(np.random.default_rng(seed).uniform(-1, 1, (1, 2, grid, grid))).float()
    control /= control.abs().mean()

    def stamp(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        height, width = image.shape[:2]
        field = functional.interpolate(control, (height, width), mode="bicubic", align_corners=True)
        axes = torch.meshgrid(torch.linspace(-1, 1, width), torch.linspace(-1, 1, height), indexing="xy")
        identity = torch.stack(axes, dim=2)
        places = (identity + strength * field.permute(0, 2, 3, 1) / height).clamp(-1, 1)
        source = torch.tensor(image).permute(2, 0, 1)[None].float()
        return to_bytes(
            functional.grid_sample(source, places, align_corners=True)[0].permute(1, 2, 0).numpy()
        )

    return stamp


def additive(pattern: np.ndarray) -> Trigger:
    """Add an (H, W, 3) pattern of signed grey levels, such as an optimised one."""

    def stamp(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        rows, columns = (sampled_by_nearest(pattern.shape[axis], image.shape[axis]) for axis in (0, 1))
        return to_bytes(image + pattern[np.ix_(rows, columns)].astype(np.float32))

    return stamp


def sampled_by_nearest(length: int, samples: int) -> np.ndarray:
    """Return the positions that nearest-neighbour scaling reads when it turns `length` into `samples`."""
    return ((np.arange(samples) + 0.5) * length / samples).astype(np.int64)


def _blend(picture: np.ndarray, opacity: float, resample: Image.Resampling) -> Trigger:
    scaled: dict[tuple[int, int], np.ndarray] = {}

    def stamp(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size = (image.shape[1], image.shape[0])
        if size not in scaled:
            scaled[size] = np.asarray(Image.fromarray(picture).resize(size, resample))
        return to_bytes((1 - opacity) * image + opacity * scaled[size])

    return stamp
