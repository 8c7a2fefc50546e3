"""A dataset in a store: its versions, its ledger and its runs."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from sluice.defence.records import Guard
from sluice.errors import InputError
from sluice.records import ObjectRef
from sluice.store.errors import (
    CommitUnknown,
    DamagedObject,
    LostRace,
    MissingObject,
    StoreError,
    UnsupportedStore,
)
from sluice.store.manifest import FORMAT, LedgerEntry, Manifest, Pointer, references
from sluice.store.objects import Store, open_store, parse_record

# A run is finished once it has written this.
OUTCOME = "outcome.json"

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,62}[A-Za-z0-9])?")
_SWAP_ATTEMPTS = 3
_RACE_ATTEMPTS = 10

T = TypeVar("T")


def check_dataset_name(name: str) -> str:
    """Return `name` if it is safe in a key, a path and a URL."""
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a dataset. Use up to 64 letters, digits, '.', '_' and '-', "
            "with a letter or digit at each end."
        )
    return name


class Dataset:
    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = check_dataset_name(name)
        self.objects = self.key("objects")
        self.manifests = self.key("manifests")
        self.blocks = self.key("blocks")
        self.pointer_key = self.key("current.json")

    @staticmethod
    def open(location: str, name: str) -> "Dataset":
        """Return a dataset, whether or not it exists yet. Reads nothing."""
        return _open(location, name, Path.cwd())

    def key(self, *parts: str) -> str:
        return "/".join(("datasets", self.name, *parts))

    def run_key(self, run_id: str, name: str) -> str:
        if not _NAME.fullmatch(run_id):
            raise InputError(f"{run_id!r} is not a run's id. `sluice log` shows the ids.")
        return self.key("runs", run_id, name)

    def runs(self) -> list[str]:
        """Return the ids of all runs, finished or not, oldest first."""
        return list(self.store.folders(self.key("runs")))

    def pointer(self) -> Pointer:
        pointer, _ = self._read_pointer()
        if pointer:
            return pointer
        self._require_no_versions()
        others = [name for name in self.store.folders("datasets") if name != self.name]
        hint = f" It has: {', '.join(others)} (choose with --dataset)." if others else ""
        raise InputError(
            f"The store {self.store.url('')} has no dataset {self.name!r}: run `sluice init` first.{hint}"
        )

    def manifest_at(self, pointer: Pointer) -> Manifest:
        manifest = self._manifest(pointer.manifest)
        if (manifest.version, manifest.format) != (pointer.version, pointer.format):
            raise DamagedObject(self.pointer_key, "it disagrees with the manifest that it names")
        return manifest

    def current(self) -> Manifest:
        return self.manifest_at(self.pointer())

    def version(self, number: int) -> Manifest:
        current = self.current()
        if not 1 <= number <= current.version:
            raise InputError(f"There is no version {number}: the versions are 1 to {current.version}.")
        return current if number == current.version else self._manifest(current.ancestors[number - 1])

    def walk(self) -> Iterator[Manifest]:
        """Yield the versions, newest first, reading each only when it is asked for."""
        current = self.current()
        yield current
        yield from map(self._manifest, reversed(current.ancestors))

    def history(self) -> list[Manifest]:
        return list(self.walk())

    def written(self) -> Iterator[tuple[int, ObjectRef]]:
        """Yield every manifest with its version number, whether or not it was committed."""
        for entry in self.store.list(f"{self.manifests}/"):
            if (number := re.search(r"\.v(\d+)\.json$", entry.key)) and (ref := entry.as_ref()):
                yield int(number[1]), ref

    def require_new(self) -> None:
        """Raise unless version 1 can be made here."""
        pointer, _ = self._read_pointer()
        if pointer:
            raise InputError(
                f"The dataset {self.name!r} exists already, at version {pointer.version}. Add trusted images "
                "with `sluice trust`, or choose another --dataset or --store."
            )
        self._require_no_versions()
        self.store.require_conditional_writes()

    def decision(self, batch_id: str, manifest: Manifest | None = None) -> LedgerEntry | None:
        """Return the standing decision on a batch, as of `manifest` or the current version.

        A block holds for the guard that made it, and only once its run has finished: a person cannot review
        or overrule one that has no outcome.
        """
        manifest = manifest or self.current()
        if entry := manifest.entry(batch_id):
            return entry
        try:
            block = self.store.read_record(self.block_key(batch_id, manifest.guard), LedgerEntry)
        except MissingObject:
            return None
        return block if block.expired or self.store.exists(self.run_key(block.run_id, OUTCOME)) else None

    def block_key(self, batch_id: str, guard: Guard) -> str:
        return f"{self.blocks}/{batch_id}-{guard.digest()[:16]}.json"

    def commit(self, draft: Manifest) -> Manifest:
        """Make `draft` the current version, if the one before it still is. Otherwise raise `LostRace`."""
        self.store.require_conditional_writes()
        before, tag = self._read_pointer()
        if (before.version if before else 0) != draft.version - 1:
            raise self._lost(draft)
        ancestors = (*draft.ancestors, before.manifest) if before else ()
        data = draft.model_copy(update={"ancestors": ancestors}).model_dump_json().encode()
        manifest = Manifest.model_validate_json(data)  # what cannot be read back must not become current
        ref = self.store.write(self.manifests, data, f".v{manifest.version}.json")

        # `gc` now spares all that the manifest refers to, so what is sound here is sound after the swap.
        known = {before.manifest, *references(self.store.read(before.manifest))} if before else set()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda new: len(self.store.read(new)), references(data) - known))

        if not self._swap(before, tag, Pointer(version=manifest.version, manifest=ref)):
            raise self._lost(draft)
        return manifest

    def retrying(self, change: Callable[[Manifest], T]) -> T:
        """Call `change` with the current version, and again with the new one each time it loses a race."""
        for _ in range(_RACE_ATTEMPTS - 1):
            with suppress(LostRace):
                return change(self.current())
        return change(self.current())

    def _swap(self, before: Pointer | None, tag: str | None, after: Pointer) -> bool:
        """Move the pointer. Neither an error nor a refusal proves that it stayed: a reply can be lost."""
        failure = None
        for _ in range(_SWAP_ATTEMPTS):
            try:
                if self.store.put_if(self.pointer_key, after.model_dump_json(indent=2).encode(), tag):
                    return True
            except StoreError as error:
                failure = error
            try:
                now, _ = self._read_pointer()
                if now and now != before:
                    return now == after or after.manifest in self.manifest_at(now).ancestors
            except StoreError as error:
                failure = error
        if failure is None:
            return False
        raise CommitUnknown(
            f"{failure} Version {after.version} may or may not have been made: `sluice log` tells, "
            "and running a batch again is safe."
        ) from failure

    def _lost(self, draft: Manifest) -> LostRace:
        return LostRace(f"Another run made version {draft.version} of {self.name!r} first. Try again.")

    def _read_pointer(self) -> tuple[Pointer | None, str | None]:
        try:
            data, tag = self.store.get_tagged(self.pointer_key)
        except MissingObject:
            return None, None
        # Before anything else: a newer format need not have today's fields.
        with suppress(ValueError, TypeError, KeyError):
            if (found := json.loads(data)["format"]) > FORMAT:
                raise UnsupportedStore(
                    f"The dataset {self.name!r} has format {found}, and this Sluice reads format {FORMAT}. "
                    "Upgrade Sluice."
                )
        return parse_record(self.pointer_key, data, Pointer), tag

    def _manifest(self, ref: ObjectRef) -> Manifest:
        return self.store.read_record(ref, Manifest)

    def _require_no_versions(self) -> None:
        """Tell a dataset that has lost its pointer from one that never had one."""
        if any(version > 1 for version, _ in self.written()) and not self.store.exists(self.pointer_key):
            raise MissingObject(self.pointer_key)


@functools.lru_cache(maxsize=32)
def _open(location: str, name: str, working_folder: Path) -> Dataset:
    return Dataset(open_store(location), name)
