"""A Prefect server in a child process that ends with its parent, however the parent ends."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from sluice.errors import SluiceError

PREFECT_APP = "prefect.server.api.server:create_app"

_START_SECONDS = 600
_STOP_SECONDS = 30


class Child:
    """A module's `main`, in a process of its own.

    Its standard input closes when this process ends: see `end_with_parent`.
    """

    def __init__(
        self, module: str, *arguments: str, env: Mapping[str, str], log: IO[bytes] | None = None
    ) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {module}; {module}.main()", *arguments],
            env={**os.environ, **env},
            stdin=subprocess.PIPE,
            stdout=log or sys.__stderr__,
            stderr=log,
            start_new_session=True,  # Ctrl-C reaches the parent alone, which stops its children in order.
        )

    def stop(self) -> None:
        try:
            self.process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def end_with_parent() -> None:
    """In a `Child`: receive SIGTERM once the parent has closed the pipe, or has died."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


class Server:
    """Keeps its runs in the database of the user's Prefect profile, and its log in Prefect's home."""

    def __init__(self, host: str, port: int, env: Mapping[str, str], app: str = PREFECT_APP) -> None:
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
        self.api_url = f"{self.url}/api"
        self._arguments = (app, host, str(port))
        self._env = env
        self._child: Child | None = None
        self._stopped = False
        self._lock = threading.Lock()

    def start(self) -> None:
        """Start the server, and return once it answers."""
        from filelock import FileLock
        from prefect.settings import get_current_settings

        settings = get_current_settings()
        configured = settings.to_environment_variables(exclude_unset=True)
        defaults = {
            # With Prefect's default of *, any web page could reach a server on loopback through the browser.
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": self.url,
            # A lease kept in memory is lost with its server, and its GPU slot would never be given back.
            "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        }
        env = defaults | configured | {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", **self._env}
        settings.home.mkdir(parents=True, exist_ok=True)
        path = settings.home / "sluice-server.log"
        # Two servers that start at once would both migrate the database.
        with FileLock(settings.home / "sluice-server.lock"), path.open("ab") as log:
            with self._lock:
                if self._stopped:
                    return
                self._child = Child("sluice.flows.server", *self._arguments, env=env, log=log)
            self._await_health(path)

    def _await_health(self, log: Path) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + _START_SECONDS
        while self.running and time.monotonic() < deadline:
            try:
                direct.open(f"{self.api_url}/health", timeout=10).close()
                return
            except OSError:
                time.sleep(0.2)
        raise SluiceError(f"The Prefect server did not start. Its log is {log}.")

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.process.poll() is None

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        if self._child:
            self._child.stop()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def main() -> None:
    import uvicorn

    app, host, port = sys.argv[1:]
    end_with_parent()
    uvicorn.run(
        app,
        factory=True,
        host=host,
        port=int(port),
        log_level="warning",
        timeout_graceful_shutdown=3,
    )
