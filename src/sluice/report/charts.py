"""The numbers behind the report's charts. The templates draw them; every chart has a bounded size."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sluice.defence.records import Detector
from sluice.model.records import Evaluation
from sluice.report.rows import Rows, label_text

FLAGGED = ("quarantined", "washed", "rejected")
_ORDER_BINS = 100
_SMALLEST_BIN = 10
_SCORE_BINS = 40
_GROUPS = 15
_CLASSES = 20


@dataclass(frozen=True)
class Slice:
    """Some of the batch's images: their share under each of `FLAGGED`, and their mean suspicion."""

    name: str
    images: int
    shares: dict[str, float]
    suspicion: float


def _slices(rows: Rows, codes: np.ndarray, names: Sequence[str]) -> list[Slice]:
    sizes = np.bincount(codes)
    shares = {action: np.bincount(codes, rows.action == action) / sizes for action in FLAGGED}
    suspicion = np.bincount(codes, rows.suspicion) / sizes
    return [
        Slice(
            name, int(sizes[i]), {action: float(shares[action][i]) for action in FLAGGED}, float(suspicion[i])
        )
        for i, name in enumerate(names)
    ]


def along_order(rows: Rows) -> list[Slice]:
    """Cut the batch into runs of consecutive rows."""
    bins = min(max(len(rows) // _SMALLEST_BIN, min(len(rows), _SMALLEST_BIN)), _ORDER_BINS)
    codes = np.arange(len(rows)) * bins // len(rows)
    starts = np.searchsorted(codes, np.arange(bins + 1))
    return _slices(rows, codes, [f"Rows {starts[i]:,} to {starts[i + 1] - 1:,}" for i in range(bins)])


def by_column(rows: Rows, column: str) -> list[Slice]:
    """Group the batch by a column, the most flagged first. The rest share the last slice."""
    values = rows[column]
    flagged = Counter(values[position] for position in np.flatnonzero(np.isin(rows.action, FLAGGED)))
    sizes = Counter(values)
    ranked = sorted(sizes, key=lambda value: (-flagged[value], -sizes[value]))
    shown = ranked if len(ranked) <= _GROUPS + 1 else ranked[:_GROUPS]
    names = [label_text(value) for value in shown]
    if len(shown) < len(ranked):
        names.append(f"{len(ranked) - len(shown):,} others")
    index = {value: number for number, value in enumerate(shown)}
    return _slices(rows, np.array([index.get(value, len(shown)) for value in values]), names)


@dataclass(frozen=True)
class Histogram:
    """A detector's scores. Heights and `cutoff_at` run from 0 to 1."""

    name: str
    low: float
    high: float
    batch: list[float]
    trusted: list[float]
    cutoff: float | None
    cutoff_at: float
    scored: int
    above: int


def histogram(rows: Rows, detector: Detector) -> Histogram | None:
    """Compare the batch's scores with the trusted ones; `None` if the detector scored nothing."""
    scores = rows.numbers(detector.column) if detector.column in rows else np.empty(0)
    scores = scores[~np.isnan(scores)]
    finite = scores[np.isfinite(scores)]
    if not len(finite):
        return None
    percentiles = np.array(detector.trusted, dtype=float)
    percentiles = percentiles[np.isfinite(percentiles)]
    cutoff = detector.cutoff if detector.cutoff is not None and np.isfinite(detector.cutoff) else None
    # A few extreme scores would squeeze the rest into one bar: they are counted in the outer bars.
    marks = [*np.quantile(finite, [0.002, 0.998]), *percentiles[1:-1], *([] if cutoff is None else [cutoff])]
    low, high = float(min(marks)), float(max(marks))
    high += 0.03 * (high - low) or max(abs(high), 1.0)
    low = 0.0 if 0 < low < 0.01 * high else low

    # Square roots keep the thin tail, where the poison is, in sight.
    counts, edges = np.histogram(scores.clip(low, high), _SCORE_BINS, (low, high))
    batch, trusted = np.sqrt(counts / len(scores)), np.empty(0)
    if len(percentiles):
        below = np.interp(edges[1:-1], percentiles, np.linspace(0, 1, len(percentiles)))
        trusted = np.sqrt(np.diff(below, prepend=0, append=1).clip(min=0))
    top = max(batch.max(), trusted.max(initial=0))
    return Histogram(
        name=detector.name,
        low=low,
        high=high,
        batch=(batch / top).tolist(),
        trusted=(trusted / top).tolist(),
        cutoff=cutoff,
        cutoff_at=0.0 if cutoff is None else (cutoff - low) / (high - low),
        scored=len(scores),
        above=0 if cutoff is None else int((scores > cutoff).sum()),
    )


@dataclass(frozen=True)
class ClassResult:
    """A class on the holdout: its recall, and its rows of the confusion matrices."""

    name: str
    images: int
    before: float
    after: float
    damaged: bool
    confusion_before: list[int]
    confusion_after: list[int]


def class_results(evaluation: Evaluation) -> list[ClassResult]:
    """Return every class or, if they are many, those that lost most and then those with the most errors."""
    before, after = np.array(evaluation.confusion_before), np.array(evaluation.confusion_after)
    images = after.sum(axis=1)
    recall_before, recall_after = (matrix.diagonal() / images.clip(min=1) for matrix in (before, after))
    losers = {loss.label for loss in evaluation.losses if loss.shown}
    damaged = np.array([name in losers for name in evaluation.classes])
    ranked = np.lexsort((after.diagonal() - images, recall_after - recall_before, ~damaged))
    shown = np.sort(ranked[:_CLASSES])
    return [
        ClassResult(
            name=label_text(evaluation.classes[i]),
            images=int(images[i]),
            before=float(recall_before[i]),
            after=float(recall_after[i]),
            damaged=bool(damaged[i]),
            confusion_before=before[i, shown].tolist(),
            confusion_after=after[i, shown].tolist(),
        )
        for i in shown
    ]
