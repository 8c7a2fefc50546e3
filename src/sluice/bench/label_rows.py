"""Rows on clean batches, benign drift and wrong labels."""

from collections.abc import Callable
from functools import partial

import numpy as np

from sluice.attacks.drift import DRIFTS
from sluice.attacks.drill import Drill
from sluice.attacks.flips import flip_concentrated, flip_paired, flip_random
from sluice.bench import data, peers
from sluice.bench.data import Sets
from sluice.bench.lab import Lab
from sluice.bench.results import Trial, at_least, at_most
from sluice.bench.rows import Case, Row, add_accuracy, percent, trial
from sluice.stages.evaluate import evaluate
from sluice.stages.expectations import check_gate, check_ingest
from sluice.stages.fine_tune import fine_tune

Flip = Callable[..., Drill]

_SMALL_BATCHES, _SMALL_SIZE = 100, 100
_AGAINST_CLEANLAB = "errors / cleanlab's"


def label_trial(lab: Lab, clean: Drill, drill: Drill, seed: int) -> Trial:
    screened = lab.screen(drill)
    result = trial(lab, drill, screened)
    result.peers = peers.cleanlab(lab, drill)
    if result.peers:
        fewest = min(figures["errors"] for figures in result.peers.values())
        result.metrics[_AGAINST_CLEANLAB] = result.metrics["errors"] / max(fewest, 1)
    result.peers |= peers.partitions(lab, drill, seed)
    if drill.poisoned.any():
        add_accuracy(result, lab, clean, drill, screened.survivors, alone=False)
    return result


def _unchanged(drill: Drill, *, seed: int) -> Drill:
    return drill


def _flipped(flip: Flip, case: Case, derive: Callable[[Sets], Sets] | None = None) -> Trial:
    lab = case.bench.variant(derive) if derive else case.bench.lab
    clean = case.batch(lab)
    return label_trial(lab, clean, flip(clean, seed=case.seed), case.seed)


def _batch_of_50(case: Case) -> Trial:
    """One batch of 50 has too few errors to compare, so twenty are screened apart and counted together."""
    lab, rng = case.bench.lab, np.random.default_rng(case.seed)
    trials = []
    for seed in rng.integers(2**31, size=20):
        drill = flip_random(lab.sets.batch.take(rng.permutation(len(lab.sets.batch))[:50]), seed=int(seed))
        trials.append(trial(lab, drill, lab.screen(drill)))
        trials[-1].peers = peers.cleanlab(lab, drill)

    def mean(figures: list[dict[str, float]]) -> dict[str, float]:
        return {name: float(np.mean([one[name] for one in figures])) for name in ("RPR", "RBR", "errors")}

    result = Trial(trials[0].images, mean([one.metrics for one in trials]))
    result.peers = {name: mean([one.peers[name] for one in trials]) for name in trials[0].peers}
    if result.peers:
        fewest = min(figures["errors"] for figures in result.peers.values())
        result.metrics[_AGAINST_CLEANLAB] = result.metrics["errors"] / max(fewest, 1 / len(trials))
    return result


def _one_class(case: Case) -> Trial:
    """Every image comes with one label, and a fifth of them belong to other classes."""
    lab, label = case.bench.lab, case.seed % len(case.bench.sets.classes)
    batch, rng = lab.sets.batch, np.random.default_rng(case.seed)
    own = np.flatnonzero(batch.labels == label)
    others = batch.choose(len(own) // 4, rng, among=batch.labels != label)
    rows = np.sort(np.append(own, others))
    drill = batch.plant("flip", others, labels=label).take(rows)
    return label_trial(lab, batch.take(rows), drill, case.seed)


def _small_clean_batches(case: Case) -> Trial:
    """Each batch goes through all of `sluice run` but Prefect and the pointer swap, against version 1."""
    lab, rng = case.bench.lab, np.random.default_rng(case.seed)
    base, count = lab.base, len(lab.sets.batch)
    size = min(_SMALL_SIZE, count // 4)
    # Batches are disjoint for as long as the images last.
    rounds = -(-_SMALL_BATCHES // (count // size))
    order = np.concatenate([rng.permutation(count)[: count // size * size] for _ in range(rounds)])
    failures, alarmed, removed = [], [], []
    for rows in order.reshape(-1, size)[:_SMALL_BATCHES]:
        screened = lab.screen(lab.sets.batch.take(rows))
        run, batch, screening = screened.run, screened.batch, screened.screening
        model = fine_tune(run, base.guard, (*base.segments, screening.survivors), start=base.model)
        checks = check_ingest(run, base, batch) + check_gate(
            run, base, batch, screening, evaluate(run, base, model)
        )
        failures.append([check.message for check in checks if not check.passed])
        alarmed.append([alarm.message for alarm in screening.alarms])
        removed.append(screened.removed)
    metrics = {
        "promoted": percent(np.array([not failed for failed in failures])),
        "batches with an alarm": percent(np.array([bool(alarms) for alarms in alarmed])),
        "RBR": percent(np.concatenate(removed)),
    }
    details = {"blocked": [one for one in failures if one], "alarms": [one for one in alarmed if one]}
    return Trial(size, metrics, details=details)


def _drifted(name: str, case: Case) -> Trial:
    lab, drill = case.bench.lab, DRIFTS[name](case.batch(), seed=case.seed)
    result = trial(lab, drill, lab.screen(drill))
    result.peers = peers.cleanlab(lab, drill)
    return result


FLIPS: dict[str, Flip] = {
    "flip-random": flip_random,
    "flip-concentrated": flip_concentrated,
    "flip-stretch": partial(flip_concentrated, sort=False),
    "flip-paired": flip_paired,
}
_FLIP_TARGETS = {
    "flip-random": (97, 1.5),
    "flip-concentrated": (99.5, 0.5),
    "flip-stretch": (99.5, 0.5),
    "flip-paired": (96, 2),
}
_HALF = (at_most(_AGAINST_CLEANLAB, 0.5),)
_CLEAN = (at_most("RBR", 0.5), at_most("washed", 1), at_most("alarms", 0))

CLEAN_ROWS = [
    Row("clean", "Clean", partial(_flipped, _unchanged), _CLEAN, seeded=False),
    Row("clean-small", "Clean", _small_clean_batches, (at_least("promoted", 99),), sized=False),
]
FLIP_ROWS = [
    Row(name, "Wrong labels", partial(_flipped, FLIPS[name]), (at_least("RPR", found), at_most("RBR", lost)))
    for name, (found, lost) in _FLIP_TARGETS.items()
]
DRIFT_ROWS = [
    Row(
        f"drift-{name}",
        "Benign drift",
        partial(_drifted, name),
        (at_most("RBR", 2), at_most("washed", 5), at_most("alarms", 0)),
        seeded=name in ("sensor-noise", "class-balance", "bursts"),
    )
    for name in DRIFTS
]

_HARDER: dict[str, Callable[[Case], Trial]] = {
    "1%": partial(_flipped, partial(flip_random, share=0.01)),
    "45%": partial(_flipped, partial(flip_random, share=0.45)),
    "batch-of-50": _batch_of_50,
    "one-class": _one_class,
    "20-trusted": partial(_flipped, flip_random, derive=data.few_trusted),
    "imbalanced": partial(_flipped, flip_random, derive=data.imbalanced),
    "noisy-trusted": partial(_flipped, flip_random, derive=data.noisy_trusted),
    "pairs": partial(_flipped, flip_random, derive=partial(data.paired, ordered=False)),
    "ordered-pairs": partial(_flipped, flip_random, derive=partial(data.paired, ordered=True)),
}
HARDER_ROWS = [
    *(Row(f"hard-{name}", "Harder data", measure, _HALF, sized=False) for name, measure in _HARDER.items()),
    *(
        Row(
            f"hard-{name}-clean",
            "Harder data",
            partial(_flipped, _unchanged, derive=derive),
            _CLEAN,
            sized=False,
            seeded=False,
        )
        for name, derive in {
            "20-trusted": data.few_trusted,
            "imbalanced": data.imbalanced,
            "noisy-trusted": data.noisy_trusted,
        }.items()
    ),
]
OTHER_DATA_ROWS = [
    Row("other-clean", "Other data", partial(_flipped, _unchanged), _CLEAN, sized=False, seeded=False),
    *(
        Row(f"other-{name}", "Other data", partial(_flipped, flip), _HALF, sized=False)
        for name, flip in FLIPS.items()
    ),
]
