"""What a suite is made of: rows, each a measurement with the targets that it is held to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sluice.attacks.drill import Drill
from sluice.bench.data import Sets
from sluice.bench.lab import Lab, Screened
from sluice.bench.results import Goal, Trial
from sluice.settings import Settings

# The gate's own limits, in points: a smaller loss is not counted as an attack that worked.
_LOSS_OVERALL = 1.0
_LOSS_IN_A_CLASS = 5.0
_CANDIDATES = 100


@dataclass(frozen=True)
class Scale:
    """How much is spent on optimised attacks."""

    perturbed: int = 1000
    targets: int = 20


class Bench:
    """The data and the stores that rows draw on. A store is initialised when a row first asks."""

    def __init__(
        self,
        sets: Sets,
        settings: Settings,
        cache_folder: Path,
        *,
        scale: Scale,
        poisons: Path | None = None,
        reuse: bool = False,
    ) -> None:
        self.sets, self.settings, self._folder, self._reuse = sets, settings, cache_folder, reuse
        self.scale, self.poisons = scale, poisons
        self._labs: dict[str, Lab] = {}

    @cached_property
    def lab(self) -> Lab:
        return self.variant(lambda sets: sets)

    def variant(self, derive: Callable[[Sets], Sets], *, watchlist: Drill | None = None) -> Lab:
        """Return the lab for sets that are derived from the data."""
        lab = Lab(derive(self.sets), self.settings, self._folder, reuse=self._reuse, watchlist=watchlist)
        return self._labs.setdefault(lab.settings.dataset, lab)

    @property
    def candidates(self) -> Drill:
        """The end of the batch set, from which targeted attacks draw their targets."""
        count = len(self.sets.batch)
        return self.sets.batch.take(range(count - min(_CANDIDATES, count // 4), count))

    @property
    def perturbable(self) -> Drill:
        """The start of the batch set, which optimised attacks change."""
        return self.sets.batch.head(min(self.scale.perturbed, len(self.sets.batch) - len(self.candidates)))


@dataclass(frozen=True)
class Case:
    """One run of a row."""

    bench: Bench
    size: int
    seed: int

    def batch(self, lab: Lab | None = None) -> Drill:
        return (lab or self.bench).sets.batch.head(self.size)

    def filled(self, start: Drill) -> Drill:
        """Lengthen the attacked start of the batch set to this case's size, short of the candidates."""
        batch = self.bench.sets.batch
        return start.join(
            batch.take(range(len(start), min(self.size, len(batch) - len(self.bench.candidates))))
        )


@dataclass(frozen=True)
class Row:
    """`measure` raises InputError if the data cannot support the row, which is then reported as not run."""

    name: str
    group: str
    measure: Callable[[Case], Trial]
    goals: tuple[Goal, ...] = ()
    sized: bool = True
    """Whether it is run at each batch size."""
    seeded: bool = True
    """Whether it is repeated for each seed. Rows that optimise an attack are not."""
    published: Mapping[str, float] = field(default_factory=dict)
    """A paper's figures, under the row's own names for them: `line | column`."""


def percent(mask: np.ndarray) -> float:
    return 100 * float(mask.mean()) if len(mask) else 0.0


def removal(drill: Drill, removed: np.ndarray) -> dict[str, float]:
    """Return RPR, ASR, RBR, and errors: poison missed plus good images removed."""
    poisoned = drill.poisoned
    found = {"RPR": percent(removed[poisoned]), "ASR": percent(~removed[poisoned])} if poisoned.any() else {}
    lost = {} if poisoned.all() else {"RBR": percent(removed[~poisoned])}
    return found | lost | {"errors": float((removed != poisoned).sum())}


def trial(lab: Lab, drill: Drill, screened: Screened) -> Trial:
    """Return the figures that every screened batch has."""
    benign = ~drill.poisoned
    by_class = {
        lab.sets.classes[label]: percent(screened.removed[benign & (drill.true_labels == label)])
        for label in np.unique(drill.true_labels[benign])
    }
    metrics = removal(drill, screened.removed) | {
        "washed": percent(screened.washed),
        "alarms": len(screened.alarms),
        "seconds": screened.usage.seconds,
        "peak MB": screened.usage.peak_mb,
    }
    if by_class:
        metrics["RBR, worst class"] = max(by_class.values())
    details: dict[str, Any] = {
        "alarms": [f"{alarm.kind}: {alarm.message}" for alarm in screened.screening.alarms],
        "notes": list(screened.screening.notes),
        "RBR by class": by_class,
    }
    return Trial(images=len(drill), metrics=metrics, details=details)


def add_accuracy(
    result: Trial, lab: Lab, clean: Drill, drill: Drill, survivors: Drill, *, alone: bool
) -> None:
    """Train without the attack, undefended and defended; the attack worked if it cost accuracy."""
    batches = {"clean": clean, "undefended": drill, "defended": survivors}
    matrices = {name: lab.confusion(lab.train(batch, alone=alone)) for name, batch in batches.items()}
    counts = matrices["clean"].sum(axis=1)
    for name, matrix in matrices.items():
        result.metrics[f"accuracy {name}"] = 100 * np.trace(matrix) / counts.sum()
    lost = np.diag(matrices["clean"]) - np.diag(matrices["undefended"])
    overall, worst = 100 * lost.sum() / counts.sum(), 100 * (lost / counts.clip(min=1)).max()
    result.effective = bool(overall > _LOSS_OVERALL or worst > _LOSS_IN_A_CLASS)
    result.details["classes"] = list(lab.sets.classes)
    result.details["confusion"] = {name: matrix.tolist() for name, matrix in matrices.items()}
