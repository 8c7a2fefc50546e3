"""What a version of a dataset consists of. A manifest never changes."""

import getpass
import json
from datetime import UTC, datetime
from typing import Any, Literal

from sluice.defence.records import Guard
from sluice.model.records import Model
from sluice.records import ObjectRef, Record, Segment

FORMAT = 1

_REFERENCE_FIELDS = set(ObjectRef.model_fields)

Operation = Literal["init", "promote", "rollback", "release", "retract", "trust"]


class Stamp(Record):
    """Who makes a version, when and why."""

    author: str
    created_at: datetime
    reason: str
    run_id: str | None = None

    @classmethod
    def now(cls, reason: str, *, run_id: str | None = None, author: str | None = None) -> "Stamp":
        return cls(author=author or _user(), created_at=datetime.now(UTC), reason=reason, run_id=run_id)


class LedgerEntry(Record):
    """The standing decision on a batch.

    `run_id` is the run whose verdicts hold. `version` is the one that promoted or withdrew the batch, or the
    one at which it was blocked.
    """

    batch_id: str
    name: str
    decision: Literal["promoted", "blocked", "rolled-back", "retracted"]
    run_id: str
    version: int
    screening: ObjectRef | None = None
    """The `Screening` by which the batch was promoted."""
    expired: str | None = None
    """Why the batch was blocked, once `gc` has removed the run that says so."""


class Pointer(Record):
    """The current version: the one object of a dataset whose change is a commit."""

    format: int = FORMAT
    version: int
    manifest: ObjectRef


class Manifest(Stamp):
    format: int = FORMAT
    dataset: str
    version: int
    operation: Operation
    batch_id: str | None = None
    restores: int | None = None
    """For a rollback, the version that it goes back to."""
    waived: tuple[str, ...] = ()
    guard: Guard
    segments: tuple[Segment, ...]
    """All training images, the trusted ones first."""
    withdrawn: tuple[Segment, ...] = ()
    """What was rolled back or retracted. Its images stay out until they are released."""
    model: Model
    best_version: int
    best_model: Model
    """The most accurate model on this holdout, this version's included, since the last accepted loss."""
    ledger: tuple[LedgerEntry, ...] = ()
    """Every batch that was ever promoted. It is part of the manifest so that one swap commits both."""
    ancestors: tuple[ObjectRef, ...] = ()
    """The manifests of all earlier versions, oldest first. `Dataset.commit` adds the last."""

    @property
    def parent(self) -> int | None:
        return self.version - 1 or None

    @property
    def images(self) -> int:
        return sum(segment.count for segment in self.segments)

    @property
    def batch_name(self) -> str | None:
        """The name of the batch that this version adds or retracts."""
        known = (*self.segments, *self.withdrawn)
        return next((segment.name for segment in known if segment.batch_id == self.batch_id), None)

    def entry(self, batch_id: str) -> LedgerEntry | None:
        return next((entry for entry in self.ledger if entry.batch_id == batch_id), None)


def references(record: bytes | str) -> set[ObjectRef]:
    """Return every reference in a record's JSON, however deep."""
    found = set()

    def collect(fields: dict[str, Any]) -> None:
        if fields.keys() == _REFERENCE_FIELDS:
            found.add(ObjectRef(**fields))

    json.loads(record, object_hook=collect)
    return found


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return "unknown"
