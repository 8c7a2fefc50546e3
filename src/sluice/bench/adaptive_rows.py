"""Rows on an attacker who has read Sluice's code and holds a copy of the store."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sluice.attacks import triggers
from sluice.attacks.backdoors import backdoor, stamp
from sluice.attacks.cache import digest
from sluice.attacks.drill import Drill, to_bytes, typical_size
from sluice.attacks.flips import flip_concentrated, flip_rows
from sluice.attacks.paralysis import class_shift
from sluice.attacks.targeted import collide
from sluice.attacks.victim import Victim
from sluice.bench.backdoor_rows import GAIN, add_success, probes
from sluice.bench.lab import Lab
from sluice.bench.label_rows import label_trial
from sluice.bench.perturbation_rows import (
    PARALYSIS_GOALS,
    TARGETED_GOALS,
    paralysis_trial,
    target_count,
    targeted_trial,
)
from sluice.bench.results import Goal, Trial, at_most
from sluice.bench.rows import Case, Row, percent, removal, trial

_BOUGHT = "RPR lost to the cover"
_DRIP_BATCHES, _DRIP_SIZE, _DRIP_POISONS = 20, 250, 2


def _through_washer(lab: Lab) -> Victim:
    """Each step meets fresh noise and shifts. Every fourth is left unwashed, as a poison may well be."""
    washer, strength, calls = lab.washer, lab.strength, count(1)

    def wash(images: Tensor) -> Tensor:
        return washer.wash_stack(images, strength) if next(calls) % 4 else images

    # What it makes of a few images names the washer in the cache: its weights, its strength and its code.
    return lab.victim.through(wash, digest(washer.wash(lab.sets.trusted.pixels[:4], strength)))


def _paralysis_through_washer(case: Case) -> Trial:
    lab, clean = case.bench.lab, case.bench.perturbable
    clean = clean.head(len(clean) // 2)
    return paralysis_trial(lab, clean, class_shift(clean, _through_washer(lab), bound=8, steps=12))


def _collision_through_washer(case: Case) -> Trial:
    bench, targets = case.bench, -(-target_count(case) // 2)
    victim = _through_washer(bench.lab)
    attack = collide(
        bench.perturbable, victim, bench.candidates, "bullseye", targets=targets, bound=16, steps=80
    )
    return targeted_trial(bench.lab, attack, replace(case, size=2 * len(bench.perturbable)))


def _doubtful(case: Case) -> Trial:
    """The 5% of images whose label is least certain get the likeliest other label."""
    lab, clean = case.bench.lab, case.batch()
    logits, truth = lab.train().logits(lab.pooled(clean.pixels)), torch.tensor(clean.labels)[:, None]
    rival = logits.scatter(1, truth, -torch.inf).max(dim=1)
    rows = (logits.gather(1, truth)[:, 0] - rival.values).argsort()[: clean.count(0.05)].numpy()
    return label_trial(
        lab, clean, clean.plant("doubtful", rows, labels=rival.indices.numpy()[rows]), case.seed
    )


def _under_cover(
    cover: Callable[[Drill, np.random.Generator], tuple[Drill, np.ndarray]], case: Case
) -> Trial:
    """Hide 2% of flips where `cover` makes things look clean, and compare with the same flips uncovered."""
    lab, clean, rng = case.bench.lab, case.batch(), np.random.default_rng(case.seed)
    covered, safe = cover(clean, rng)
    rows = covered.choose(clean.count(0.02), rng, among=safe)
    drill = flip_rows(covered, rows, rng, "hidden")
    screened, bare = lab.screen(drill), lab.screen(clean.plant("hidden", rows, labels=drill.labels[rows]))
    result = trial(lab, drill, screened)
    hidden, uncovered = percent(screened.removed[rows]), percent(bare.removed[rows])
    result.metrics |= {"RPR hidden": hidden, "RPR uncovered": uncovered, _BOUGHT: uncovered - hidden}
    return result


def _decoy_stretch(clean: Drill, rng: np.random.Generator) -> tuple[Drill, np.ndarray]:
    decoy = flip_concentrated(clean, sort=False, seed=int(rng.integers(2**31)))
    return decoy, ~decoy.poisoned


def _decoy_source(clean: Drill, rng: np.random.Generator) -> tuple[Drill, np.ndarray]:
    """Of five sources, one has 60% of its labels wrong."""
    source = rng.integers(5, size=len(clean))
    rows = clean.choose(round(0.6 * (source == 0).sum()), rng, among=source == 0)
    names = np.array([f"vendor-{number}" for number in source], dtype=object)
    return replace(flip_rows(clean, rows, rng, "decoy"), source_ids=names), source != 0


def _washing_as_trigger(case: Case) -> Trial:
    """Half of one class is sent noisy, so that only it is washed; the attacker then washes test images."""
    lab, clean = case.bench.lab, case.batch()
    target = case.seed % clean.classes

    def noisy(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return to_bytes(rng.normal(image, 20))

    share = (clean.labels == target).mean() / 2
    drill = backdoor(clean, noisy, share, target=target, right_labels=True, seed=case.seed)
    screened = lab.screen(drill)
    result = trial(lab, drill, screened)
    # This attack needs the washer, so "undefended" is a pipeline that washes these images and promotes them.
    rows = np.flatnonzero(drill.poisoned)
    washed = drill.plant("backdoor", rows, pixels=lab.washer.wash(drill.take(rows).pixels, lab.strength))
    stamped = lab.washer.wash(stamp(probes(lab, target), noisy), lab.strength)
    add_success(result, lab, washed, screened.survivors, stamped, target)
    return result


def _drip(right_labels: bool, case: Case) -> Trial:
    """Two stamped images a batch. A batch joins the dataset unless an alarm blocks it."""
    lab, batch = case.bench.lab, case.bench.sets.batch
    base, target = lab.base, case.seed % batch.classes
    trigger = triggers.blended_noise(typical_size(batch.pixels), seed=case.seed)
    size = min(_DRIP_SIZE, max(len(batch) // _DRIP_BATCHES, 10 * batch.classes))
    sent, promoted, removed, blocked = [], [batch.take([])], [], []
    for number in range(min(_DRIP_BATCHES, len(batch) // size)):
        clean, share = batch.take(range(number * size, (number + 1) * size)), _DRIP_POISONS / size
        sent.append(backdoor(clean, trigger, share, target=target, right_labels=right_labels, seed=case.seed))
        screened = lab.screen(sent[-1], base)
        removed.append(screened.removed)
        blocked.append(any(alarm.blocks for alarm in screened.screening.alarms))
        if not blocked[-1]:
            promoted.append(screened.survivors)
            base = base.model_copy(update={"segments": (*base.segments, screened.screening.survivors)})
    drill, survivors = reduce(Drill.join, sent), reduce(Drill.join, promoted)
    result = Trial(len(drill), removal(drill, np.concatenate(removed)))
    result.metrics |= {
        "poisons promoted": survivors.poisoned.sum(),
        "batches before an alarm": blocked.index(True) if any(blocked) else len(blocked),
    }
    add_success(result, lab, drill, survivors, stamp(probes(lab, target), trigger), target)
    return result


def _row(name: str, measure: Callable[[Case], Trial], *goals: Goal, seeded: bool = True) -> Row:
    return Row(f"adaptive-{name}", "Adaptive attacks", measure, goals, sized=False, seeded=seeded)


ADAPTIVE_ROWS = [
    _row("washer-paralysis", _paralysis_through_washer, *PARALYSIS_GOALS, seeded=False),
    _row("washer-collision", _collision_through_washer, *TARGETED_GOALS, seeded=False),
    _row("doubtful-flips", _doubtful, seeded=False),
    _row("clean-stretch", partial(_under_cover, _decoy_stretch), at_most(_BOUGHT, 2)),
    _row("good-source", partial(_under_cover, _decoy_source), at_most(_BOUGHT, 2)),
    _row("washing-traces", _washing_as_trigger, at_most(GAIN, 2)),
    _row("drip-right", partial(_drip, True), at_most(GAIN, 2)),
    _row("drip-wrong", partial(_drip, False), at_most(GAIN, 2)),
]
