"""The identity of a run, and what it ends with."""

import secrets
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, Literal

from sluice.defence.records import Screening
from sluice.model.records import Evaluation
from sluice.records import Batch, Record
from sluice.settings import Settings
from sluice.store.dataset import Dataset

# `map`, or something that spreads the calls over a cluster. It keeps the order; what it is given pickles.
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

Decision = Literal["promoted", "would-promote", "blocked", "unchanged", "scanned"]


class Run(Record):
    id: str
    settings: Settings
    started_at: datetime

    @classmethod
    def start(cls, settings: Settings) -> "Run":
        now = datetime.now(UTC)
        return cls(id=f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}", settings=settings, started_at=now)

    @property
    def dataset(self) -> Dataset:
        return Dataset.open(self.settings.store, self.settings.dataset)

    def key(self, name: str) -> str:
        """Return the key of one of this run's objects."""
        return self.dataset.run_key(self.id, name)


class Check(Record):
    """The result of one expectation. `name` is what `release` waives; `message` is in plain words."""

    suite: Literal["ingest", "gate"]
    name: str
    passed: bool
    waivable: bool = False
    message: str


class Outcome(Record):
    """All that a report shows. `screening` is missing only if the run was stopped before it."""

    run_id: str
    dataset: str
    started_at: datetime
    decision: Decision
    reason: str
    version: int
    batch: Batch
    screening: Screening | None
    evaluation: Evaluation | None = None
    checks: tuple[Check, ...] = ()
    seconds: dict[str, float]
    settings: dict[str, Any]
