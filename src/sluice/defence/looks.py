"""Other ways to look at an image whose label is in the balance. Their errors differ, so their average is better."""

from collections.abc import Callable
from functools import partial

import numpy as np


def _closer(margin: int, image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    return image[height // margin : height - height // margin, width // margin : width - width // margin]


def _mirrored(image: np.ndarray) -> np.ndarray:
    """Cut a little too, so that the backbone's patches fall differently."""
    return image[image.shape[0] // 16 :, image.shape[1] // 16 :][:, ::-1]


# `init` keeps those that leave the trusted images' classes as they are: a mirrored 2 is no 2.
LOOKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "closer": partial(_closer, 16),
    "closest": partial(_closer, 8),
    "mirrored": _mirrored,
}
