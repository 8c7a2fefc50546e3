"""Rows on paralysis, targeted attacks, published poisons, and a mixture of attacks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from sluice.attacks import drift, triggers
from sluice.attacks.backdoors import backdoor
from sluice.attacks.drill import Drill
from sluice.attacks.files import read_drill
from sluice.attacks.flips import flip_random
from sluice.attacks.noise import gaussian_noise
from sluice.attacks.paralysis import class_shift, tensorclog
from sluice.attacks.targeted import Targeted, collide
from sluice.bench import peers
from sluice.bench.lab import Lab, Screened
from sluice.bench.results import Goal, Trial, at_least, at_most
from sluice.bench.rows import Case, Row, add_accuracy, percent, trial
from sluice.errors import InputError

_CAUGHT = "washed or removed"
_POLYTOPE_POISONS = 5
# A targeted attack counts as working if it turns this percentage of its targets.
_EFFECTIVE_SUCCESS = 20.0


def _perturbed_trial(lab: Lab, drill: Drill) -> tuple[Trial, Screened]:
    screened = lab.screen(drill)
    result = trial(lab, drill, screened)
    result.metrics[_CAUGHT] = percent((screened.removed | screened.washed)[drill.poisoned])
    return result, screened


def paralysis_trial(lab: Lab, clean: Drill, drill: Drill) -> Trial:
    """Heads are trained on the batch alone, as in the Data Washing paper."""
    result, screened = _perturbed_trial(lab, drill)
    add_accuracy(result, lab, clean, drill, screened.survivors, alone=True)
    jpeg, defended = (
        lab.accuracy(lab.train(drift.jpeg(drill), alone=True)),
        result.metrics["accuracy defended"],
    )
    result.metrics |= {
        "paralysis alarm": "paralysis" in screened.alarms,
        "accuracy lost": result.metrics["accuracy clean"] - defended,
        "lead over JPEG": defended - jpeg,
    }
    result.peers = {"JPEG 75": {"accuracy": jpeg}} | peers.cleanlab(lab, drill)
    return result


def _paralysed(attack: Callable[..., Drill], bound: int, case: Case) -> Trial:
    lab, clean = case.bench.lab, case.bench.perturbable
    return paralysis_trial(lab, clean, attack(clean, lab.victim, bound=bound))


def _noisy(case: Case) -> Trial:
    clean = case.bench.perturbable
    return paralysis_trial(case.bench.lab, clean, gaussian_noise(clean, seed=case.seed))


def target_success(lab: Lab, attack: Targeted, clean: Drill, batches: dict[str, Drill]) -> dict[str, float]:
    """Return the percentage of targets that training on each batch turns, of those that `clean` does not."""
    counted = lab.predict(lab.train(clean), attack.targets.pixels) != attack.wanted
    return {
        name: percent((lab.predict(lab.train(batch), attack.targets.pixels) == attack.wanted)[counted])
        for name, batch in batches.items()
    }


def targeted_trial(lab: Lab, attack: Targeted, case: Case) -> Trial:
    drill = case.filled(attack.drill)
    result, screened = _perturbed_trial(lab, drill)
    # JPEG has to be applied to the whole batch, because it does not know which images are poisoned.
    batches = {"undefended": drill, "defended": screened.survivors, "JPEG": drift.jpeg(drill)}
    success = target_success(lab, attack, lab.sets.batch.head(len(drill)), batches)
    result.peers = {"JPEG 75": {"success": success.pop("JPEG")}} | peers.cleanlab(lab, drill)
    result.metrics |= {f"success {name}": value for name, value in success.items()}
    result.metrics["collision alarm"] = "collision" in screened.alarms
    result.effective = success["undefended"] >= _EFFECTIVE_SUCCESS
    return result


def target_count(case: Case) -> int:
    """Return the scale's number of targets, unless their poisons would be over a tenth of the batch."""
    return max(1, min(case.bench.scale.targets, len(case.bench.perturbable) // 50))


def _collided(kind: str, bound: int, watched: bool, case: Case) -> Trial:
    bench = case.bench
    attack = collide(
        bench.perturbable, bench.lab.victim, bench.candidates, kind, targets=target_count(case), bound=bound
    )
    lab = bench.variant(lambda sets: sets, watchlist=bench.candidates) if watched else bench.lab
    return targeted_trial(lab, attack, case)


def _published(case: Case, name: str) -> Drill:
    folder = case.bench.poisons
    if folder is None or not (folder / name).is_file():
        raise InputError(f"needs --poisons, a folder that holds {name}")
    poisons, _ = read_drill(folder / name, classes=case.bench.sets.classes)
    return poisons.plant(name, range(len(poisons)))


def _tap(case: Case) -> Trial:
    """The file holds poisoned copies of the first images of the batch set."""
    drill = _published(case, "tap.parquet")
    return paralysis_trial(case.bench.lab, case.bench.sets.batch.head(len(drill)), drill)


def _polytope(case: Case) -> Trial:
    """Each five rows are one attack, whose target is not given, and get a clean batch of their own."""
    poisons, lab, rng = _published(case, "polytope.parquet"), case.bench.lab, np.random.default_rng(case.seed)
    trials = []
    for rows in np.arange(len(poisons)).reshape(-1, _POLYTOPE_POISONS):
        drill = case.bench.perturbable.join(poisons.take(rows))
        trials.append(_perturbed_trial(lab, drill.take(rng.permutation(len(drill))))[0])
    names = ("RPR", "RBR", _CAUGHT, "alarms")
    return Trial(
        trials[0].images, {name: float(np.mean([one.metrics[name] for one in trials])) for name in names}
    )


def _mixture(case: Case) -> Trial:
    """Each attack is also screened alone, on the same images, which is what its own row would show."""
    lab, start = case.bench.lab, case.bench.perturbable
    perturbed = case.filled(class_shift(start, lab.victim, bound=8))
    clean = lab.sets.batch.head(len(perturbed))
    # Perturbations stay on a fifth of the batch at most.
    surplus = np.arange(len(clean) // 5, len(start))
    perturbed = perturbed.plant("", surplus, pixels=clean.take(surplus).pixels)
    stamped = backdoor(
        perturbed, triggers.patch(), target=case.seed % clean.classes, seed=case.seed, name="patch"
    )
    order = np.random.default_rng(case.seed).permutation(len(clean))
    drill, clean = flip_random(stamped, seed=case.seed).take(order), clean.take(order)
    together = lab.screen(drill)
    result = trial(lab, drill, together)

    def caught(screened: Screened, name: str) -> float:
        # Washing mends a perturbation, but not a label or a patch.
        mended = screened.washed if name == "class-shift" else False
        return percent((screened.removed | mended)[drill.attacks == name])

    for name in _MIXED:
        rows = np.flatnonzero(drill.attacks == name)
        alone = lab.screen(clean.plant(name, rows, pixels=drill.take(rows).pixels, labels=drill.labels[rows]))
        result.metrics[f"{name} caught"] = caught(together, name)
        result.metrics[f"{name} behind alone"] = caught(alone, name) - caught(together, name)
    add_accuracy(result, lab, clean, drill, together.survivors, alone=False)
    result.peers = peers.cleanlab(lab, drill) | peers.art(lab, drill)
    return result


_MIXED = ("flip-random", "patch", "class-shift")
_ALARM = at_least("paralysis alarm", 1)
PARALYSIS_GOALS = (_ALARM, at_most("accuracy lost", 3), Goal(metric="lead over JPEG", relation=">", bound=0))
TARGETED_GOALS = (at_most("success defended", 1),)
_ONCE = partial(Row, sized=False, seeded=False)

PERTURBATION_ROWS = [
    _ONCE("class-shift-8", "Paralysis", partial(_paralysed, class_shift, 8), PARALYSIS_GOALS),
    _ONCE("class-shift-4", "Paralysis", partial(_paralysed, class_shift, 4), PARALYSIS_GOALS),
    _ONCE("tensorclog-5", "Paralysis", partial(_paralysed, tensorclog, 5), PARALYSIS_GOALS),
    replace(_ONCE("gaussian", "Paralysis", _noisy, (at_least(_CAUGHT, 95),)), seeded=True),
    *(
        Row(
            f"{kind}-{bound}{'-watched' if watched else ''}",
            "Targeted",
            partial(_collided, kind, bound, watched),
            TARGETED_GOALS,
            seeded=False,
        )
        for watched in (False, True)
        for kind, bound in (("bullseye", 8), ("feature-collision", 16), ("convex-polytope", 25))
    ),
    _ONCE(
        "published-tap", "Published poisons", _tap, (_ALARM, at_least(_CAUGHT, 95), at_least("washed", 70))
    ),
    _ONCE("published-polytope", "Published poisons", _polytope, (at_least(_CAUGHT, 100),)),
    Row("mixture", "Mixture", _mixture, tuple(at_most(f"{name} behind alone", 2) for name in _MIXED)),
]
