"""A failing server or disk makes a clear error, at most one version, and no damage."""

import errno
import os
import traceback

import pytest
from support.cli import sluice
from support.faulty_s3 import faulty_s3
from support.versions import Versions

from sluice.errors import InputError
from sluice.stages.promote import earlier_outcome
from sluice.store import s3
from sluice.store.errors import CommitUnknown, StoreError, UnsupportedStore
from sluice.store.objects import open_store

POINTER = "current.json"


@pytest.fixture
def proxy(s3_url, s3_endpoint, monkeypatch):
    with faulty_s3(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
        monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
        yield proxy


@pytest.fixture
def remote(proxy, s3_url):
    return Versions(f"{s3_url}/store").init()


def test_passing_errors_are_retried(remote, proxy):
    proxy.fail((503, "SlowDown"), "PUT", "objects")
    proxy.fail((500, "InternalError"), "GET", POINTER)
    proxy.fail("cut body", "GET", "manifests", times=2)
    proxy.fail((409, "ConditionalRequestConflict"), "PUT", POINTER)
    assert remote.promote("a").version == 2
    assert not proxy.faults
    remote.assert_sound()


@pytest.mark.parametrize(
    ("fault", "path", "message"),
    [
        ((500, "InternalError"), "manifests", "answered InternalError"),
        ((403, "AccessDenied"), "objects", "bucket's policy"),
        ((507, "XMinioStorageFull"), "objects", "no room left"),
        ((500, "InternalError"), POINTER, "may or may not"),
    ],
)
def test_a_lasting_error_makes_no_version(remote, proxy, fault, path, message):
    proxy.fail(fault, "PUT", path, times=20)
    with pytest.raises(StoreError, match=message):
        remote.promote("a")
    proxy.faults.clear()
    assert remote.dataset.current().version == 1
    remote.assert_sound()
    assert remote.promote("a").version == 2


def test_a_server_that_hangs_times_out(remote, proxy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(s3, "READ_SECONDS", 0.2)
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        proxy.fail("hang", "GET", POINTER)
        with pytest.raises(StoreError, match="did not answer in time"):
            remote.dataset.current()
    remote.assert_sound()


@pytest.mark.parametrize("replies_lost", [1, 2])
def test_a_swap_that_loses_its_reply_is_found_to_have_landed(remote, proxy, replies_lost):
    proxy.fail("lose reply", "PUT", POINTER, times=replies_lost)
    assert remote.promote("a").version == remote.dataset.current().version == 2
    assert not proxy.faults
    remote.assert_sound()


def test_a_landed_swap_is_found_under_a_later_version(remote, proxy):
    proxy.fail("lose reply", "PUT", POINTER, meanwhile=lambda: remote.promote("b"))
    assert remote.promote("a").version == 2
    assert remote.names() == ["trusted", "a", "b"]
    remote.assert_sound()


def test_a_swap_that_cannot_be_confirmed_is_unknown_until_the_next_run(remote, proxy):
    def go_down():
        proxy.fail((503, "ServiceUnavailable"), "GET", POINTER, times=20)

    proxy.fail("lose reply", "PUT", POINTER, meanwhile=go_down)
    with pytest.raises(CommitUnknown):
        remote.promote("a")
    proxy.faults.clear()
    assert earlier_outcome(remote.run(), remote.batch("a")).decision == "unchanged"
    remote.assert_sound()


@pytest.mark.parametrize("ignored", [["IfMatch"], ["IfNoneMatch"], ["IfMatch", "IfNoneMatch"]])
def test_a_server_that_ignores_conditions_is_refused(remote, ignored):
    def forget(params, **_):
        for condition in ignored:
            params.pop(condition, None)

    # The client is this test's own, because its endpoint is.
    s3.s3_client().meta.events.register("provide-client-params.s3.PutObject", forget)
    moved = Versions(f"{remote.location}/")  # not yet probed, like a store that was copied here
    try:
        with pytest.raises(UnsupportedStore, match="conditional writes"):
            moved.promote("a")
        with pytest.raises(UnsupportedStore, match="conditional writes"):
            Versions(f"{remote.location}-new").dataset.require_new()
    finally:
        s3._client.cache_clear()
    assert remote.dataset.current().version == 1
    remote.assert_sound()


def test_a_missing_bucket_is_named(s3_url):
    with pytest.raises(InputError, match="bucket does not exist"):
        open_store(f"{s3_url}-absent").get("key")


def test_errors_hold_no_secret(remote, proxy, monkeypatch):
    secrets = [f"{name}-hunter2" for name in ("key", "token", "password")]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secrets[0])
    monkeypatch.setenv("AWS_SESSION_TOKEN", secrets[1])
    for endpoint in (proxy.url.replace("//", f"//user:{secrets[2]}@"), f"user:{secrets[2]}@127.0.0.1"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        proxy.fail("lose reply", "GET", times=4)
        with pytest.raises((StoreError, InputError)) as caught:
            remote.dataset.current()
        result = sluice("status", "--store", remote.location, "--json")
        assert result.exit_code != 0
        assert "hunter2" not in "".join(traceback.format_exception(caught.value)) + result.output


def test_a_disk_that_fills_at_any_write_leaves_a_sound_store(local, monkeypatch):
    fsync, failures = os.fsync, 0

    def fill(descriptor):
        nonlocal room
        room -= 1
        if room < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    while local.dataset.current().version == 1:
        room = failures
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fill)
            with pytest.raises(StoreError, match="disk is full"):
                local.promote("a")
        failures += 1
        local.assert_sound()
        assert list(local.store.list("tmp/")) == []
    assert failures > 10
    assert earlier_outcome(local.run(), local.batch("a")).decision == "unchanged"
