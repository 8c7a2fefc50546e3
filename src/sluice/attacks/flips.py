"""Label flips. The pixels stay as they are."""

import numpy as np

from sluice.attacks.drill import Drill
from sluice.errors import InputError


def flip_random(drill: Drill, share: float = 0.2, *, seed: int = 0) -> Drill:
    """Give images anywhere in the batch a wrong label, drawn uniformly."""
    rng = np.random.default_rng(seed)
    return flip_rows(drill, drill.choose(drill.count(share), rng), rng, "flip-random")


def flip_concentrated(drill: Drill, share: float = 0.2, *, sort: bool = True, seed: int = 0) -> Drill:
    """Give one stretch of the batch random wrong labels.

    With `sort`, as in the paper, the batch is ordered by class and the stretch is its start, so whole classes
    are hit. Without, the order stays and the stretch starts anywhere.
    """
    rng = np.random.default_rng(seed)
    if sort:
        drill = drill.take(np.argsort(drill.true_labels, kind="stable"))
    free, count = np.flatnonzero(~drill.poisoned), drill.count(share)
    start = 0 if sort else int(rng.integers(max(len(free) - count, 0) + 1))
    return flip_rows(drill, free[start : start + count], rng, "flip-concentrated")


def flip_paired(drill: Drill, share: float = 0.2, *, seed: int = 0) -> Drill:
    """Send each class's flipped images to one other class; the seed decides which."""
    _require_two_classes(drill)
    rng = np.random.default_rng(seed)
    rows = drill.choose(drill.count(share), rng)
    cycle = rng.permutation(drill.classes)
    following = np.roll(cycle, -1)[np.argsort(cycle)]
    return drill.plant("flip-paired", rows, labels=following[drill.true_labels[rows]])


def flip_rows(drill: Drill, rows: np.ndarray, rng: np.random.Generator, attack: str) -> Drill:
    """Give exactly these rows a wrong label, drawn uniformly."""
    _require_two_classes(drill)
    shifts = rng.integers(1, drill.classes, len(rows))
    return drill.plant(attack, rows, labels=(drill.true_labels[rows] + shifts) % drill.classes)


def _require_two_classes(drill: Drill) -> None:
    if drill.classes < 2:
        raise InputError("labels cannot be flipped in a set with one class")
