"""Real processes for the tests of flows: commands, batches, and a webhook's receiver."""

import json
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from support.cli import Result
from support.data import digits, write_parquet

from sluice.deployments.worker import PRELOAD
from sluice.store.dataset import Dataset
from sluice.store.tables import read_table

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 600
BATCH = 30

# A fork has torch, Prefect and Great Expectations imported already, which is most of a small run's time.
_processes = multiprocessing.get_context("forkserver")


class Forked:
    """Calls `target(*args)` in a process of its own, with this one's environment and working folder."""

    def __init__(self, target, *args):
        _processes.set_forkserver_preload([*PRELOAD, "sluice.cli.app", "pytest", "httpx"])
        self._folder = tempfile.TemporaryDirectory()
        self.process = _processes.Process(
            target=_enter, args=(dict(os.environ), self._folder.name, pickle.dumps((target, args)))
        )
        self.process.start()

    def result(self):
        self.process.join(PATIENCE)
        self.process.kill()
        with self._folder as folder:
            return Result(self.process.exitcode, *(Path(folder, name).read_text() for name in ("1", "2")))


def _enter(env, folder, call):
    from prefect.context import SettingsContext, get_settings_context
    from prefect.settings import Settings

    os.environ.clear()
    os.environ.update(env)
    for stream in (1, 2):
        os.dup2(os.open(f"{folder}/{stream}", os.O_WRONLY | os.O_CREAT), stream)
    with SettingsContext(profile=get_settings_context().profile, settings=Settings()):
        sys.path.append(str(ROOT))  # pytest names the modules of tests from here.
        target, args = pickle.loads(call)
        target(*args)


def _command(arguments, fault):
    from sluice.cli.app import main

    if fault:
        fault()
    sys.argv = ["sluice", *arguments]
    main()


def start(*arguments, fault=None):
    """Start a `sluice` command. `fault` is called in its process first."""
    return Forked(_command, [str(each) for each in arguments], fault)


def run(batch, store, *options, fault=None):
    return start("run", batch, "--store", store, "--json", *options, fault=fault).result()


def batch(folder, number, *, flipped=0):
    """Write one of 29 batches that share no image with each other or the template store."""
    pixels, labels = digits(900 + number * BATCH, 900 + (number + 1) * BATCH)
    labels[:flipped] = [str((int(label) + 1 + row % 8) % 10) for row, label in enumerate(labels[:flipped])]
    return write_parquet(Path(folder) / f"batch-{number}.parquet", pixels, labels)


def dataset(store):
    return Dataset.open(str(store), "default")


def verdicts(store, run_id):
    from sluice.stages.run import Outcome

    target = dataset(store)
    outcome = target.store.read_record(target.run_key(run_id, "outcome.json"), Outcome)
    return read_table(target.store, outcome.screening.verdicts)


def assert_verifies(store):
    result = start("verify", "--store", store).result()
    assert result.exit_code == 0, result.output


def eventually(condition, what, seconds=PATIENCE):
    """Return the first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.5)
    return value


class Api:
    """A Prefect server as its UI sees it."""

    def __init__(self, url, auth=None):
        self.url = url
        self._auth = auth

    def request(self, method, path, **body):
        response = httpx.request(method, f"{self.url}{path}", json=body, auth=self._auth, timeout=PATIENCE)
        return response.raise_for_status().json() if response.content else response.raise_for_status()

    def post(self, path, **body):
        return self.request("POST", path, **body)

    def flow_runs(self, name):
        return self.post("/flow_runs/filter", flow_runs={"name": {"any_": [name]}}, sort="START_TIME_ASC")

    def states(self, name):
        return [each["state"]["name"] for each in self.flow_runs(name)]

    def of_run(self, kind, flow_run):
        """Return a flow run's `task_runs`, `artifacts` or `logs`."""
        found = self.post(f"/{kind}/filter", **{kind: {"flow_run_id": {"any_": [flow_run["id"]]}}})
        return sorted(found, key=lambda each: each.get("start_time") or each["created"])

    def events(self, prefix):
        return self.post("/events/filter", filter={"event": {"prefix": [prefix]}})["events"]


@contextmanager
def webhook(refusals=0):
    """Yield a URL with a secret in it, and the list of what is posted there after `refusals` errors."""
    received, statuses = [], [500] * refusals

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not statuses:
                received.append(body)
            self.send_response(statuses.pop() if statuses else 200)
            self.end_headers()

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hooks/webhook-secret", received
        finally:
            server.shutdown()
