"""`retract` and `trust`. Like a rollback, they are a person's decision, and the gate does not stop them."""

import functools
from typing import NamedTuple

import pyarrow as pa

from sluice.defence.records import Guard, Screening
from sluice.errors import InputError
from sluice.records import Segment
from sluice.settings import Settings
from sluice.stages.fine_tune import fine_tune
from sluice.stages.overrule_selection import labels_by_image
from sluice.stages.promote import read_outcome
from sluice.stages.run import Run
from sluice.stages.trust.guard import extend_guard
from sluice.store import changes
from sluice.store.dataset import Dataset
from sluice.store.manifest import Manifest, Stamp
from sluice.store.segments import read_members, write_segment
from sluice.store.tables import read_table

_SHORTEST_ID = 8


class Change(NamedTuple):
    """`after` is `before` if there was nothing to change."""

    before: Manifest
    after: Manifest
    notes: tuple[str, ...] = ()


def retract(
    settings: Settings, batch: str, *, reason: str | None = None, author: str | None = None
) -> Change:
    """Pull a batch and train again without it. `batch` is a run's id, or the batch's name, id or version."""
    run = Run.start(settings)
    dataset = run.dataset
    batch_id = _find_batch(dataset, batch)

    def attempt(base: Manifest) -> Change:
        pulled = changes.segments_of(base, batch_id)
        if not pulled:
            return Change(base, base, ("The dataset holds no image of this batch.",))
        notes = _copies_in_other_batches(dataset, base, pulled)
        # No warm start: nothing that the batch taught may survive.
        model = fine_tune(run, base.guard, changes.without(base.segments, pulled))
        stamp = Stamp.now(reason or f"{pulled[0].name} was retracted", run_id=run.id, author=author)
        return Change(base, dataset.commit(changes.retracted(base, stamp, batch_id, model)), notes)

    return dataset.retrying(attempt)


def trust(
    settings: Settings,
    trusted: str | None = None,
    *,
    holdout: str | None = None,
    watchlist: str | None = None,
    reason: str | None = None,
    author: str | None = None,
) -> Change:
    """Add trusted images or classes, holdout images or a watchlist, and calibrate again."""
    run = Run.start(settings)
    dataset = run.dataset

    @functools.cache  # most races are lost to a batch, which leaves the guard as it was
    def extended(guard: Guard) -> Guard:
        return extend_guard(run, guard, trusted=trusted, holdout=holdout, watchlist=watchlist)

    def attempt(base: Manifest) -> Change:
        guard = extended(base.guard)
        new = changes.without(_vouched(guard), _vouched(base.guard))
        if not any(segment.count for segment in new):
            return Change(base, base, ("The dataset has all of these images already.",))
        screened = [segment for segment in base.segments if changes.is_screened(segment)]
        others = _without_copies(dataset, screened, [each for each in new if each.kind != "watchlist"])
        notes = guard.notes
        if moved := sum(each.count for each in screened) - sum(each.count for each in others):
            notes += (f"{moved:,} promoted images are now trusted or held out, and have left their batches.",)
        model = fine_tune(run, guard, (*guard.trusted, *others))
        added = ", ".join(f"{each.count:,} {each.kind} images from {each.name}" for each in new)
        stamp = Stamp.now(reason or f"Added {added}", run_id=run.id, author=author)
        return Change(base, dataset.commit(changes.trusted(base, stamp, guard, others, model)), notes)

    return dataset.retrying(attempt)


def _find_batch(dataset: Dataset, wanted: str) -> str:
    current = dataset.current()
    # Withdrawn batches are looked at last: their names are often used again.
    for segments in (current.segments, current.withdrawn):
        known = [segment for segment in segments if changes.is_screened(segment)]
        found = {
            each.batch_id
            for each in known
            if wanted in (each.run_id, each.name)
            or (len(wanted) >= _SHORTEST_ID and each.batch_id.startswith(wanted))
        }
        if segments is current.segments and wanted.isdecimal() and 1 <= int(wanted[:9]) <= current.version:
            version = dataset.version(int(wanted))
            found |= {version.batch_id} if version.batch_id and version.operation != "retract" else set()
        if len(found) > 1:
            runs = ", ".join(each.run_id for each in known if each.batch_id in found)
            raise InputError(f"{wanted!r} fits more than one batch. Name one by its run: {runs}.")
        if found:
            return found.pop()
    if wanted in dataset.runs():
        return read_outcome(dataset, wanted).batch.id
    raise InputError(f"{wanted!r} names no promoted batch. `sluice log` shows their runs and versions.")


def _copies_in_other_batches(
    dataset: Dataset, base: Manifest, pulled: tuple[Segment, ...]
) -> tuple[str, ...]:
    """An image is held once, so it leaves with the batch that brought it, whoever else sent it."""
    store, leaving, notes = dataset.store, labels_by_image(dataset.store, pulled), []
    for entry in base.ledger:
        if entry.screening and entry.decision == "promoted" and entry.batch_id != pulled[0].batch_id:
            verdicts = store.read_record(entry.screening, Screening).verdicts
            rows = read_table(store, verdicts, ["row", "action", "original_id"]).to_pylist()
            copies = [
                each["row"]
                for each in rows
                if each["action"] == "duplicate" and each["original_id"] in leaving
            ]
            if copies:
                notes.append(
                    f"{entry.name} also sent {len(copies):,} of these images, and they leave all the same. "
                    f"To keep one: sluice release {entry.run_id} --row {copies[0]}"
                )
    return tuple(notes)


def _vouched(guard: Guard) -> tuple[Segment, ...]:
    return (*guard.trusted, *guard.holdout, *guard.watchlist)


def _without_copies(dataset: Dataset, segments: list[Segment], of: list[Segment]) -> list[Segment]:
    """Take the images in `of` out of `segments`: none is held twice, and nothing trains on the holdout."""
    taken, result = labels_by_image(dataset.store, of), []
    for segment in segments:
        members = read_members(dataset.store, segment)
        pairs = zip(members["image_id"].to_pylist(), members["original_id"].to_pylist(), strict=True)
        stays = [served not in taken and original not in taken for served, original in pairs]
        if all(stays):
            result.append(segment)
        elif any(stays):
            same = segment.model_dump(include={"kind", "name", "batch_id", "run_id"})
            result.append(write_segment(dataset, members.filter(pa.array(stays)), segment.partitions, **same))
    return result
