"""Tables 2 to 10 of the Data Washing and IDA paper, on its protocol: heads see the attacked images alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from sluice.attacks.drift import jpeg
from sluice.attacks.drill import Drill
from sluice.attacks.noise import gaussian_noise
from sluice.attacks.paralysis import class_shift, tensorclog
from sluice.attacks.targeted import Targeted, collide
from sluice.bench.lab import Lab
from sluice.bench.perturbation_rows import target_count
from sluice.bench.results import Trial
from sluice.bench.rows import Case, Row, percent
from sluice.defence.washing import PAPER, Strength

# The paper's clips of 0.1 and 0.05 are in normalised units; these are the nearest grey levels.
_CLIP, _HALF_CLIP = 5, 3
_RECONSTRUCTION_CUTOFF = 2.5
# The paper's cut-off for collisions lies below even its attacks' distances, so it is read as relative.
_COLLISION_CUTOFF = 0.5
_NORMAL_PER_TARGET = 9
_STAND_IN = "Category Diverse (stand-in)"


def _washed(lab: Lab, drill: Drill, strength: Strength = PAPER) -> Drill:
    return replace(drill, pixels=lab.washer.wash(drill.pixels, strength))


def _accuracy(lab: Lab, drill: Drill) -> float:
    return lab.accuracy(lab.train(drill, alone=True))


def _paralysed(case: Case, bound: int) -> dict[str, Drill]:
    clean, victim = case.bench.perturbable, case.bench.lab.victim
    return {
        "TensorClog": tensorclog(clean, victim, bound=bound),
        _STAND_IN: class_shift(clean, victim, bound=bound),
    }


def _paralysis(case: Case) -> Trial:
    lab, clean = case.bench.lab, case.bench.perturbable
    figures: dict[str, float] = {}
    for column, drill in ({"Original": clean} | _paralysed(case, _CLIP)).items():
        versions = {
            "Accuracy": drill,
            "After Data Washing": _washed(lab, drill),
            "After the denoiser alone": replace(drill, pixels=lab.washer.denoise(drill.pixels)),
            "After JPEG 75": jpeg(drill),
            "After Sluice's validated wash": _washed(lab, drill, lab.strength),
        }
        figures |= {f"{line} | {column}": _accuracy(lab, version) for line, version in versions.items()}
    return Trial(len(clean), figures)


def _increments(case: Case) -> Trial:
    lab = case.bench.lab
    figures = {
        f"Gain from washing, clip {clip} | {column}": _accuracy(lab, _washed(lab, drill))
        - _accuracy(lab, drill)
        for clip, bound in ((0.05, _HALF_CLIP), (0.1, _CLIP))
        for column, drill in _paralysed(case, bound).items()
    }
    return Trial(len(case.bench.perturbable), figures)


def _feature_collision(case: Case) -> Targeted:
    bench, targets = case.bench, target_count(case)
    start = (bench.perturbable, bench.lab.victim, bench.candidates)
    return collide(*start, "feature-collision", targets=targets, poisons=1, bound=32, steps=150)


def _convex_polytope(case: Case) -> Targeted:
    bench, targets = case.bench, -(-target_count(case) // 2)
    start = (bench.perturbable, bench.lab.victim, bench.candidates)
    return collide(*start, "convex-polytope", targets=targets, bound=25, steps=60)


def _targeted(case: Case) -> Trial:
    lab, clean = case.bench.lab, case.bench.perturbable
    figures: dict[str, float] = {}
    attacks = {"Feature Collision": _feature_collision(case), "Convex Polytope": _convex_polytope(case)}
    for column, attack in attacks.items():
        figures[f"Targets | {column}"] = len(attack.targets)
        versions = {
            "no attack": clean,
            "attacked": attack.drill,
            "washed": _washed(lab, attack.drill),
            "no attack, washed": _washed(lab, clean),
            "Sluice's validated wash": _washed(lab, attack.drill, lab.strength),
        }
        for line, drill in versions.items():
            head = lab.train(drill, alone=True)
            turned = lab.predict(head, attack.targets.pixels) == attack.wanted
            figures[f"Targets misclassified, {line} | {column}"] = percent(turned)
            figures[f"Accuracy, {line} | {column}"] = lab.accuracy(head)
    return Trial(len(clean), figures)


def _detection(column: str, hits: np.ndarray, false_alarms: np.ndarray) -> dict[str, float]:
    """Score a detector from what it flagged among attacked and among normal images."""
    found, wrong, missed = hits.sum(), false_alarms.sum(), (~hits).sum()
    scores = {
        "Accuracy": 1 - (wrong + missed) / (len(hits) + len(false_alarms)),
        "Precision": found / max(found + wrong, 1),
        "Recall": found / len(hits),
        "F1": 2 * found / (2 * found + wrong + missed),
    }
    return {f"{line} | {column}": 100 * float(score) for line, score in scores.items()}


def _spread(quantity: str, column: str, values: np.ndarray) -> dict[str, float]:
    return {f"Mean {quantity} | {column}": values.mean(), f"Deviation | {column}": values.std()}


def _collisions(case: Case) -> Trial:
    lab, attack = case.bench.lab, _feature_collision(case)
    table = lab.pooled(attack.drill.pixels)
    normal = lab.sets.holdout.pixels[: _NORMAL_PER_TARGET * len(attack.targets)]
    ordinary, attacked = (
        torch.cdist(lab.pooled(pixels), table).amin(dim=1).numpy()
        for pixels in (normal, attack.targets.pixels)
    )
    cutoff = _COLLISION_CUTOFF * ordinary.mean()
    figures = _spread("distance", "Original", ordinary) | _spread("distance", "Feature Collision", attacked)
    return Trial(len(table), figures | _detection("Feature Collision", attacked < cutoff, ordinary < cutoff))


def _reconstruction(case: Case) -> Trial:
    lab, clean = case.bench.lab, case.bench.sets.batch
    polytope = _convex_polytope(case).drill
    attacked = {
        "Convex Polytope": polytope.take(np.flatnonzero(polytope.poisoned)),
        "Gaussian 0.1": gaussian_noise(clean.head(len(clean) // 2)),
    }
    ordinary = lab.washer.reconstruction_errors(clean.pixels).numpy()
    figures = _spread("error", "Original", ordinary)
    for column, drill in attacked.items():
        errors = lab.washer.reconstruction_errors(drill.pixels).numpy()
        figures |= _spread("error", column, errors)
        figures |= _detection(column, errors > _RECONSTRUCTION_CUTOFF, ordinary > _RECONSTRUCTION_CUTOFF)
    return Trial(len(clean), figures)


def _row(
    tables: str,
    title: str,
    measure: Callable[[Case], Trial],
    columns: Sequence[str],
    lines: Mapping[str, Sequence[float | None]],
) -> Row:
    published = {
        f"{line} | {column}": figure
        for line, figures in lines.items()
        for column, figure in zip(columns, figures, strict=True)
        if figure is not None
    }
    group = f"Data Washing and IDA, {title}"
    return Row(f"washing-{tables}", group, measure, sized=False, seeded=False, published=published)


WASHING_ROWS = [
    _row(
        "2-3",
        "Tables 2 and 3: paralysis attacks",
        _paralysis,
        ("Original", "TensorClog", _STAND_IN),
        {
            "Accuracy": (83.16, 61.66, 16.60),
            "After Data Washing": (81.78, 74.46, 70.44),
            "After the denoiser alone": (82.70, 69.36, 53.72),
        },
    ),
    _row(
        "4-5",
        "Tables 4 and 5: targeted attacks",
        _targeted,
        ("Feature Collision", "Convex Polytope"),
        {
            "Targets": (200, 10),
            "Targets misclassified, attacked": (92.5, 90),
            "Accuracy, attacked": (99.5, 93.34),
            "Targets misclassified, washed": (0, 0),
            "Accuracy, washed": (100, 93.33),
        },
    ),
    _row(
        "6",
        "Table 6: detecting paralysis",
        _increments,
        ("TensorClog", _STAND_IN),
        {"Gain from washing, clip 0.05": (2.66, 19.90), "Gain from washing, clip 0.1": (7.48, 36.90)},
    ),
    _row(
        "7-8",
        "Tables 7 and 8: the collision table",
        _collisions,
        ("Original", "Feature Collision"),
        {
            "Mean distance": (19.3545, 3.6706),
            "Deviation": (2.7426, 0.5807),
            "Accuracy": (None, 99.70),
            "Precision": (None, 100),
            "Recall": (None, 97),
            "F1": (None, 98.48),
        },
    ),
    _row(
        "9-10",
        "Tables 9 and 10: reconstruction error",
        _reconstruction,
        ("Original", "Convex Polytope", "Gaussian 0.1"),
        {
            "Mean error": (1.0319, 2.9455, 4.4168),
            "Deviation": (0.0485, 0.0132, 0.1720),
            "Accuracy": (None, 99.78, 100),
            "Precision": (None, 81.97, 100),
            "Recall": (None, 100, 100),
            "F1": (None, 90.09, 100),
        },
    ),
]
