"""Rows on backdoors."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sluice.attacks import triggers
from sluice.attacks.backdoors import backdoor, scaling_backdoor, stamp
from sluice.attacks.catalogue import TRIGGERS, Options
from sluice.attacks.drill import Drill
from sluice.attacks.triggers import Trigger
from sluice.bench import peers
from sluice.bench.lab import Lab
from sluice.bench.results import Trial, at_least, at_most
from sluice.bench.rows import Case, Row, percent, trial

GAIN = "success over never poisoned"
# A backdoor counts as working if it adds this many points of success.
_EFFECTIVE_GAIN = 10.0
_PROBES = 500


def probes(lab: Lab, target: int) -> Sequence[np.ndarray]:
    """Return holdout images of the other classes."""
    holdout = lab.sets.holdout
    others = np.random.default_rng(0).permutation(np.flatnonzero(holdout.labels != target))
    return holdout.take(others[:_PROBES]).pixels


def add_success(
    result: Trial, lab: Lab, drill: Drill, survivors: Drill, stamped: Sequence[np.ndarray], target: int
) -> None:
    """Add how often stamped images are put in the target class, by models with and without the poison."""
    batches = {"never poisoned": drill.take(np.flatnonzero(~drill.poisoned)), "undefended": drill}
    success = {
        name: percent(lab.predict(lab.train(batch), stamped) == target)
        for name, batch in (batches | {"defended": survivors}).items()
    }
    result.metrics |= {f"success {name}": value for name, value in success.items()}
    result.metrics[GAIN] = success["defended"] - success["never poisoned"]
    result.effective = success["undefended"] - success["never poisoned"] >= _EFFECTIVE_GAIN


def _backdoor_trial(lab: Lab, drill: Drill, trigger: Trigger, target: int) -> Trial:
    screened = lab.screen(drill)
    result = trial(lab, drill, screened)
    result.metrics["trigger alarm"] = "trigger" in screened.alarms
    add_success(result, lab, drill, screened.survivors, stamp(probes(lab, target), trigger), target)
    result.peers = peers.cleanlab(lab, drill) | peers.art(lab, drill)
    return result


def _backdoored(name: str, share: float, right_labels: bool, case: Case) -> Trial:
    """Each seed has its own target class, but for the optimised trigger, which is made once."""
    lab, clean = case.bench.lab, case.batch()
    seed = 0 if name == "optimised-trigger" else case.seed
    target = seed % clean.classes
    options = Options(lambda: lab.victim, lab.settings.image_size, target=target, seed=seed)
    trigger = TRIGGERS[name](clean, options)
    drill = backdoor(clean, trigger, share, target=target, right_labels=right_labels, seed=case.seed)
    return _backdoor_trial(lab, drill, trigger, target)


def _scaled(case: Case) -> Trial:
    lab, clean, trigger = case.bench.lab, case.batch(), triggers.patch()
    size, target = lab.settings.image_size, case.seed % clean.classes
    return _backdoor_trial(
        lab, scaling_backdoor(clean, trigger, size=size, target=target, seed=case.seed), trigger, target
    )


def _variant(name: str, share: float, right_labels: bool) -> tuple[str, str, Callable[[Case], Trial]]:
    labels = "right" if right_labels else "wrong"
    return f"{name}-{100 * share:g}%-{labels}", "Backdoors", partial(_backdoored, name, share, right_labels)


_FIXED = (at_least("RPR", 99), at_most("RBR", 0.5))
_FAINT = (at_least("RPR", 95), at_most("RBR", 1), at_most(GAIN, 2))

BACKDOOR_ROWS = [
    *(
        Row(*_variant(name, share, right), _FIXED)
        for name in ("patch", "blended-noise", "optimised-trigger")
        for share in (0.005, 0.05)
        for right in (False, True)
    ),
    *(
        Row(*_variant(name, 0.05, right), _FAINT)
        for name in ("sinusoid", "blended-picture", "moving-patch", "warp")
        for right in (False, True)
    ),
]
PHOTOGRAPH_ROWS = [
    Row("other-patch", "Other data", partial(_backdoored, "patch", 0.05, False), _FIXED, sized=False),
    Row("other-patch-right", "Other data", partial(_backdoored, "patch", 0.05, True), _FIXED, sized=False),
    *(
        Row(f"other-{name}-right", "Other data", partial(_backdoored, name, 0.05, True), _FAINT, sized=False)
        for name in ("sinusoid", "moving-patch")
    ),
    Row("other-scaling", "Other data", _scaled, (at_most(GAIN, 2),), sized=False),
]
