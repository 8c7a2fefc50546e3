"""The inbox: which batches have arrived, and what has become of each.

The store is the truth. An event only says where to look, so one that is lost, doubled or late changes
nothing. Each arrival has one record, outside the inbox where uploaders cannot write, and every change to
it is a conditional write: an arrival is settled once.
"""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote

from sluice.errors import InputError, SluiceError
from sluice.records import Record
from sluice.report.text import clip
from sluice.stages.run import Outcome
from sluice.store.dataset import Dataset
from sluice.store.errors import MissingObject, StoreError
from sluice.store.objects import parse_record

MARKER = "_SUCCESS"
LEASE = timedelta(seconds=60)
"""A run that has not renewed its claim for this long is taken to be dead."""
RETRY_DELAY = timedelta(seconds=30)
"""The wait after the first failure. It doubles with each further one."""

Status = Literal["waiting", "running", "promoted", "blocked", "unchanged", "set-aside"]


class Arrival(Record):
    """A folder in the inbox, as of one writing of its marker: writing that again makes a new arrival.

    `batch` is the folder's name, with `%` and unprintable characters percent-encoded. `due` is when another
    run may take it: the end of a running one's lease, or of the wait after a failure.
    """

    id: str
    dataset: str
    batch: str
    status: Status = "waiting"
    message: str = ""
    runs: tuple[str, ...] = ()
    flow_run: str | None = None
    failures: int = 0
    due: datetime | None = None
    version: int | None = None
    decided_by: str | None = None

    @property
    def settled(self) -> bool:
        return self.status not in ("waiting", "running")

    @property
    def ready(self) -> bool:
        return not self.settled and (self.due is None or self.due <= datetime.now(UTC))

    def changed(self, **fields: Any) -> "Arrival":
        return self.model_copy(update=fields)


def batch_name(folder: str) -> str:
    return "".join(
        char if char.isprintable() and char != "%" else quote(char, errors="surrogateescape")
        for char in folder
    )


class Inbox:
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._store = dataset.store
        self._folder = f"inbox/{dataset.name}"

    @property
    def url(self) -> str:
        return f"{self._store.url(self._folder)}/"

    def batches(self) -> list[str]:
        """Return the names of all folders, whether or not their upload has finished."""
        return [batch_name(folder) for folder in self._store.folders(self._folder)]

    def source(self, arrival: Arrival) -> str:
        location = self._store.url(self._batch_key(arrival.batch))
        if Path(location).is_symlink():  # An uploader could point it at what only the worker may read.
            raise InputError(f"{arrival.batch} is a link. Put the batch itself in the inbox.")
        return f"{location}/"

    def find(self, batch: str) -> Arrival | None:
        """Return the arrival in a folder, or None while it has no marker."""
        try:
            marker = self._store.stat(f"{self._batch_key(batch)}/{MARKER}")
        except InputError:  # S3 allows names, such as "..", that no key of a store may have.
            return None
        if marker is None:
            return None
        identity = f"{batch}\0{marker.modified.isoformat()}\0{marker.etag}"
        fresh = Arrival(
            id=hashlib.sha256(identity.encode()).hexdigest()[:32], dataset=self.dataset.name, batch=batch
        )
        return self._read(fresh)[0]

    def arrivals(self) -> Iterator[Arrival]:
        return filter(None, map(self.find, self.batches()))

    def claim(self, seen: Arrival, run_id: str, flow_run: str | None, max_attempts: int) -> Arrival | None:
        """Take an arrival for a run, or return None if it is not ready or another run was quicker.

        What comes back is `running` or, if too many runs have died on it, `set-aside`.
        """
        arrival, tag = self._read(seen)
        if not arrival.ready:
            return None
        if arrival.status == "running":
            message = f"Run {arrival.runs[-1]} died without a word: it was killed, or ran out of memory."
            arrival = arrival.changed(failures=arrival.failures + 1, message=message)
        if arrival.failures >= max_attempts:
            taken = arrival.changed(status="set-aside", due=None, flow_run=flow_run)
        else:
            due = datetime.now(UTC) + LEASE
            taken = arrival.changed(
                status="running", runs=(*arrival.runs, run_id), flow_run=flow_run, due=due
            )
        return taken if self._write(taken, tag) else None

    @contextmanager
    def holding(self, claim: Arrival) -> Iterator[None]:
        """Keep renewing a claim."""
        done = threading.Event()

        def renew() -> None:
            while not done.wait(LEASE.total_seconds() / 6):
                with suppress(StoreError):
                    self._update(claim, due=datetime.now(UTC) + LEASE)

        thread = threading.Thread(target=renew, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def settle(self, claim: Arrival, outcome: Outcome) -> Arrival:
        # An earlier attempt may have promoted the batch and died before it could say so.
        ours = outcome.decision == "unchanged" and outcome.run_id in claim.runs[:-1]
        return self._update(
            claim,
            status="promoted" if ours else outcome.decision,
            message=outcome.reason,
            version=outcome.version,
            decided_by=outcome.run_id,
            due=None,
        )

    def fail(self, claim: Arrival, error: Exception, max_attempts: int) -> Arrival:
        """Count a failure. Bad input is set aside at once, because another attempt cannot help."""
        failures = claim.failures + 1
        message = str(error) if isinstance(error, SluiceError) else f"{type(error).__name__}: {error}"
        final = isinstance(error, InputError) or failures >= max_attempts
        return self._update(
            claim,
            status="set-aside" if final else "waiting",
            message=clip(message, 1000),
            failures=failures,
            due=None if final else datetime.now(UTC) + RETRY_DELAY * 2 ** min(claim.failures, 7),
        )

    def release(self, claim: Arrival) -> Arrival:
        """Give back an arrival whose run was stopped through no fault of the batch."""
        return self._update(claim, status="waiting", due=None)

    def _update(self, claim: Arrival, **fields: Any) -> Arrival:
        """Change the record unless the claim has been lost, and return it as it then stands."""
        while True:
            arrival, tag = self._read(claim)
            if arrival.status != "running" or arrival.runs != claim.runs:
                return arrival
            if self._write(changed := arrival.changed(**fields), tag):
                return changed

    def _batch_key(self, batch: str) -> str:
        folder = unquote(batch, errors="surrogateescape")
        if "/" in folder:
            raise InputError(f"{batch!r} is not the name of a folder in the inbox.")
        return f"{self._folder}/{folder}"

    def _record_key(self, arrival: Arrival) -> str:
        return self.dataset.key("arrivals", f"{arrival.id}.json")

    def _read(self, arrival: Arrival) -> tuple[Arrival, str | None]:
        key = self._record_key(arrival)
        try:
            data, tag = self._store.get_tagged(key)
        except MissingObject:
            return Arrival(id=arrival.id, dataset=arrival.dataset, batch=arrival.batch), None
        return parse_record(key, data, Arrival), tag

    def _write(self, arrival: Arrival, tag: str | None) -> bool:
        # A write whose reply was lost is sent again and then refused, although it has landed.
        written = self._store.put_if(self._record_key(arrival), arrival.model_dump_json().encode(), tag)
        return written or self._read(arrival)[0] == arrival


def inboxes(location: str, dataset: str | None) -> list[Inbox]:
    """Return the inbox of one dataset or, for None, of each that the store has. Others wait for `init`."""
    store = Dataset.open(location, dataset or "default").store
    datasets = [Dataset(store, name) for name in ([dataset] if dataset else store.folders("datasets"))]
    return [Inbox(each) for each in datasets if store.exists(each.pointer_key)]
