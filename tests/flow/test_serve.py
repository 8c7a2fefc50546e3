"""One `sluice serve` with its own server, on a local store. The tests share it, and the last one stops it."""

import shutil
import signal
import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import httpx
import numpy as np
import psutil
import pytest
from flow.harness import PATIENCE, Api, assert_verifies, batch, dataset, eventually, start, webhook
from flow.stack import require, serving
from support.data import digits, write_files, write_parquet

from sluice.flows.server import free_port
from sluice.stages.inbox import Inbox

AUTH = ("admin", "server-secret")
HOSTILE = "<img src=x onerror=alert(1)> **b** | é.png"


@pytest.fixture(scope="module")
def served(template_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    store = str(shutil.copytree(template_store, folder / "store"))
    with webhook() as (url, received):
        env = {
            "PREFECT_HOME": str(folder / "prefect"),
            "PREFECT_SERVER_API_AUTH_STRING": ":".join(AUTH),
            "SLUICE_WEBHOOK_URL": url,
            "SLUICE_SWEEP_CRON": "0 0 1 1 *",
        }
        with serving(folder / "serve.log", env, "--store", store, "--port", str(free_port())) as serve:
            api = Api(serve.addresses["api"], AUTH)
            yield SimpleNamespace(
                serve=serve, api=api, store=store, inbox=Inbox(dataset(store)), posted=received
            )


def folder(served, name):
    return Path(served.serve.addresses["inboxes"][0], name)


def ends(served, name):
    """Return the states of a batch's runs, once it is settled and they have all ended."""
    eventually(lambda: (found := served.inbox.find(name)) and found.settled, f"{name} to be settled")

    def ended():
        runs = served.api.flow_runs(f"default/{name}")
        return all(run["state"]["type"] not in ("PENDING", "RUNNING") for run in runs) and runs

    return [run["state"]["name"] for run in eventually(ended, f"the runs of {name}")]


def test_arrivals_are_decided_and_a_bad_or_unfinished_one_holds_up_nothing(served):
    batch(folder(served, "unfinished"), 11)
    write_files(folder(served, "broken"), {"notes.parquet": "not Parquet", "_SUCCESS": ""})
    batch(folder(served, "all wrong"), 12, flipped=30)
    batch(folder(served, "{{ 7*7 }} <é>"), 13, flipped=4)
    for name in ("all wrong", "{{ 7*7 }} <é>"):
        (folder(served, name) / "_SUCCESS").touch()

    assert ends(served, "broken") == ["SetAside"]
    assert ends(served, "all wrong") == ["Blocked"]
    assert ends(served, "{{ 7*7 }} <é>") == ["Promoted"]
    assert served.api.states("default/unfinished") == []
    eventually(lambda: "Blocked" in served.serve.log.read_text(), "a line on the terminal")
    assert "notes.parquet" in served.inbox.find("broken").message
    told = {(each["event"], each["batch"]) for each in served.posted}
    assert {("sluice.batch.set-aside", "broken"), ("sluice.batch.blocked", "all wrong")} <= told
    assert_verifies(served.store)


def test_a_repeated_or_stray_event_changes_nothing(served):
    batch(folder(served, "twice"), 14)
    (folder(served, "twice") / "_SUCCESS").touch()
    assert ends(served, "twice") == ["Promoted"]
    version = dataset(served.store).current().version
    events = [
        {
            "id": str(uuid4()),
            "occurred": datetime.now(UTC).isoformat(),
            "event": "sluice.batch.arrived",
            "resource": {"prefect.resource.id": f"sluice.arrival.{name}", "sluice.work-pool": "sluice"},
            "payload": {"dataset": "default", "batch": name},
        }
        for name in ("twice", "absent")
    ]
    httpx.post(f"{served.api.url}/events", json=events, auth=AUTH, timeout=PATIENCE).raise_for_status()
    eventually(lambda: served.api.states("default/twice") == ["Promoted", "Skipped"], "the second run")
    eventually(lambda: served.api.states("default/absent") == ["Skipped"], "the stray run")
    assert dataset(served.store).current().version == version


def test_the_sweep_finds_a_batch_whose_event_was_lost(served):
    (trigger,) = served.api.post("/automations/filter")
    served.api.request("PATCH", f"/automations/{trigger['id']}", enabled=False)
    batch(folder(served, "missed"), 15)
    (folder(served, "missed") / "_SUCCESS").touch()
    sweep = served.api.request("GET", "/deployments/name/sluice-sweep/sluice")
    assert [each["schedule"]["cron"] for each in sweep["schedules"]] == ["0 0 1 1 *"]
    served.api.post(f"/deployments/{sweep['id']}/create_flow_run")
    try:
        assert ends(served, "missed") == ["Promoted"]
    finally:
        served.api.request("PATCH", f"/automations/{trigger['id']}", enabled=True)


def test_the_ui_shows_a_runs_stages_and_artifacts(served):
    require("chromium")
    from playwright.sync_api import sync_playwright

    pixels, labels = digits(1380, 1410)
    files = {
        f"{label}/{row}.png": image for row, (image, label) in enumerate(zip(pixels, labels, strict=True))
    }
    write_files(
        folder(served, "shown"), files | {f"unknown/{HOSTILE}": digits(1410, 1411)[0][0], "_SUCCESS": ""}
    )
    assert ends(served, "shown") == ["Promoted"]
    (run,) = served.api.flow_runs("default/shown")
    ui = served.serve.addresses["ui"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page(http_credentials=dict(zip(("username", "password"), AUTH, strict=True)))
        page.set_default_timeout(PATIENCE * 1000)
        page.route(lambda url: not url.startswith(ui), lambda route: route.abort())
        page.goto(f"{ui}/runs/flow-run/{run['id']}")
        page.locator("input[type=password]").fill(":".join(AUTH))
        page.keyboard.press("Enter")
        page.get_by_role("tab", name="Task Runs").click()
        for name in ("default/shown", "ingest", "sanitize", "fine-tune", "promote"):
            page.get_by_text(name, exact=True).first.wait_for()

        page.get_by_role("tab", name="Artifacts").click()
        page.locator("a[href*='artifacts/artifact']", has_text="Promoted as version").click()
        page.get_by_role("cell", name=HOSTILE).wait_for()
        thumbnail = page.locator("td img").first
        assert thumbnail.evaluate("image => image.decode().then(() => image.naturalWidth)") == 80
        assert page.locator("img[src=x]").count() == 0

        errors = []
        link = page.get_by_role("link", name="Open the report").get_attribute("href")
        page.on("pageerror", lambda error: errors.append(error))
        assert "sandbox" in page.goto(link).headers["content-security-policy"]
        assert "Promoted as version" in page.inner_text("body")
        assert errors == []


def test_only_loopback_and_only_with_the_password(served):
    listening = [
        connection.laddr.ip
        for process in (psutil.Process(served.serve.process.pid), *served.serve.descendants())
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}
    report = f"{served.serve.addresses['ui']}/reports/datasets/default/runs/none/report.html"
    assert httpx.post(f"{served.api.url}/flow_runs/filter").status_code == 401
    assert [httpx.get(report).status_code, httpx.get(report, auth=AUTH).status_code] == [401, 404]
    asked = {"Origin": "http://elsewhere.example", "Access-Control-Request-Method": "POST"}
    answer = httpx.options(f"{served.api.url}/deployments/", headers=asked)
    assert "access-control-allow-origin" not in answer.headers


def begin_long_run(served, name):
    """Return an arrival that will be running for many seconds: no image of it has been seen before."""
    rng = np.random.default_rng(len(name))
    write_parquet(
        folder(served, name) / "b.parquet", rng.integers(0, 256, (3000, 32, 32, 3), np.uint8), "1" * 3000
    )
    (folder(served, name) / "_SUCCESS").touch()
    eventually(lambda: served.inbox.find(name).status == "running", "the run")
    return served.inbox.find(name)


def test_a_run_that_is_cancelled_in_the_ui_is_not_tried_again(served):
    arrival = begin_long_run(served, "unwanted")
    served.api.post(f"/flow_runs/{arrival.flow_run}/set_state", state={"type": "CANCELLING"})
    eventually(lambda: served.api.states("default/unwanted") == ["Cancelled"], "the cancellation")
    assert served.inbox.find("unwanted").status == "set-aside"


def test_sigterm_in_a_run_stops_everything_and_gives_the_batch_back(served):
    begin_long_run(served, "cut short")
    descendants = served.serve.descendants()
    served.serve.process.send_signal(signal.SIGTERM)
    assert served.serve.process.wait(PATIENCE) == 0
    eventually(lambda: not any(map(alive, descendants)), "its processes to end", 60)
    left = served.inbox.find("cut short")
    assert (left.ready, left.failures) == (True, 0)
    log = served.serve.log.read_text()
    assert not any(text in log for text in ("Traceback", "webhook-secret", "server-secret")), log
    assert_verifies(served.store)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_serve_refuses_what_is_unsafe_or_cannot_work(store, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))

    def refusal(*options, store=store):
        result = start("serve", "--store", store, *options).result()
        assert result.exit_code == 2, result.output
        return result.stderr

    assert "PREFECT_SERVER_API_AUTH_STRING" in refusal("--host", "0.0.0.0")
    assert "sluice init" in refusal(store=tmp_path / "none")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in refusal("--port", taken.getsockname()[1])
    monkeypatch.setenv("SLUICE_SWEEP_CRON", "often")
    assert "sweep_cron" in refusal()
    monkeypatch.setenv("SLUICE_WEBHOOK_URL", "hooks.example/webhook-secret")
    assert "webhook_url" in (message := refusal()) and "webhook-secret" not in message
