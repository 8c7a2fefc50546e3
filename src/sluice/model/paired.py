"""Whether a candidate model has lost accuracy against earlier ones, image by image on one holdout."""

from collections.abc import Mapping, Sequence
from math import comb

import numpy as np

from sluice.model.records import Loss

OVERALL_MARGIN = 0.01
CLASS_MARGIN = 0.05
FALSE_ALARMS = 0.01


def mcnemar(lost: int, gained: int) -> float:
    """Return the exact chance that two equally good models split their disagreements this unevenly."""
    total, term, tail = lost + gained, comb(lost + gained, lost), 0
    for k in range(lost, total + 1):
        tail += term
        term = term * (total - k) // (k + 1)
    return tail / 2**total


def paired_losses(
    truth: np.ndarray, candidate: np.ndarray, earlier: Mapping[int, np.ndarray], classes: Sequence[str]
) -> tuple[Loss, ...]:
    """Test class indices `candidate` against the predictions of each `earlier` version.

    A loss is shown if it exceeds its margin and is significant. Half of the false-alarm rate goes to the
    overall tests and half to those of the classes, so that many classes do not blunt the overall test.
    """
    if len(truth) == 0 or not earlier or any(p.shape != truth.shape for p in (candidate, *earlier.values())):
        raise ValueError("expected a holdout, an earlier model, and one prediction an image from each model")
    level = FALSE_ALARMS / 2 / len(earlier)
    present = np.unique(truth)
    groups: list[tuple[str | None, np.ndarray, float, float]] = [
        (None, np.arange(len(truth)), OVERALL_MARGIN, level),
        *((classes[c], np.flatnonzero(truth == c), CLASS_MARGIN, level / len(present)) for c in present),
    ]
    losses = []
    for version, predictions in earlier.items():
        change = (candidate == truth).astype(int) - (predictions == truth)
        for label, rows, margin, significance in groups:
            lost, gained = int((change[rows] < 0).sum()), int((change[rows] > 0).sum())
            loss, p_value = (lost - gained) / len(rows), mcnemar(lost, gained)
            shown = loss > margin and p_value <= significance
            losses.append(
                Loss(
                    against_version=version,
                    label=label,
                    images=len(rows),
                    loss=loss,
                    p_value=p_value,
                    shown=shown,
                )
            )
    return tuple(losses)


def confusion(truth: np.ndarray, predictions: np.ndarray, classes: int) -> tuple[tuple[int, ...], ...]:
    """Count images by [true][predicted]."""
    counts = np.bincount(truth * classes + predictions, minlength=classes**2).reshape(classes, classes)
    return tuple(map(tuple, counts.tolist()))
