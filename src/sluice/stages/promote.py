"""The commit point of a run, and the ledger that remembers its decision."""

from contextlib import suppress

from sluice.defence.records import Guard, Screening
from sluice.errors import InputError
from sluice.model.records import Model
from sluice.records import Batch
from sluice.stages.run import Outcome, Run
from sluice.store import changes
from sluice.store.dataset import OUTCOME, Dataset
from sluice.store.errors import LostRace, MissingObject
from sluice.store.manifest import LedgerEntry, Manifest, Stamp


def create(run: Run, guard: Guard, model: Model) -> Manifest:
    """Make version 1."""
    dataset = run.dataset
    names = ", ".join(segment.name for segment in guard.trusted)
    stamp = Stamp.now(f"Trusted images from {names}", run_id=run.id)
    try:
        return dataset.commit(changes.first(stamp, dataset.name, guard, model))
    except LostRace:
        dataset.require_new()
        raise


def promote(run: Run, base: Manifest, batch: Batch, screening: Screening, model: Model) -> Manifest:
    """Make the version after `base`. On `LostRace`, start again from `earlier_outcome`."""
    dataset = run.dataset
    if entry := dataset.current().entry(batch.id):
        if (entry.run_id, entry.decision) == (run.id, "promoted"):  # a retry of a call that had landed
            return dataset.version(entry.version)
        raise LostRace(f"Another run has decided on {batch.name!r} meanwhile.")
    if screening.base_version != base.version:
        raise ValueError(f"screened against version {screening.base_version}, not {base.version}")
    return dataset.commit(
        changes.added(
            base,
            Stamp.now(f"{batch.name} passed the gate", run_id=run.id),
            "promote",
            screening.survivors,
            model,
            entry=promotion_entry(run, base, batch, screening),
        )
    )


def promotion_entry(run: Run, base: Manifest, batch: Batch, screening: Screening) -> LedgerEntry:
    """Store the screening, so that it outlives a crash right after the swap, and return the ledger's line."""
    dataset = run.dataset
    return LedgerEntry(
        batch_id=batch.id,
        name=batch.name,
        decision="promoted",
        run_id=run.id,
        version=base.version + 1,
        screening=dataset.store.write(dataset.objects, screening.model_dump_json().encode(), ".json"),
    )


def record_block(run: Run, batch: Batch, base: Manifest) -> None:
    """Remember that the guard of `base` blocked a batch. It counts once the run's outcome is published."""
    dataset = run.dataset
    entry = LedgerEntry(
        batch_id=batch.id, name=batch.name, decision="blocked", run_id=run.id, version=base.version
    )
    dataset.store.write_record(dataset.block_key(batch.id, base.guard), entry)


def read_outcome(dataset: Dataset, run_id: str) -> Outcome:
    """Return the outcome of a run that a person has named. A retraction stands for the run that it undid."""
    with suppress(MissingObject):
        return dataset.store.read_record(dataset.run_key(run_id, OUTCOME), Outcome)
    for each in dataset.walk():
        if (each.run_id, each.operation) == (run_id, "retract"):
            return read_outcome(dataset, each.withdrawn[-1].run_id)
    raise InputError(
        f"The dataset {dataset.name!r} has no finished run {run_id!r} of a batch. "
        "Running the batch again shows its run."
    )


def earlier_outcome(run: Run, batch: Batch) -> Outcome | None:
    """Return the standing decision on a batch, under the id of the run that made it, or None if it is new."""
    dataset = run.dataset
    current = dataset.current()
    entry = dataset.decision(batch.id, current)
    if entry is None:
        return None
    try:
        outcome = dataset.store.read_record(dataset.run_key(entry.run_id, OUTCOME), Outcome)
    except MissingObject:  # the run died right after the swap, or `gc` has removed a blocked one
        outcome = Outcome(
            run_id=entry.run_id,
            dataset=dataset.name,
            started_at=run.started_at,
            decision="blocked",
            reason=entry.expired or "",
            version=entry.version,
            batch=batch,
            screening=dataset.store.read_record(entry.screening, Screening) if entry.screening else None,
            seconds={},
            settings=run.settings.recorded(),
        )
    release = f"`sluice release {entry.run_id}`"
    withdrawn = f"in version {entry.version}, and stays out until {release} lets it back in."
    reason = {
        "promoted": f"This batch was already promoted, in version {entry.version}.",
        "blocked": entry.expired or outcome.reason,
        "rolled-back": f"This batch was rolled back {withdrawn}",
        "retracted": f"This batch was retracted {withdrawn}",
    }[entry.decision]
    decision = "unchanged" if entry.decision == "promoted" else "blocked"
    return outcome.model_copy(update={"decision": decision, "reason": reason, "version": current.version})
