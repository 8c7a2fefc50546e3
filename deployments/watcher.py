"""Turning arrivals into the events that the arrival deployment is triggered by."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from uuid import NAMESPACE_URL, uuid5

from prefect.events import emit_event

from sluice.flows.backlog import queued, watched
from sluice.settings import Settings
from sluice.stages.inbox import Arrival, Inbox
from sluice.store.errors import StoreError

ARRIVED = "sluice.batch.arrived"

_REPEAT_SECONDS = 60
"""An arrival that no run has taken or queued for by then is announced again."""
_SETTLED_PER_POLL = 20
"""Folders that are done with are looked at in turn, so that a poll costs the same in an old inbox."""

logger = logging.getLogger(__name__)


class Watcher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._settled: dict[tuple[str, str], None] = {}  # in the order in which they were last looked at
        self._announced: dict[tuple[str, str], tuple[str, float, int]] = {}

    def poll(self) -> None:
        present = {
            (inbox.dataset.name, batch): inbox
            for inbox in watched(self._settings)
            for batch in inbox.batches()
        }
        with self._lock:
            self._settled = {key: None for key in self._settled if key in present}
            resting = set(list(self._settled)[_SETTLED_PER_POLL:])
        self._look((inbox, key[1]) for key, inbox in present.items() if key not in resting)

    def notified(self, dataset: str, batch: str) -> None:
        self._look((inbox, batch) for inbox in watched(self._settings) if inbox.dataset.name == dataset)

    def _look(self, folders: Iterable[tuple[Inbox, str]]) -> None:
        waiting = cache(partial(queued, self._settings.work_pool))  # asked at most once, and only if needed
        for inbox, batch in folders:
            key = (inbox.dataset.name, batch)
            try:
                arrival = inbox.find(batch)
            except StoreError as error:  # One folder must not hide those after it.
                logger.warning("Cannot look at %s/%s: %s", *key, error)
                continue
            with self._lock:
                self._settled.pop(key, None)
                if arrival and arrival.settled:
                    self._settled[key] = None
                    self._announced.pop(key, None)
                elif arrival and arrival.ready:
                    self._announce(arrival, waiting)

    def _announce(self, arrival: Arrival, waiting: Callable[[], set[tuple[str, str]]]) -> None:
        key, now = (arrival.dataset, arrival.batch), time.monotonic()
        attempt = f"{arrival.id}/{len(arrival.runs)}"
        last_attempt, when, repeats = self._announced.get(key, ("", now, 0))
        if attempt != last_attempt:
            repeats = 0
        elif now - when < _REPEAT_SECONDS:
            return
        elif key in waiting():
            self._announced[key] = (attempt, now, repeats)
            return
        self._announced[key] = (attempt, now, repeats + 1)
        emit_event(
            ARRIVED,
            {
                "prefect.resource.id": f"sluice.arrival.{arrival.id}",
                "prefect.resource.name": "/".join(key),
                "sluice.work-pool": self._settings.work_pool,
            },
            payload={"dataset": arrival.dataset, "batch": arrival.batch},
            # The server drops an event whose id it has seen, so two watchers start one run.
            id=uuid5(NAMESPACE_URL, f"{ARRIVED}/{attempt}/{repeats}"),
        )
