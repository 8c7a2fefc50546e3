"""What `sluice serve` keeps running: a server, a worker, and the watch on the inbox."""

import ipaddress
import logging
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from prefect.client.orchestration import get_client
from prefect.settings import get_current_settings

from sluice.deployments.definitions import deploy, require_pool, sweep_schedule
from sluice.deployments.notifications import listening
from sluice.deployments.watcher import Watcher
from sluice.errors import InputError, SluiceError
from sluice.flows.backlog import watched
from sluice.flows.server import Child, Server
from sluice.flows.session import public, reporting_to, require_server
from sluice.progress import track
from sluice.settings import Settings

_RESTART_SECONDS = 5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Addresses:
    ui: str
    api: str
    inboxes: list[str]
    notifications: str | None


def serve(settings: Settings, ready: Callable[[Addresses], None], *, worker: bool, apply: bool) -> None:
    """Run until KeyboardInterrupt, which stops the runs, then the worker, then the server."""
    own_server = not get_current_settings().api.url
    _check(settings, own_server)
    env = {"SLUICE_STORE": settings.store}
    if "dataset" in settings.model_fields_set:
        env["SLUICE_DATASET"] = settings.dataset

    with ExitStack() as stack:
        server = ui = None
        if own_server:
            # With a relative address the UI reaches the API under whatever name the browser used.
            server_env = env | {
                "PREFECT_SERVER_UI_API_URL": "/api",
                "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            }
            server = Server(settings.host, settings.port, server_env, "sluice.deployments.reports:create_app")
            stack.callback(server.stop)
            with track("Starting the Prefect server"):
                server.start()
            stack.enter_context(reporting_to(server))
            everywhere = settings.host in ("0.0.0.0", "::")
            ui = f"http://{socket.gethostname()}:{settings.port}" if everywhere else server.url
            env["SLUICE_REPORT_URL"] = settings.report_url or f"{ui}/reports"
        require_server()
        require_pool(settings.work_pool, create=worker)
        if apply:
            deploy(settings)

        prefect = get_current_settings()
        keeper = _Keeper(
            {"PREFECT_WORKER_QUERY_SECONDS": "2"} | prefect.to_environment_variables(exclude_unset=True) | env
        )
        stack.callback(keeper.stop)
        if worker:
            with track("Starting the worker"):
                keeper.start(settings.work_pool)
        watcher = Watcher(settings)
        notifications = None
        if settings.notify_port:
            token = settings.notify_token.get_secret_value() if settings.notify_token else None
            stack.enter_context(listening(settings.host, settings.notify_port, token, watcher.notified))
            notifications = f"http://{settings.host}:{settings.notify_port}/"
        ui = ui or public(prefect.ui_url or "")
        inboxes = [inbox.url for inbox in watched(settings)]
        ready(Addresses(ui, public(prefect.api.url or ""), inboxes, notifications))

        next_poll = 0.0  # Even without polling, look once for what arrived while nothing was listening.
        while server is None or server.running:
            if worker:
                keeper.keep_alive()
            if time.monotonic() >= next_poll:
                _poll(watcher)
                next_poll = time.monotonic() + (settings.poll_seconds or float("inf"))
            time.sleep(0.25)
        raise SluiceError(f"The Prefect server has stopped. Its log is in {prefect.home}.")


class _Keeper:
    """Starts the worker, and starts it again when it dies."""

    def __init__(self, env: dict[str, str]) -> None:
        self._env = env
        self._name = f"sluice-{socket.gethostname()}-{secrets.token_hex(3)}"
        self._worker: Child | None = None
        self._next_start = 0.0

    def start(self, pool: str) -> None:
        """Return once the worker has its imports done and has reported to the server."""
        self.keep_alive()
        with get_client(sync_client=True) as client:
            while all(each.name != self._name for each in client.read_workers_for_work_pool(pool)):
                if not self._alive:
                    raise SluiceError("The worker did not start. Its error is above.")
                time.sleep(0.5)

    @property
    def _alive(self) -> bool:
        return self._worker is not None and self._worker.process.poll() is None

    def keep_alive(self) -> None:
        if self._alive or time.monotonic() < self._next_start:
            return
        if self._worker:
            logger.warning("The worker ended with %s. Starting another.", self._worker.process.returncode)
            self._worker.stop()
        self._worker = Child("sluice.deployments.worker", self._name, env=self._env)
        self._next_start = time.monotonic() + _RESTART_SECONDS

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()


def _poll(watcher: Watcher) -> None:
    try:
        watcher.poll()
    except Exception as error:  # The store or the server may be back by the next poll.
        cause = error if isinstance(error, SluiceError) else type(error).__name__
        logger.warning("Cannot poll the inbox, and will try again: %s", cause)


def _check(settings: Settings, own_server: bool) -> None:
    """Refuse what cannot work or would be open to the network, before anything starts."""
    sweep_schedule(settings)
    ports = [settings.port] if own_server else []
    ports += [settings.notify_port] if settings.notify_port else []
    if ports and not _is_loopback(settings.host):
        secret = get_current_settings().server.api.auth_string
        if own_server and not (secret and secret.get_secret_value()):
            raise InputError(
                f"Whoever can reach a Prefect server can run code on its workers. To listen on {settings.host}, "
                "set PREFECT_SERVER_API_AUTH_STRING to user:password."
            )
        if settings.notify_port and not settings.notify_token:
            raise InputError(f"To take notifications on {settings.host}, set SLUICE_NOTIFY_TOKEN.")
    if len(set(ports)) < len(ports):
        raise InputError("port and notify_port must differ.")
    for port in ports:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        try:
            socket.create_server((settings.host, port), family=family).close()
        except OSError as error:
            raise InputError(
                f"Cannot listen on {settings.host}:{port}: {error.strerror}. Choose another port or, to join "
                "a Prefect server that is running there, set PREFECT_API_URL."
            ) from error


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
