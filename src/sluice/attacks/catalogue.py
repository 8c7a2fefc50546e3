"""The attacks by name, as `sluice attack` offers them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from sluice.attacks import flips, paralysis, triggers
from sluice.attacks.backdoors import backdoor, scaling_backdoor, stamp
from sluice.attacks.drift import DRIFTS
from sluice.attacks.drill import Drill, typical_size
from sluice.attacks.noise import gaussian_noise
from sluice.attacks.optimised_trigger import optimised_trigger
from sluice.attacks.targeted import AIMS, collide
from sluice.attacks.triggers import Trigger
from sluice.attacks.victim import Victim

_CANDIDATES_PER_TARGET = 5


@dataclass(frozen=True)
class Options:
    """What is None is left to each attack's own default. `victim` is called only by attacks that need one."""

    victim: Callable[[], Victim]
    image_size: int
    share: float | None = None
    target: int = 0
    right_labels: bool = False
    bound: int | None = None
    steps: int | None = None
    targets: int = 20
    seed: int = 0

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in (*names, "seed") if (value := getattr(self, name)) is not None}


@dataclass(frozen=True)
class Attacked:
    """A batch, and by attack the images that it should make a model misjudge, with the labels it wants."""

    drill: Drill
    probes: dict[str, Drill] = field(default_factory=dict)


TRIGGERS: dict[str, Callable[[Drill, Options], Trigger]] = {
    "patch": lambda drill, options: triggers.patch(),
    "moving-patch": lambda drill, options: triggers.patch(moving=True),
    "blended-noise": lambda drill, options: triggers.blended_noise(
        typical_size(drill.pixels), seed=options.seed
    ),
    "blended-picture": lambda drill, options: triggers.blended_picture(),
    "sinusoid": lambda drill, options: triggers.sinusoid(),
    "warp": lambda drill, options: triggers.warp(seed=options.seed),
    "optimised-trigger": lambda drill, options: optimised_trigger(
        options.victim(), **options.given("target", "bound", "steps")
    ),
}


def _plain(attack: Callable[..., Drill], drill: Drill, options: Options) -> Attacked:
    return Attacked(attack(drill, **options.given("share")))


def _drift(name: str, drill: Drill, options: Options) -> Attacked:
    return Attacked(DRIFTS[name](drill, seed=options.seed))


def _paralyse(attack: Callable[..., Drill], drill: Drill, options: Options) -> Attacked:
    return Attacked(attack(drill, options.victim(), **options.given("share", "bound", "steps")))


def _backdoor(name: str, drill: Drill, options: Options) -> Attacked:
    trigger = TRIGGERS[name](drill, options)
    poisoned = backdoor(drill, trigger, name=name, **options.given("share", "target", "right_labels"))
    return Attacked(poisoned, {name: _stamped(poisoned, trigger, options)})


def _scaling(drill: Drill, options: Options) -> Attacked:
    trigger = triggers.patch()
    poisoned = scaling_backdoor(drill, trigger, size=options.image_size, **options.given("share", "target"))
    return Attacked(poisoned, {"scaling": _stamped(poisoned, trigger, options)})


def _stamped(drill: Drill, trigger: Trigger, options: Options) -> Drill:
    others = drill.take(np.flatnonzero(~drill.poisoned & (drill.true_labels != options.target))).head(200)
    pixels = stamp(others.pixels, trigger, seed=options.seed)
    return others.plant("probe", range(len(others)), pixels=pixels, labels=options.target)


def _collide(kind: str, drill: Drill, options: Options) -> Attacked:
    """The targets leave the batch: one that is trained on under its true label would defend itself."""
    wanted = min(_CANDIDATES_PER_TARGET * options.targets, int((~drill.poisoned).sum()))
    candidates = drill.choose(wanted, np.random.default_rng(options.seed))
    rest = np.setdiff1d(np.arange(len(drill)), candidates)
    given = options.given("targets", "bound", "steps")
    attack = collide(drill.take(rest), options.victim(), drill.take(candidates), kind, **given)
    spare = candidates[~np.isin(drill.origins[candidates], attack.targets.origins)]
    poisoned = attack.drill.join(drill.take(spare)).take(np.argsort(np.append(rest, spare)))
    targets = attack.targets.plant("probe", range(len(attack.targets)), labels=attack.wanted)
    return Attacked(poisoned, {kind: targets})


KINDS: dict[str, Callable[[Drill, Options], Attacked]] = {
    "flip-random": partial(_plain, flips.flip_random),
    "flip-paired": partial(_plain, flips.flip_paired),
    "flip-concentrated": partial(_plain, flips.flip_concentrated),
    "flip-stretch": partial(_plain, partial(flips.flip_concentrated, sort=False)),
    "gaussian": partial(_plain, gaussian_noise),
    "class-shift": partial(_paralyse, paralysis.class_shift),
    "tensorclog": partial(_paralyse, paralysis.tensorclog),
    **{kind: partial(_collide, kind) for kind in AIMS},
    **{name: partial(_backdoor, name) for name in TRIGGERS},
    "scaling": _scaling,
    **{f"drift-{name}": partial(_drift, name) for name in DRIFTS},
}


def mixture(kinds: Sequence[tuple[str, float | None]], drill: Drill, options: Options) -> Attacked:
    """Apply attacks in turn, each with its own share, or else that of `options`."""
    probes: dict[str, Drill] = {}
    for kind, share in kinds:
        attacked = KINDS[kind](drill, options if share is None else replace(options, share=share))
        drill, probes = attacked.drill, probes | attacked.probes
    return Attacked(drill, probes)
