"""Arrivals and their records, on both kinds of store."""

import json
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import quote_plus

import httpx
import pytest
from flow.harness import dataset, eventually
from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.deployments.notifications import listening, markers
from sluice.errors import InputError
from sluice.flows.server import free_port
from sluice.stages import inbox as module
from sluice.stages.inbox import Inbox, batch_name, inboxes


@pytest.fixture
def inbox(location):
    return Inbox(dataset(location))


def arrive(inbox, name="b", marker=b""):
    inbox.dataset.store.put(f"inbox/default/{name}/_SUCCESS", marker)
    return inbox.find(batch_name(name))


def outcome(decision, run_id):
    return SimpleNamespace(decision=decision, run_id=run_id, reason="Why.", version=2)


def test_a_half_uploaded_batch_waits(inbox):
    inbox.dataset.store.put("inbox/default/b/cat/1.png", b"x")
    inbox.dataset.store.put("inbox/default/b/cat/_SUCCESS", b"")
    assert inbox.batches() == ["b"]
    assert list(inbox.arrivals()) == []
    assert arrive(inbox).ready


def test_an_arrival_is_claimed_by_one_run_and_settled_once(inbox):
    seen = arrive(inbox)
    claim = inbox.claim(seen, "first", None, 3)
    assert inbox.claim(seen, "second", None, 3) is None
    assert inbox.settle(claim, outcome("blocked", "first")).status == "blocked"
    assert inbox.settle(claim, outcome("promoted", "first")).status == "blocked"
    assert inbox.claim(seen, "third", None, 3) is None


def test_a_dead_runs_claim_is_taken_over_and_its_promotion_is_credited(inbox, monkeypatch):
    monkeypatch.setattr(module, "LEASE", timedelta(0))
    seen = arrive(inbox)
    dead = inbox.claim(seen, "dead", None, 3)
    heir = inbox.claim(seen, "heir", None, 3)
    assert inbox.fail(dead, InputError("late"), 3) == heir
    settled = inbox.settle(heir, outcome("unchanged", "dead"))
    assert (settled.status, settled.decided_by, settled.failures) == ("promoted", "dead", 1)


def test_a_live_run_keeps_renewing_its_claim(inbox, monkeypatch):
    monkeypatch.setattr(module, "LEASE", timedelta(seconds=1))
    claim = inbox.claim(arrive(inbox), "run", None, 3)
    with inbox.holding(claim):
        eventually(lambda: inbox.find("b").due > claim.due, "a renewal")


def test_a_batch_that_keeps_killing_its_run_is_set_aside(inbox, monkeypatch):
    monkeypatch.setattr(module, "LEASE", timedelta(0))
    seen = arrive(inbox)
    claims = [inbox.claim(seen, f"run-{number}", None, 2) for number in range(3)]
    assert [claim.status for claim in claims] == ["running", "running", "set-aside"]
    assert "run-1 died" in claims[-1].message


def test_a_failure_waits_and_the_last_is_set_aside_with_its_error(inbox, monkeypatch):
    seen = arrive(inbox, "waits")
    assert not inbox.fail(inbox.claim(seen, "run", None, 2), OSError("no"), 2).ready
    monkeypatch.setattr(module, "RETRY_DELAY", timedelta(0))
    seen = arrive(inbox)
    left = [inbox.fail(inbox.claim(seen, name, None, 2), OSError(name), 2) for name in ("one", "two")]
    assert [(each.status, each.message) for each in left] == [
        ("waiting", "OSError: one"),
        ("set-aside", "OSError: two"),
    ]


def test_bad_input_is_set_aside_at_once_and_a_new_marker_tries_again(inbox):
    assert inbox.fail(inbox.claim(arrive(inbox), "run", None, 3), InputError("Empty."), 3).settled
    assert arrive(inbox, marker=b"again").ready


def test_a_stopped_run_costs_no_attempt(inbox):
    seen = arrive(inbox)
    inbox.release(inbox.claim(seen, "stopped", None, 1))
    assert inbox.claim(seen, "next", None, 1).status == "running"


@pytest.mark.parametrize("name", ["50% of {{ May }}", "été <b>", "a%2Fb", "tab\there", "1"])
def test_any_folder_name_arrives(inbox, name):
    arrival = arrive(inbox, name)
    assert list(inbox.arrivals()) == [arrival]
    assert inbox.source(arrival).endswith(f"/inbox/default/{name}/")


@pytest.mark.parametrize("name", ["..", "", "../../datasets", "a%2Fb"])
def test_a_parameter_cannot_name_a_place_outside_the_inbox(inbox, name):
    for key in (
        "inbox/_SUCCESS",
        "inbox/default/_SUCCESS",
        "datasets/_SUCCESS",
        "inbox/default/a/b/_SUCCESS",
    ):
        inbox.dataset.store.put(key, b"")
    assert inbox.find(name) is None


def test_a_link_is_no_way_out_of_the_inbox(tmp_path):
    inbox = Inbox(dataset(tmp_path / "store"))
    arrive(inbox)
    (tmp_path / "store/inbox/default/link").symlink_to(tmp_path / "store/inbox/default/b")
    with pytest.raises(InputError, match="is a link"):
        inbox.source(inbox.find("link"))


def test_only_datasets_that_exist_have_an_inbox(location):
    store = dataset(location).store
    for key in ("datasets/a/current.json", "datasets/b/current.json", "datasets/c/x", "inbox/d/b/_SUCCESS"):
        store.put(key, b"")
    assert [each.dataset.name for each in inboxes(location, None)] == ["a", "b"]
    assert [each.dataset.name for each in inboxes(location, "b")] == ["b"]


def notification(*keys):
    return json.dumps({"Records": [{"s3": {"object": {"key": quote_plus(key)}}} for key in keys]}).encode()


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(exclude_characters="/", codec="utf-8"), min_size=1))
def test_a_notification_names_the_same_batch_as_a_listing(name):
    body = notification(f"a/store/inbox/default/{name}/_SUCCESS", f"inbox/default/{name}/1.png")
    assert markers(body) == [("default", batch_name(name))]


def test_the_endpoint_takes_only_notifications_with_the_token():
    seen, port = [], free_port()
    body = notification("inbox/default/b/_SUCCESS")

    def post(content, token):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.post(f"http://127.0.0.1:{port}/", content=content, headers=headers).status_code

    with listening("127.0.0.1", port, "token", lambda *where: seen.append(where)):
        assert [post(body, "wrong"), post(b"[", "token"), post(b"[]", "token")] == [401, 400, 400]
        assert seen == []
        assert post(body, "token") == 200
    assert seen == [("default", "b")]
