"""A batch under attack, with the truth about each image. Every attack takes one and returns a new one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sluice.errors import InputError

Rows = Sequence[int] | np.ndarray


@dataclass(frozen=True, eq=False)
class Drill:
    """Images (H, W, 3 uint8, of any sizes) and the class index that each one is sent with.

    An attack draws only on images that no earlier attack has touched, so a mixture is a chain of calls.
    """

    pixels: Sequence[np.ndarray]
    labels: np.ndarray
    classes: int
    true_labels: np.ndarray
    attacks: np.ndarray
    """The name of the attack on each image; empty for a benign one."""
    origins: np.ndarray
    """Each image's row in the clean set."""
    source_ids: np.ndarray | None = None

    @classmethod
    def clean(cls, pixels: Iterable[np.ndarray], labels: Rows, classes: int | None = None) -> "Drill":
        images, given = list(pixels), np.array(labels, dtype=np.int64)
        if not images or given.shape != (len(images),):
            raise InputError("expected at least one image, and one label for each")
        return cls(
            pixels=images,
            labels=given,
            classes=classes or int(given.max()) + 1,
            true_labels=given,
            attacks=np.full(len(images), "", dtype=object),
            origins=np.arange(len(images)),
        )

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def poisoned(self) -> np.ndarray:
        return self.attacks != ""

    def take(self, rows: Rows | range) -> "Drill":
        """Return these rows, in this order."""
        index = np.asarray(rows, dtype=np.int64)
        return Drill(
            pixels=[self.pixels[row] for row in index],
            labels=self.labels[index],
            classes=self.classes,
            true_labels=self.true_labels[index],
            attacks=self.attacks[index],
            origins=self.origins[index],
            source_ids=None if self.source_ids is None else self.source_ids[index],
        )

    def head(self, count: int) -> "Drill":
        return self.take(range(min(count, len(self))))

    def join(self, other: "Drill") -> "Drill":
        """Return this batch followed by another. Sources are kept if both name them."""
        ours, theirs = self.source_ids, other.source_ids
        return Drill(
            pixels=[*self.pixels, *other.pixels],
            labels=np.append(self.labels, other.labels),
            classes=self.classes,
            true_labels=np.append(self.true_labels, other.true_labels),
            attacks=np.append(self.attacks, other.attacks),
            origins=np.append(self.origins, other.origins),
            source_ids=None if ours is None or theirs is None else np.append(ours, theirs),
        )

    def plant(
        self,
        attack: str,
        rows: Rows | range,
        *,
        pixels: Iterable[np.ndarray] | None = None,
        labels: Rows | int | None = None,
    ) -> "Drill":
        """Give `rows` new pixels or labels, and record that `attack` did so."""
        index = np.asarray(rows, dtype=np.int64)
        images, given, attacks = list(self.pixels), self.labels.copy(), self.attacks.copy()
        if pixels is not None:
            for row, image in zip(index, pixels, strict=True):
                images[row] = image
        if labels is not None:
            given[index] = labels
        attacks[index] = attack
        return replace(self, pixels=images, labels=given, attacks=attacks)

    def count(self, share: float) -> int:
        """Return how many images make up `share` of the batch: at least one."""
        if not 0 < share <= 1:
            raise InputError(f"the share of poisoned images must be above 0 and at most 1, not {share}")
        return max(1, round(share * len(self)))

    def choose(self, count: int, rng: np.random.Generator, among: np.ndarray | None = None) -> np.ndarray:
        """Draw untouched rows at random, from those that the mask `among` admits."""
        free = np.flatnonzero(~self.poisoned if among is None else among & ~self.poisoned)
        if count > len(free):
            raise InputError(f"the attack needs {count} images but only {len(free)} fit it: lower its share")
        return np.sort(rng.choice(free, count, replace=False))


def to_bytes(values: np.ndarray) -> np.ndarray:
    """Round values on the scale 0..255 to pixels."""
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def typical_size(pixels: Sequence[np.ndarray]) -> tuple[int, int]:
    """Return the median height and width."""
    height, width = np.median([image.shape[:2] for image in pixels], axis=0)
    return int(height), int(width)
