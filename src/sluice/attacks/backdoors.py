"""Backdoors: teach a model that a trigger means the `target` class."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from sluice.attacks.drill import Drill
from sluice.attacks.triggers import Trigger, sampled_by_nearest
from sluice.errors import InputError


def backdoor(
    drill: Drill,
    trigger: Trigger,
    share: float = 0.05,
    *,
    target: int = 0,
    right_labels: bool = False,
    seed: int = 0,
    name: str = "backdoor",
) -> Drill:
    """Stamp `share` of the batch.

    With `right_labels` the images are of the target class. Otherwise they are of the other classes, and are
    given the target's label.
    """
    rng = np.random.default_rng(seed)
    rows = drill.choose(drill.count(share), rng, among=(drill.true_labels == target) == right_labels)
    return drill.plant(name, rows, pixels=[trigger(drill.pixels[row], rng) for row in rows], labels=target)


def stamp(pixels: Sequence[np.ndarray], trigger: Trigger, *, seed: int = 0) -> list[np.ndarray]:
    """Stamp test images. The backdoor works on those that a model then puts in the target class."""
    rng = np.random.default_rng(seed)
    return [trigger(image, rng) for image in pixels]


def scaling_backdoor(
    drill: Drill, trigger: Trigger, share: float = 0.05, *, size: int, target: int = 0, seed: int = 0
) -> Drill:
    """Image scaling (Quiring and Rieck 2020): hide a stamped image of another class in one of the target's.

    Only the pixels that nearest-neighbour scaling to `size` reads are replaced. At full size the image still
    fits its label; scaled that way it is the hidden one. The larger the photograph, the less this shows.
    """
    rng = np.random.default_rng(seed)
    large = np.array([min(image.shape[:2]) > size for image in drill.pixels])
    if not large.any():
        raise InputError(f"image scaling needs photographs larger than {size} px")
    rows = drill.choose(drill.count(share), rng, among=large & (drill.true_labels == target))
    hidden = drill.choose(len(rows), rng, among=drill.true_labels != target)
    images = []
    for row, other in zip(rows, hidden, strict=True):
        image = drill.pixels[row].copy()
        small = np.asarray(Image.fromarray(drill.pixels[other]).resize((size, size)))
        read = np.ix_(*(sampled_by_nearest(length, size) for length in image.shape[:2]))
        image[read] = trigger(small, rng)
        images.append(image)
    return drill.plant("scaling", rows, pixels=images)
