"""A batch as people send it goes through `run` and the inbox like its clean twin."""

import os
from pathlib import Path

import pytest
from flow.harness import Forked, dataset, run, verdicts
from support.batches import untidy, write_archive
from support.data import digits, write_files

import sluice
from sluice.stages.inbox import Inbox

pytestmark = pytest.mark.usefixtures("api")


def assert_promoted_as_screened(store, run_id, pixels, labels):
    rows = verdicts(store, run_id).to_pylist()
    assert [row["label"] for row in rows[:-1]] == labels
    assert (rows[-1]["source"], rows[-1]["action"]) == ("images/empty.png", "rejected")
    loaded = sluice.load(store)
    added = [loaded[index][0].tobytes() for index in range(len(sluice.load(store, 1)), len(loaded))]
    kept = [pixels[row["row"]].tobytes() for row in rows if row["action"] == "kept"]
    assert len(kept) > 25 and set(kept) <= set(added)


def test_run(store, tmp_path):
    pixels, labels = digits(900, 930)
    result = run(write_files(tmp_path / "b", untidy(pixels, labels) | {"w/images/empty.png": b""}), store)
    assert result.exit_code == 0, result.output
    assert_promoted_as_screened(store, dataset(store).current().run_id, pixels, labels)


def take_arrival(store):
    from sluice.flows.inbox import arrival

    os.environ["SLUICE_STORE"] = store
    arrival("default", "delivery é")


def test_an_archive_in_the_inbox(store):
    pixels, labels = digits(900, 930)
    folder = write_files(Path(store, "inbox/default/delivery é"), {"_SUCCESS": b"", ".DS_Store": b"\0"})
    write_archive(folder / "b.zip", untidy(pixels, labels) | {"w/images/empty.png": b""})
    result = Forked(take_arrival, store).result()
    arrived = Inbox(dataset(store)).find("delivery é")
    assert arrived.status == "promoted", result.output
    assert_promoted_as_screened(store, arrived.decided_by, pixels, labels)
