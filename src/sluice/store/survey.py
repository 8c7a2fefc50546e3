"""What a dataset needs from its store: the walk that `verify` and `gc` share."""

import json
from typing import NamedTuple

from sluice.records import ObjectRef, Record
from sluice.store.dataset import OUTCOME, Dataset
from sluice.store.errors import DamagedObject, MissingObject
from sluice.store.manifest import LedgerEntry, Manifest, references


class Problem(Record):
    key: str
    problem: str
    needed_by: str | None

    @classmethod
    def of(cls, error: MissingObject | DamagedObject, needed_by: str | None) -> "Problem":
        problem = f"damaged or altered: {error.problem}" if isinstance(error, DamagedObject) else "missing"
        return cls(key=error.key, problem=problem, needed_by=needed_by)


class Need(NamedTuple):
    ref: ObjectRef
    by: str


class FinishedRun(NamedTuple):
    reason: str
    version: int
    refs: set[ObjectRef]


class Survey:
    """Reads the records of a dataset, and notes those that it cannot read. It can run beside writers."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.problems: dict[str, Problem] = {}
        self.needs: dict[str, Need] = {}
        """By key: what the versions refer to, each with the first version that does."""
        self.version_runs: set[str] = set()
        self.finished: dict[str, FinishedRun] = {}
        self.blocks: dict[str, LedgerEntry] = {}
        self.version: int | None = None

        # The pointer is read last, so nothing seen before it can be ahead of it.
        self.read_outcomes()
        self._read_blocks()
        parents = [version - 1 for version, _ in dataset.written()]
        committed = max([0, *parents, *(run.version for run in self.finished.values())])
        try:
            pointer = dataset.pointer()
            self.version = pointer.version
            current = dataset.manifest_at(pointer)
        except (MissingObject, DamagedObject) as error:
            self.note(error, "every version")
            return
        if pointer.version < committed:
            moved = f"it names version {pointer.version}, but version {committed} was made"
            self.note(DamagedObject(dataset.pointer_key, moved), "every version")
        for number, ref in enumerate((*current.ancestors, pointer.manifest), start=1):
            self.add_manifest(ref, f"version {number}")

    def note(self, error: MissingObject | DamagedObject, needed_by: str | None) -> None:
        self.problems.setdefault(error.key, Problem.of(error, needed_by))

    def add_manifest(self, ref: ObjectRef, name: str) -> None:
        self.needs.setdefault(ref.key, Need(ref, name))
        try:
            data = self.dataset.store.read(ref)
        except (MissingObject, DamagedObject) as error:
            self.note(error, name)
            return
        manifest = Manifest.model_validate_json(data)
        self.version_runs.update(filter(None, [manifest.run_id, *(line.run_id for line in manifest.ledger)]))
        found = references(data)
        for line in manifest.ledger:
            if line.screening and line.screening.key not in self.needs:
                try:
                    found |= references(self.dataset.store.read(line.screening))
                except (MissingObject, DamagedObject) as error:
                    self.note(error, name)
        for each in found:
            self.needs.setdefault(each.key, Need(each, name))

    def read_outcomes(self) -> None:
        """Take in the runs that have finished since the last call."""
        for run_id in set(self.dataset.runs()) - self.finished.keys():
            key = self.dataset.run_key(run_id, OUTCOME)
            try:
                data = self.dataset.store.get(key)
                outcome = json.loads(data)
                self.finished[run_id] = FinishedRun(
                    outcome["reason"], int(outcome["version"]), references(data)
                )
            except MissingObject:
                continue
            except (ValueError, KeyError, TypeError):
                self.note(DamagedObject(key, "it is not a valid Outcome record"), f"run {run_id}")

    def _read_blocks(self) -> None:
        store = self.dataset.store
        for entry in store.list(f"{self.dataset.blocks}/"):
            try:
                self.blocks[entry.key] = store.read_record(entry.key, LedgerEntry)
            except DamagedObject as error:
                self.note(error, "the ledger")
