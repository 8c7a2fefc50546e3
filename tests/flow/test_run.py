"""`sluice run`, against a real Prefect server."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

from flow.harness import PATIENCE, assert_verifies, batch, dataset, eventually, run, verdicts, webhook
from support.data import digits, write_parquet

from sluice.flows.server import free_port

STAGES = [
    *("ingest", "ingest-suite", "detect", "wash", "sanitize"),
    *("fine-tune", "evaluate", "gate-suite", "promote", "report"),
]


def assert_complete(result):
    assert 0 <= result["accuracy_before"] <= 1 and 0 <= result["accuracy_after"] <= 1
    assert sum(result["counts"].values()) == result["batch"]["images"]
    assert Path(result["verdicts"]).is_file() and Path(result["report"]).is_file()


def test_a_batch_is_tried_then_promoted_then_unchanged(api, store, tmp_path):
    path = batch(tmp_path, 0, flipped=4)
    results = [run(path, store, "--dry-run"), run(path, store), run(path, store)]
    assert [(each.exit_code, each.json["decision"], each.json["version"]) for each in results] == [
        (0, "would-promote", 1),
        (0, "promoted", 2),
        (0, "unchanged", 2),
    ]
    for each in results:
        assert_complete(each.json)
    assert results[0].json["counts"] == results[1].json["counts"]
    assert_verifies(store)

    assert api.states("default/batch-0.parquet") == ["WouldPromote", "Promoted", "Unchanged"]
    promoted = api.flow_runs("default/batch-0.parquet")[1]
    eventually(lambda: [each["name"] for each in api.of_run("task_runs", promoted)] == STAGES, "the stages")
    artifacts = {each["key"]: each["data"] for each in api.of_run("artifacts", promoted)}
    assert artifacts["progress"] == 100
    assert "Promoted as version 2" in artifacts["summary"]
    assert "data:image/jpeg;base64," in artifacts["summary"]
    assert results[1].json["run"] in artifacts["summary"]


def test_a_blocked_batch_tells_the_webhook_and_leaks_no_secret(api, s3_store, tmp_path, monkeypatch):
    path = batch(tmp_path, 1, flipped=30)
    with webhook(refusals=1) as (url, received):
        monkeypatch.setenv("SLUICE_WEBHOOK_URL", url)
        monkeypatch.setenv("SLUICE_NOTIFY_TOKEN", "notify-secret")
        assert run(path, s3_store, "--dry-run").exit_code == 3
        assert received == []
        first, again = run(path, s3_store), run(path, s3_store)
    assert (first.exit_code, again.exit_code) == (3, 3)
    assert (first.json["decision"], first.json["version"]) == ("blocked", 1)
    assert again.json["run"] == first.json["run"]
    assert first.json["accuracy_after"] is not None
    assert len(verdicts(s3_store, first.json["run"])) == 30

    alarms = [f"sluice.alarm.{alarm['kind']}" for alarm in first.json["alarms"]]
    assert alarms
    assert [each["event"] for each in received] == ["sluice.batch.blocked", *alarms, "sluice.batch.blocked"]
    sent = {each["id"] for each in received}
    eventually(lambda: sent <= {each["id"] for each in api.events("sluice.")}, "the events")
    flow_runs = api.flow_runs("default/batch-1.parquet")
    assert {(each["state"]["name"], each["state"]["type"]) for each in flow_runs} == {
        ("Blocked", "COMPLETED")
    }

    known = [flow_runs, api.events("sluice."), api.events("prefect.")]
    known += [api.of_run(kind, each) for each in flow_runs for kind in ("task_runs", "artifacts", "logs")]
    store = dataset(s3_store).store
    texts = [json.dumps(known).encode(), (first.output + again.output).encode()]
    texts += [store.get(entry.key) for entry in store.list("datasets/")]
    for secret in ("webhook-secret", "notify-secret", os.environ["AWS_SECRET_ACCESS_KEY"]):
        assert not any(secret.encode() in text for text in texts)


def test_a_dead_webhook_is_a_warning_without_its_address(api, store, tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_WEBHOOK_URL", f"http://127.0.0.1:{free_port()}/webhook-secret")
    pixels, labels = digits(1000, 1004)
    result = run(write_parquet(tmp_path / "b.parquet", [b"a", b"b", b"c", pixels[3]], labels), store)
    assert (result.exit_code, result.json["counts"]["rejected"]) == (3, 3)
    assert "unreadable" in result.json["reason"]
    assert_complete(result.json)
    assert "webhook did not take" in result.stderr
    assert "webhook-secret" not in result.output


def test_a_batch_of_duplicates_makes_no_version(api, store, tmp_path):
    result = run(write_parquet(tmp_path / "copies.parquet", *digits(0, 20)), store)
    assert (result.exit_code, result.json["decision"], result.json["version"]) == (0, "unchanged", 1)
    assert result.json["counts"]["duplicate"] == 20
    assert_complete(result.json)


def crash_a_detector():
    mock.patch("sluice.stages.detect.detect", side_effect=RuntimeError("a detector broke")).start()


def test_a_crash_promotes_nothing_and_is_not_a_block(api, store, tmp_path):
    result = run(batch(tmp_path, 2), store, fault=crash_a_detector)
    assert result.exit_code == 1
    assert "a detector broke" in result.stderr and "Traceback" not in result.stderr
    assert dataset(store).current().version == 1
    assert api.states("default/batch-2.parquet") == ["Failed"]


def test_bad_input_and_a_missing_server_are_told_in_a_line(api, store, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    results = [run(tmp_path / "nowhere", store), run(tmp_path / "empty", store)]
    monkeypatch.setenv("PREFECT_API_URL", f"http://user:url-secret@127.0.0.1:{free_port()}/api")
    results.append(run(batch(tmp_path, 2), store))
    assert [each.exit_code for each in results] == [2, 2, 1]
    assert "No Prefect server answers" in results[2].stderr and "url-secret" not in results[2].output
    for each in results:
        assert "error" in each.json
        assert "Traceback" not in each.stderr


def test_without_a_server_a_temporary_one_records_every_task(store, tmp_path):
    home = tmp_path / "prefect"
    command = [sys.executable, "-m", "sluice", "run", batch(tmp_path, 3), "--store", store, "--json"]
    env = os.environ | {"PREFECT_HOME": str(home)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["decision"] == "promoted"
    with closing(sqlite3.connect(home / "prefect.db")) as database:
        tasks = database.execute("select name, state_name from task_run order by start_time").fetchall()
    assert tasks == [(name, "Completed") for name in STAGES]


def test_the_server_of_the_users_profile_is_used(api, store, tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL")
    profiles = tmp_path / "profiles.toml"
    profiles.write_text(f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{api.url}"\n')
    monkeypatch.setenv("PREFECT_PROFILES_PATH", str(profiles))
    assert run(batch(tmp_path, 4), store, "--dry-run").exit_code == 0
    assert api.states("default/batch-4.parquet") == ["WouldPromote"]
