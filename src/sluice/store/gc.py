"""Find what nothing needs, and remove it without harming a run in progress.

A run's objects are young, because `Store.write` writes again what it reuses, and young objects stay. That
leaves the moment between the last look at an object and its deletion. So deletions happen in announced
rounds, each of which looks again first, and a writer waits out the rounds in progress before it relies on
what it wrote. A commit writes its manifest that way, which protects all that the manifest refers to.
"""

import secrets
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from sluice.progress import track
from sluice.store.dataset import OUTCOME, Dataset
from sluice.store.errors import StoreError
from sluice.store.objects import CACHE, SCRATCH, SWEEP_LEASE_SECONDS, SWEEPS, Entry
from sluice.store.survey import Survey

IDLE = timedelta(hours=24)
# Writers wait for a round to end, so it is short.
_ROUND_SECONDS = 2.0

Kind = Literal["cache", "leavings", "expired"]


class Garbage(NamedTuple):
    kind: Kind
    entry: Entry


class Collection:
    """What `gc` would remove. Making one changes nothing; `sweep` removes it.

    A run that has written nothing for `idle` is taken for dead. With `older_than`, finished runs that made
    no version go too.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        idle: timedelta = IDLE,
        older_than: timedelta | None = None,
        keep_cache: bool = False,
    ) -> None:
        self._dataset = dataset
        self._survey = Survey(dataset)
        store, now = dataset.store, datetime.now(UTC)

        runs: dict[str, list[Entry]] = defaultdict(list)
        for entry in store.list(prefix := f"{dataset.key('runs')}/"):
            runs[entry.key.removeprefix(prefix).partition("/")[0]].append(entry)
        last_write = {run_id: max(entry.modified for entry in files) for run_id, files in runs.items()}
        loose = runs.keys() - self._survey.version_runs
        unfinished = loose - self._survey.finished.keys()
        alive = {run_id for run_id in unfinished if last_write[run_id] >= now - idle}
        self._cutoff = min([now - idle, *(_started(run_id) or now for run_id in alive)])
        self._expired = {
            run_id
            for run_id in loose - unfinished
            if older_than is not None and last_write[run_id] < min(now - older_than, self._cutoff)
        }

        expired_keys = {ref.key for run_id in self._expired for ref in self._survey.finished[run_id].refs}
        found = [Garbage("expired", entry) for run_id in sorted(self._expired) for entry in runs[run_id]]
        # Outcomes go first: a `gc` that is cut short leaves dead runs, not finished ones with holes.
        found.sort(key=lambda garbage: not garbage.entry.key.endswith(f"/{OUTCOME}"))
        found += [
            Garbage("leavings", entry) for run_id in sorted(unfinished - alive) for entry in runs[run_id]
        ]
        for prefix in (f"{dataset.manifests}/", f"{dataset.objects}/", SCRATCH):
            found += [
                Garbage("expired" if entry.key in expired_keys else "leavings", entry)
                for entry in store.list(prefix)
            ]
        needed = self._needed()
        found = [garbage for garbage in found if garbage.entry.key not in needed]
        self.garbage = [garbage for garbage in found if garbage.entry.modified < self._cutoff]
        self.too_young = len(found) - len(self.garbage)
        if not keep_cache:
            self.garbage += [Garbage("cache", entry) for entry in store.list(CACHE)]

    def sweep(self) -> list[Garbage]:
        """Remove the garbage, except what has come into use since it was found. Return what was removed."""
        store = self._dataset.store
        for key, block in self._survey.blocks.items():
            if block.run_id in self._expired:
                reason = self._survey.finished[block.run_id].reason
                store.write_record(key, block.model_copy(update={"expired": reason}))

        waiting, removed = deque(self.garbage), []
        with track("Removing objects", len(waiting)) as advance:
            while waiting:
                with self._round() as announced:
                    needed, started = self._needed(), time.monotonic()
                    while waiting and time.monotonic() - started < _ROUND_SECONDS:
                        garbage = waiting.popleft()
                        now = store.stat(garbage.entry.key)
                        if time.monotonic() - announced > SWEEP_LEASE_SECONDS / 2:
                            raise StoreError(
                                "The store answers too slowly to delete safely. Try again later."
                            )
                        if now and now.modified <= garbage.entry.modified and now.key not in needed:
                            store.delete(now.key)
                            removed.append(garbage)
                        advance(1)
        return removed

    def _needed(self) -> set[str]:
        """Return the keys that must stay, with those of runs and commits that are newer than the survey."""
        survey = self._survey
        survey.read_outcomes()
        # However old it is, a manifest can still be committed until another has taken its number.
        for version, ref in self._dataset.written():
            if version > (survey.version or 0) and ref.key not in survey.needs:
                survey.add_manifest(ref, f"version {version}")
        if survey.problems:
            raise StoreError(
                f"Cannot tell what is needed, because {next(iter(survey.problems))} is missing or damaged. "
                "Mend what `sluice verify` names, then run this again."
            )
        kept = (run for run_id, run in survey.finished.items() if run_id not in self._expired)
        return {*survey.needs, *(ref.key for run in kept for ref in run.refs)}

    @contextmanager
    def _round(self) -> Iterator[float]:
        store, key, announced = self._dataset.store, SWEEPS + secrets.token_hex(8), time.monotonic()
        store.put(key, b"")
        try:
            yield announced
        finally:
            store.delete(key)


def _started(run_id: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(run_id.rpartition("-")[0], "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
    return None
