"""The Prefect server that runs report to: that of the user's profile, or else a temporary one.

This module imports Prefect late, because telemetry has to be turned off first.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from sluice.errors import SluiceError
from sluice.flows.server import Server, free_port
from sluice.progress import track

if TYPE_CHECKING:
    from uuid import UUID

_SETTLE_SECONDS = 60

# Prefect's own temporary server does not take back the GPU slot of a killed run. This is a whole server,
# less what only deployments need.
_TEMPORARY = {
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_LATE_RUNS_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_FOREMAN_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_CANCELLATION_CLEANUP_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_PAUSE_EXPIRATIONS_ENABLED": "false",
}


class Session:
    def __init__(self, wait: Callable[[], object], *, temporary: bool) -> None:
        self._wait = wait
        self.temporary = temporary

    def wait(self) -> None:
        """Return once the server answers."""
        with track("Connecting to Prefect"):
            self._wait()


_session: ContextVar[Session | None] = ContextVar("session", default=None)


def disable_telemetry() -> None:
    """Call this before Prefect is imported. Child processes inherit it."""
    os.environ["DO_NOT_TRACK"] = "1"


@contextmanager
def connected() -> Iterator[Session]:
    """Give the enclosed runs a server. A temporary one starts in the background, while the caller works."""
    if session := _session.get():
        yield session
        return
    disable_telemetry()
    from prefect.settings import get_current_settings

    configured = get_current_settings().api.url
    with _joined() if configured else _temporary() as session:
        token = _session.set(session)
        try:
            yield session
        finally:
            _session.reset(token)


@contextmanager
def _joined() -> Iterator[Session]:
    yield Session(require_server, temporary=False)


@contextmanager
def _temporary() -> Iterator[Session]:
    server = Server("127.0.0.1", free_port(), _TEMPORARY)
    with ThreadPoolExecutor(1) as background:
        try:
            started = background.submit(server.start)
            with reporting_to(server):
                yield Session(started.result, temporary=True)
        finally:
            server.stop()


@contextmanager
def reporting_to(server: Server) -> Iterator[None]:
    """Point Prefect's clients at a server of our own, and send it what they still hold at the end."""
    from prefect.settings import (
        PREFECT_API_AUTH_STRING,
        PREFECT_API_URL,
        get_current_settings,
        temporary_settings,
    )

    secret = get_current_settings().server.api.auth_string
    updates: dict[Any, str] = {PREFECT_API_URL: server.api_url}
    if secret:
        updates[PREFECT_API_AUTH_STRING] = secret.get_secret_value()
    with temporary_settings(updates):
        try:
            yield
        finally:
            flush()


def flush() -> None:
    """Send the events and logs that Prefect still holds, without its warning that it is doing so."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Still processing")

    for service in (EventsWorker, APILogWorker):
        logger = logging.getLogger(service.__name__)
        logger.addFilter(is_news)
        service.drain_all(timeout=_SETTLE_SECONDS)
        logger.removeFilter(is_news)


def settle(task_run_id: "UUID | None") -> None:
    """Wait until a temporary server, which learns of tasks from a queue of events, has a run's last task."""
    from prefect.client.orchestration import get_client
    from prefect.exceptions import ObjectNotFound

    session = _session.get()
    if task_run_id is None or session is None or not session.temporary:
        return
    deadline = time.monotonic() + _SETTLE_SECONDS
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            with suppress(ObjectNotFound):
                if (state := client.read_task_run(task_run_id).state) and state.is_final():
                    return
            time.sleep(0.2)


def public(url: str) -> str:
    """Return a URL without the user name and password that it may hold."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def require_server() -> None:
    """Raise an error in plain words unless the configured server answers and accepts the credentials."""
    from prefect.client.orchestration import get_client
    from prefect.exceptions import PrefectHTTPStatusError
    from prefect.settings import get_current_settings

    url = public(get_current_settings().api.url or "")
    with get_client(sync_client=True) as client:
        try:
            if error := client.api_healthcheck():
                raise error
            client.read_flows(limit=1)
        except PrefectHTTPStatusError as error:
            raise SluiceError(
                f"The Prefect server at {url} answered {error.response.status_code}. "
                "Check PREFECT_API_URL and PREFECT_API_AUTH_STRING."
            ) from error
        except Exception as error:
            raise SluiceError(
                f"No Prefect server answers at {url}. Start it, or unset PREFECT_API_URL (in the environment "
                "or the Prefect profile) to use a temporary one."
            ) from error


@contextmanager
def terminal_shows(keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """Filter the logs of runs on the terminal. The server still gets all of them, with their tracebacks."""
    from prefect.logging.handlers import PrefectConsoleHandler

    def passes(record: logging.LogRecord) -> bool:
        of_a_run = record.name.startswith(("prefect.flow_runs", "prefect.task_run", "prefect.engine"))
        return not of_a_run or (not record.exc_info and keep(record))

    handlers = [each for each in logging.getLogger().handlers if isinstance(each, PrefectConsoleHandler)]
    for handler in handlers:
        handler.addFilter(passes)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(passes)
