"""The arrangement of infra/compose.yaml as processes: PostgreSQL, a Prefect server, MinIO and two workers."""

import json
import os
import sys
from collections import Counter
from contextlib import ExitStack

import pytest
from flow.harness import BATCH, Api, assert_verifies, batch, dataset, eventually, verdicts
from flow.stack import answers, minio, postgres, running, serving

from sluice.flows.server import free_port
from sluice.stages.inbox import Inbox

BATCHES = 20
ALL_WRONG = {4, 11, 17}
PARTLY_WRONG = {1, 6, 9, 14, 19}

pytestmark = pytest.mark.soak


@pytest.fixture
def stack(template_store, tmp_path, monkeypatch):
    with ExitStack() as stack:
        bucket = stack.enter_context(minio(tmp_path))
        bucket.load(template_store)
        for name, value in bucket.env("worker").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))

        secrets, port = bucket.secrets, free_port()
        auth = ("admin", secrets["PREFECT_PASSWORD"])
        api = Api(f"http://127.0.0.1:{port}/api", auth)
        database = stack.enter_context(postgres(tmp_path / "postgres.log", secrets["POSTGRES_PASSWORD"]))
        env = os.environ | {
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": database,
            "PREFECT_SERVER_API_AUTH_STRING": ":".join(auth),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        }
        command = [
            sys.executable,
            "-m",
            "prefect",
            "server",
            "start",
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        server = stack.enter_context(running(command, tmp_path / "server.log", env=env))
        eventually(lambda: answers(server, f"{api.url}/health"), "the Prefect server")

        env = {
            "PREFECT_API_URL": api.url,
            "PREFECT_API_AUTH_STRING": ":".join(auth),
            "SLUICE_STORE": "s3://sluice",
            "SLUICE_NOTIFY_TOKEN": secrets["NOTIFY_TOKEN"],
        }
        notified = {"SLUICE_NOTIFY_PORT": str(bucket.notify_port)}
        serves = [
            stack.enter_context(serving(tmp_path / f"serve-{number}.log", env | more))
            for number, more in enumerate((notified, {}))
        ]
        yield bucket, api, serves


def test_twenty_batches_each_get_one_decision_though_the_worker_is_killed_twice(stack, tmp_path):
    bucket, api, serves = stack
    target = dataset("s3://sluice")
    inbox = Inbox(target)
    for number in range(BATCHES):
        flipped = BATCH if number in ALL_WRONG else 5 * (number in PARTLY_WRONG)
        bucket.drop(f"b{number}", batch(tmp_path, number, flipped=flipped))

    def count(*statuses):
        return sum(each.status in statuses for each in inbox.arrivals())

    def both_busy():
        return sum(each.status == "running" and not each.ready for each in inbox.arrivals()) >= 2

    for serve, after in zip(serves, (2, 10), strict=True):
        eventually(lambda after=after: count("promoted", "blocked") >= after and both_busy(), "work", 1800)
        serve.kill_worker()
    eventually(lambda: count("waiting", "running") == 0, "every batch to be settled", 3600)

    arrivals = {int(each.batch[1:]): each for each in inbox.arrivals()}
    expected = {number: "blocked" if number in ALL_WRONG else "promoted" for number in range(BATCHES)}
    assert {number: each.status for number, each in arrivals.items()} == expected
    assert any(each.failures for each in arrivals.values()), "no kill hit a run"

    current, added = target.current(), 0
    promoted = [each for each in arrivals.values() if each.status == "promoted"]
    assert current.version == 1 + len(promoted)
    joined = Counter(segment.name for segment in current.segments if segment.kind == "batch")
    assert joined == Counter(each.batch for each in promoted)
    for each in arrivals.values():
        rows = verdicts("s3://sluice", each.decided_by).to_pydict()
        assert rows["row"] == list(range(BATCH))
        added += sum(action in ("kept", "washed") for action in rows["action"]) * (each in promoted)
    assert current.images == target.version(1).images + added
    assert_verifies("s3://sluice")

    def flow_runs():
        return [run for each in arrivals.values() for run in api.flow_runs(f"default/{each.batch}")]

    eventually(lambda: all(run["state"]["type"] != "RUNNING" for run in flow_runs()), "the dead runs to end")
    texts = [json.dumps([run, api.of_run("logs", run)]) for run in flow_runs()]
    texts += [serve.log.read_text() for serve in serves]
    assert not any(secret in text for secret in bucket.secrets.values() for text in texts)
