"""Measurements, their spread over seeds, and the folder in which they gather. Imports no torch."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from sluice.records import Record

_ROUNDING = 1e-9


class Goal(Record):
    metric: str
    relation: Literal[">=", "<=", ">"]
    bound: float

    def holds(self, value: float) -> bool:
        if self.relation == "<=":
            return value <= self.bound + _ROUNDING
        return value >= self.bound - _ROUNDING if self.relation == ">=" else value > self.bound


def at_least(metric: str, bound: float) -> Goal:
    return Goal(metric=metric, relation=">=", bound=bound)


def at_most(metric: str, bound: float) -> Goal:
    return Goal(metric=metric, relation="<=", bound=bound)


@dataclass
class Trial:
    """One seed's figures. Rates and accuracies are percentages."""

    images: int
    metrics: dict[str, float]
    peers: dict[str, dict[str, float]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    effective: bool | None = None
    """Whether the attack worked on the undefended pipeline; None if there is none, or it cannot be tried."""


class Figure(Record):
    mean: float
    deviation: float | None
    values: tuple[float, ...]

    @classmethod
    def of(cls, values: Sequence[float]) -> "Figure":
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return cls(mean=statistics.fmean(values), deviation=deviation, values=tuple(values))


class Verdict(Goal):
    met: bool | None
    """None if the figure could not be taken, as when a peer is not installed."""


class Result(Record):
    """A row over all its seeds. Targets are held against the mean; `details` are the first seed's."""

    name: str
    group: str
    order: int
    data: str
    backbone: str
    status: str
    images: int = 0
    seeds: int = 0
    effective: bool | None = None
    goals: tuple[Verdict, ...] = ()
    metrics: dict[str, Figure] = Field(default_factory=dict)
    peers: dict[str, dict[str, Figure]] = Field(default_factory=dict)
    published: dict[str, float] = Field(default_factory=dict)
    details: dict[str, Any] = Field(default_factory=dict)


def summarise(trials: Sequence[Trial], goals: Sequence[Goal]) -> dict[str, Any]:
    """Return the fields of a `Result` that come from its trials."""
    metrics = _figures([trial.metrics for trial in trials])
    verdicts = [
        Verdict(**dict(goal), met=goal.holds(metrics[goal.metric].mean) if goal.metric in metrics else None)
        for goal in goals
    ]
    tried = [trial.effective for trial in trials if trial.effective is not None]
    effective = 2 * sum(tried) >= len(tried) if tried else None
    outcomes = {verdict.met for verdict in verdicts}
    status = "MISSED" if False in outcomes else "met" if outcomes == {True} else "measured"
    return {
        "status": f"ineffective attack ({status})" if effective is False else status,
        "images": trials[0].images,
        "seeds": len(trials),
        "effective": effective,
        "goals": verdicts,
        "metrics": metrics,
        "peers": {
            name: _figures([trial.peers.get(name, {}) for trial in trials]) for name in trials[0].peers
        },
        "details": trials[0].details,
    }


def _figures(trials: Sequence[Mapping[str, float]]) -> dict[str, Figure]:
    names = dict.fromkeys(name for trial in trials for name in trial)
    return {name: Figure.of([float(trial[name]) for trial in trials if name in trial]) for name in names}


def save(result: Result, out: Path) -> None:
    """Keep a row in a file of its own, so that it replaces only its own earlier run."""
    folder = out / "rows"
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{result.data}.{result.name}"
    (folder / f"{stem}.0.json").unlink(missing_ok=True)  # an earlier "not run"
    (folder / f"{stem}.{result.images}.json").write_text(result.model_dump_json(), encoding="utf-8")


def load_all(out: Path) -> list[Result]:
    results = [Result.model_validate_json(path.read_bytes()) for path in (out / "rows").glob("*.json")]
    return sorted(results, key=lambda result: (result.order, result.data, result.images))
