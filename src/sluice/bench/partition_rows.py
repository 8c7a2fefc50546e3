"""Tables 2 to 5 of the partition-and-inspection paper: SPIA and RPIA at every n."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from sluice.attacks.flips import flip_concentrated, flip_random
from sluice.bench.peers import DELTA, ROUNDS
from sluice.bench.results import Trial
from sluice.bench.rows import Case, Row, percent
from sluice.defence.partition import rpia, spia

PARTS = (1, 2, 4, 8, 10, 50, 100, 200, 500, 1000, 2000, 4000, 8000, 10_000)
_IMAGES, _POISONED, _ACCURACY = 10_000, 2000, 0.8134
_SIMULATIONS = 20

# One figure for each n in PARTS; n = 1 is the paper's "no defence". It also lists ASR, which is 100 - RPR.
_PUBLISHED = {
    2: {
        "SPIA RPR": "0 100 100 100 100 100 100 100 100 100 99.5 91.8 96.6 81.3",
        "SPIA RBR": "0 37.5 6.3 6.3 0 0 0 0 1.3 9.3 23.1 22.1 22.5 18.7",
        "RPIA RPR": "0 0 0 0 0 38.2 67.4 80.8 89.2 90.8 89.6 86.8 83.9 81.3",
        "RPIA RBR": "0 0 0 0 0 30.4 50.3 60.7 62.6 60.2 55.9 40.5 28.5 18.7",
    },
    3: {
        "SPIA RPR": "0 0 0 0 0 2.2 8.1 13.5 34.5 53.4 71.8 60.8 83.1 81.3",
        "SPIA RBR": "0 0 0 0 0 2 6.7 9.8 24.9 35.4 44.9 28.2 29.3 18.7",
        "RPIA RPR": "0 0 0 0 0 38.9 67.8 82.1 89 91.1 89 86.8 83.5 81.3",
        "RPIA RBR": "0 0 0 0 0 31.9 51.5 61.9 61.9 59 54.7 40.8 29.3 18.7",
    },
    4: {
        "SPIA RPR": "0 100 100 100 100 100 100 100 100 100 100 100 100 99",
        "SPIA RBR": "0 37.5 6.3 6.3 12.5 10 7.5 8.1 12 17.5 28.1 22.8 25.3 20.4",
        "SPIA accuracy": "67.1 80.7 80.8 80.8 80.7 81.1 81.2 80.7 80.8 80.4 80.8 80.7 80.8 80.5",
        "RPIA RPR": "0 0 0 26.4 30.5 80.6 91.8 96.8 98.9 99.4 99.2 99.1 98.7 98.5",
        "RPIA RBR": "0 0 0 22.7 26.2 68.1 74.8 76 71.5 67.4 63.3 44.2 31.6 20.3",
        "RPIA accuracy": "67.1 69.1 66.8 68.2 67.3 76.3 71.4 78.9 79.8 80.3 79.6 80.4 80.7 79.8",
    },
    5: {
        "SPIA RPR": "0 0 0 0 0 9.4 17.8 31.5 50.9 63.8 79.8 71.7 97.6 97.2",
        "SPIA RBR": "0 0 0 0 0 7.7 14.3 22.7 36.5 42.9 50 29.9 29.9 18.4",
        "SPIA accuracy": "67.1 66.8 67.6 67.4 66.2 63.4 64.9 67.6 69 68.3 75.2 75 80.3 80.2",
        "RPIA RPR": "0 0 0 0 0 64.1 82.8 92.9 98.4 98.8 99.1 98.8 97.6 97.2",
        "RPIA RBR": "0 0 0 0 0 51.1 63.6 68.5 67.4 62.1 59.5 41.9 29.7 18.4",
        "RPIA accuracy": "67.1 68.4 67.6 69.6 69.5 70.5 76.1 76.8 79.5 79.1 76.6 79.9 79.9 79.8",
    },
}


def published(table: int) -> dict[str, float]:
    return {
        f"{parts} | {column}": float(figure)
        for column, figures in _PUBLISHED[table].items()
        for parts, figure in zip(PARTS, figures.split(), strict=True)
    }


def _sweep(agrees: np.ndarray, accuracy: float, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield `n | algorithm`, and what it removes."""
    verdicts, generator = torch.from_numpy(agrees), torch.Generator().manual_seed(seed)
    for parts in PARTS:
        yield f"{parts} | SPIA", spia(verdicts, parts=parts, accuracy=accuracy, delta=DELTA).numpy()
        removed = rpia(
            verdicts, parts=parts, rounds=ROUNDS, accuracy=accuracy, delta=DELTA, generator=generator
        )
        yield f"{parts} | RPIA", removed.numpy()


def _rates(name: str, poisoned: np.ndarray, removed: np.ndarray) -> dict[str, float]:
    return {f"{name} RPR": percent(removed[poisoned]), f"{name} RBR": percent(removed[~poisoned])}


def simulate(concentrated: bool, seed: int) -> dict[str, float]:
    """One run of the paper's simulation. Whether the inspector agrees with a label is drawn once."""
    rng = np.random.default_rng(seed)
    poisoned = (np.arange(_IMAGES) if concentrated else rng.permutation(_IMAGES)) < _POISONED
    agrees = (rng.random(_IMAGES) < _ACCURACY) != poisoned
    figures: dict[str, float] = {}
    for name, removed in _sweep(agrees, _ACCURACY, seed):
        figures |= _rates(name, poisoned, removed)
    return figures


def _simulated(concentrated: bool, case: Case) -> Trial:
    runs = [simulate(concentrated, seed) for seed in range(_SIMULATIONS)]
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    deviations = {name: float(np.std(values, ddof=1)) for name, values in columns.items()}
    means = {name: float(np.mean(values)) for name, values in columns.items()}
    return Trial(_IMAGES, means, details={"runs": _SIMULATIONS, "deviation of one run": deviations})


def _trained(concentrated: bool, case: Case) -> Trial:
    lab, clean = case.bench.lab, case.bench.sets.batch.head(_IMAGES)
    drill = (flip_concentrated if concentrated else flip_random)(clean, seed=case.seed)
    inspector, features = lab.train(), lab.pooled(drill.pixels)
    agrees, accuracy = (
        inspector.logits(features).argmax(dim=1).numpy() == drill.labels,
        lab.accuracy(inspector),
    )
    result = Trial(
        len(drill), {}, details={"inspector's accuracy": accuracy, "classes": list(lab.sets.classes)}
    )
    # The paper shows the confusion matrices of its best settings.
    best = ("100 | SPIA", "8000 | RPIA") if concentrated else ("8000 | SPIA", "4000 | RPIA")
    confusion = result.details["confusion"] = {"undefended": lab.confusion(lab.train(drill)).tolist()}
    for name, removed in _sweep(agrees, accuracy / 100, case.seed):
        head = lab.fit(features[~removed], drill.labels[~removed])
        result.metrics |= _rates(name, drill.poisoned, removed) | {f"{name} accuracy": lab.accuracy(head)}
        if name in best:
            confusion[f"n = {name.replace(' |', ',')}"] = lab.confusion(head).tolist()
    return result


def _row(table: int, title: str, concentrated: bool, *, trained: bool) -> Row:
    measure = partial(_trained if trained else _simulated, concentrated)
    group = f"Partition and inspection, Table {table}: {title}"
    return Row(f"partition-{table}", group, measure, sized=False, seeded=trained, published=published(table))


PARTITION_ROWS = [
    _row(2, "simulation, concentrated flips", True, trained=False),
    _row(3, "simulation, random flips", False, trained=False),
    _row(4, "trained model, concentrated flips", True, trained=True),
    _row(5, "trained model, random flips", False, trained=True),
]
