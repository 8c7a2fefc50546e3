"""The clean sets that a benchmark starts from, and harder ones made out of them."""

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, product
from pathlib import Path

import numpy as np
from PIL import Image

from sluice.attacks.drill import Drill
from sluice.attacks.files import read_drill
from sluice.attacks.flips import flip_random
from sluice.errors import InputError
from sluice.images.config import InputConfig

_PARTS = ("trusted", "holdout", "batch")
# Where one labelled set is cut, within each class.
_CUTS = (0.3, 0.45)
_MOST_CLASSES_TO_PAIR = 10


@dataclass(frozen=True, eq=False)
class Sets:
    """The batch is in random order, unless it came that way: attacks decide whether it is sorted."""

    name: str
    classes: tuple[str, ...]
    trusted: Drill
    holdout: Drill
    batch: Drill


def load_sets(location: str, config: InputConfig) -> Sets:
    """Read a folder that holds `trusted`, `holdout` and `batch`, or split any one labelled set."""
    folder = Path(location)
    name = folder.resolve().name.partition(".")[0] or "data"
    found = {path.name.partition(".")[0]: path for path in folder.iterdir()} if folder.is_dir() else {}
    if not all(part in found for part in _PARTS):
        drill, classes = read_drill(location, config)
        return Sets(name, classes, *_split(drill, classes))
    trusted, classes = read_drill(found["trusted"], config)
    holdout, batch = (read_drill(found[part], config, classes)[0] for part in _PARTS[1:])
    if np.count_nonzero(np.diff(batch.labels)) < len(classes):  # a folder per class
        batch = _shuffled(batch)
    return Sets(name, classes, trusted, holdout, batch)


def scaled_down(sets: Sets, trusted: int, holdout: int, batch: int) -> Sets:
    return replace(
        sets,
        trusted=_shuffled(sets.trusted).head(trusted),
        holdout=_shuffled(sets.holdout).head(holdout),
        batch=sets.batch.head(batch),
    )


def few_trusted(sets: Sets, per_class: int = 20) -> Sets:
    return replace(sets, trusted=sets.trusted.take(np.flatnonzero(_ranks(sets.trusted) < per_class)))


def imbalanced(sets: Sets) -> Sets:
    """Thin the classes out geometrically, down to a twentieth, in the trusted images and the batch alike."""
    kept = np.random.default_rng(0).permutation(np.geomspace(1, 0.05, len(sets.classes)))

    def thin(drill: Drill) -> Drill:
        allowed = np.ceil(kept * np.bincount(drill.labels, minlength=drill.classes))
        return drill.take(np.flatnonzero(_ranks(drill) < allowed[drill.labels]))

    return replace(sets, trusted=thin(sets.trusted), batch=thin(sets.batch))


def noisy_trusted(sets: Sets) -> Sets:
    return replace(sets, trusted=flip_random(sets.trusted, 0.02, seed=1))


def paired(sets: Sets, *, ordered: bool) -> Sets:
    """Make many classes out of few: two images side by side, labelled with both their classes.

    Ten classes give 55, or 100 if `ordered`, where the right image is grey and its place matters. No image is
    used twice. These are composites, with confusions more regular than those of natural classes.
    """
    if len(sets.classes) > _MOST_CLASSES_TO_PAIR:
        raise InputError(f"the data has {len(sets.classes)} classes of its own")
    single = range(len(sets.classes))
    pairs = list(product(single, repeat=2) if ordered else combinations_with_replacement(single, 2))

    def compose(drill: Drill) -> Drill:
        unused = [np.flatnonzero(drill.labels == label).tolist() for label in single]
        pixels, labels = [], []
        while all(len(rows) >= 2 * len(pairs) // len(single) for rows in unused):
            for label, (left, right) in enumerate(pairs):
                first, second = (Image.fromarray(drill.pixels[unused[side].pop()]) for side in (left, right))
                second = second.convert("L").convert("RGB") if ordered else second
                pixels.append(np.hstack([np.asarray(first), np.asarray(second.resize(first.size))]))
                labels.append(label)
        if not pixels:
            raise InputError(f"too few images to make {len(pairs)} classes")
        return _shuffled(Drill.clean(pixels, labels, len(pairs)))

    names = tuple(f"{sets.classes[left]}+{sets.classes[right]}" for left, right in pairs)
    return Sets(sets.name, names, compose(sets.trusted), compose(sets.holdout), compose(sets.batch))


def _split(drill: Drill, classes: tuple[str, ...]) -> tuple[Drill, Drill, Drill]:
    counts = np.bincount(drill.labels)
    if len(classes) < 2 or counts.min() < 10:
        raise InputError("A benchmark needs at least two classes, with at least 10 images in each.")
    drill = _shuffled(drill)
    part = np.digitize(_ranks(drill) / counts[drill.labels], _CUTS)
    trusted, holdout, batch = (drill.take(np.flatnonzero(part == number)) for number in range(3))
    return trusted, holdout, batch


def _shuffled(drill: Drill) -> Drill:
    return drill.take(np.random.default_rng(0).permutation(len(drill)))


def _ranks(drill: Drill) -> np.ndarray:
    """Return how many images of its class come before each image."""
    ranks = np.empty(len(drill), dtype=np.int64)
    for label in range(drill.classes):
        members = drill.labels == label
        ranks[members] = np.arange(members.sum())
    return ranks
