"""From one manifest to the next, without I/O."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from sluice.defence.records import Guard
from sluice.model.records import Model
from sluice.records import Segment
from sluice.store.manifest import LedgerEntry, Manifest, Operation, Stamp


def first(stamp: Stamp, dataset: str, guard: Guard, model: Model) -> Manifest:
    return Manifest(
        **dict(stamp),
        dataset=dataset,
        version=1,
        operation="init",
        guard=guard,
        segments=guard.trusted,
        model=model,
        best_version=1,
        best_model=model,
    )


def added(
    base: Manifest,
    stamp: Stamp,
    operation: Literal["promote", "release"],
    segment: Segment,
    model: Model,
    *,
    entry: LedgerEntry | None = None,
    replaces: Sequence[Segment] = (),
    waived: Sequence[str] = (),
    accepted_loss: bool = False,
) -> Manifest:
    """Add images of a batch. `entry` promotes the batch itself; `replaces` is what was withdrawn of it.

    A loss that a person has accepted starts a new baseline: held against the old best, every later batch
    would be blocked for it.
    """
    best = _baseline(base, model) if accepted_loss or model.accuracy > base.best_model.accuracy else {}
    return _next(
        base,
        stamp,
        operation,
        batch_id=segment.batch_id,
        waived=tuple(waived),
        segments=(*base.segments, segment) if segment.count else base.segments,
        withdrawn=without(base.withdrawn, replaces),
        model=model,
        ledger=_entered(base.ledger, [entry] if entry else []),
        **best,
    )


def retracted(base: Manifest, stamp: Stamp, batch_id: str, model: Model) -> Manifest:
    """Withdraw a batch, and the images that were released from its quarantine."""
    pulled = segments_of(base, batch_id)
    entry = base.entry(batch_id)
    ended = [_ended(entry, "retracted", base)] if entry and entry.decision == "promoted" else []
    return _next(
        base,
        stamp,
        "retract",
        batch_id=batch_id,
        segments=without(base.segments, pulled),
        withdrawn=(*base.withdrawn, *pulled),
        model=model,
        ledger=_entered(base.ledger, ended),
        **_baseline(base, model),
    )


def trusted(base: Manifest, stamp: Stamp, guard: Guard, others: Sequence[Segment], model: Model) -> Manifest:
    """Put a new guard in place. Earlier models were measured on another holdout, so none stays the best."""
    vouched = {segment.batch_id for segment in (*guard.trusted, *guard.holdout)}
    return _next(
        base,
        stamp,
        "trust",
        guard=guard,
        segments=(*guard.trusted, *others),
        withdrawn=tuple(old for old in base.withdrawn if is_screened(old) or old.batch_id not in vouched),
        model=model,
        **_baseline(base, model),
    )


def rolled_back(base: Manifest, stamp: Stamp, target: Manifest) -> Manifest:
    """Go back to the data, guard and models of `target`. What it does not hold is withdrawn."""
    known = (*base.withdrawn, *base.segments, *base.guard.holdout)
    restored = {entry.batch_id: entry for entry in target.ledger if entry.decision == "promoted"}
    ended = [
        _ended(entry, "rolled-back", base)
        for entry in base.ledger
        if entry.decision == "promoted" and entry.batch_id not in restored
    ]
    return _next(
        base,
        stamp,
        "rollback",
        restores=target.version,
        guard=target.guard,
        segments=target.segments,
        withdrawn=without(known, (*target.segments, *target.guard.holdout)),
        model=target.model,
        best_version=target.best_version,
        best_model=target.best_model,
        ledger=_entered(base.ledger, [*restored.values(), *ended]),
    )


def is_screened(segment: Segment) -> bool:
    """Whether a segment came through the gate, rather than from `init` or `trust`."""
    return segment.kind in ("batch", "release")


def segments_of(manifest: Manifest, batch_id: str) -> tuple[Segment, ...]:
    return tuple(held for held in manifest.segments if is_screened(held) and held.batch_id == batch_id)


def without(segments: Iterable[Segment], others: Iterable[Segment]) -> tuple[Segment, ...]:
    """Return `segments` less `others`. A segment stays the same one when copies are taken out of it."""
    gone = {(other.kind, other.batch_id, other.run_id) for other in others}
    return tuple(each for each in segments if (each.kind, each.batch_id, each.run_id) not in gone)


def _next(base: Manifest, stamp: Stamp, operation: Operation, **changes: Any) -> Manifest:
    own = {"version": base.version + 1, "operation": operation, "batch_id": None, "restores": None}
    return Manifest(**dict(base) | dict(stamp) | own | {"waived": ()} | changes)


def _baseline(base: Manifest, model: Model) -> dict[str, Any]:
    return {"best_version": base.version + 1, "best_model": model}


def _ended(entry: LedgerEntry, decision: Literal["rolled-back", "retracted"], base: Manifest) -> LedgerEntry:
    return entry.model_copy(update={"decision": decision, "version": base.version + 1})


def _entered(ledger: Iterable[LedgerEntry], entries: Iterable[LedgerEntry]) -> tuple[LedgerEntry, ...]:
    return tuple({entry.batch_id: entry for entry in (*ledger, *entries)}.values())
