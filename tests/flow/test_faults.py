"""Kills and races. The faults are patched in from here: the product has no hooks for them."""

import functools
import hashlib
import importlib
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
from flow.harness import BATCH, Forked, assert_verifies, batch, dataset, eventually, run, start, verdicts
from support.data import digits, write_folder

from sluice.store.errors import StoreError
from sluice.store.segments import read_members, segment_images


def die(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_in(module, function):
    """Die inside a stage: right after its first write or, if it writes nothing, as it ends."""
    from sluice.store.local import LocalStore

    stage, put = getattr(importlib.import_module(module), function), LocalStore.put

    def doomed(*args, **kwargs):
        with mock.patch.object(LocalStore, "put", lambda *args: die(put(*args))):
            die(stage(*args, **kwargs))

    mock.patch(f"{module}.{function}", doomed).start()


def kill_at(target):
    mock.patch(target, die).start()


def forbid_embedding():
    mock.patch("sluice.model.engine.Engine.embed", side_effect=AssertionError("embedded again")).start()


def test_a_run_killed_at_every_step_in_turn_makes_one_version(api, store, tmp_path):
    path = batch(tmp_path, 5, flipped=3)
    stages = [
        ("ingest", "ingest"),
        ("expectations", "check_ingest"),
        ("detect", "detect"),
        ("wash", "wash"),
        ("sanitize", "sanitize"),
        ("fine_tune", "fine_tune"),
        ("evaluate", "evaluate"),
        ("expectations", "check_gate"),
        ("promote", "promote"),
    ]
    before_the_swap = functools.partial(kill_at, "sluice.store.dataset.Dataset._swap")
    faults = [functools.partial(kill_in, f"sluice.stages.{module}", name) for module, name in stages]
    for fault in [*faults, before_the_swap]:
        result = run(path, store, fault=fault)
        assert result.exit_code == -signal.SIGKILL, (fault, result.output)
        assert dataset(store).current().version == 1
    assert list(Path(store).rglob("manifests/*.v2.json"))  # a manifest without a pointer
    assert_verifies(store)

    assert run(path, store, fault=resume_and_die_after_the_swap).exit_code == -signal.SIGKILL
    result = run(path, store).json
    assert (result["decision"], result["version"]) == ("unchanged", 2)
    assert [manifest.version for manifest in dataset(store).history()] == [2, 1]
    assert result["accuracy_after"] == dataset(store).current().model.accuracy
    assert Path(result["report"]).is_file()
    assert len(verdicts(store, result["run"])) == BATCH
    assert_verifies(store)


def resume_and_die_after_the_swap():
    forbid_embedding()
    kill_at("sluice.tasks.report.publish")


def fail_once():
    from sluice.stages import wash

    failures, original = [StoreError("The store timed out.")], wash.wash

    def flaky(*args, **kwargs):
        if failures:
            raise failures.pop()
        return original(*args, **kwargs)

    mock.patch.object(wash, "wash", flaky).start()


def test_a_stage_is_tried_again_after_an_error_of_the_store(api, store, tmp_path):
    assert run(batch(tmp_path, 20), store, fault=fail_once).json["decision"] == "promoted"


def pause_before(target, folder):
    """Say that the first call of `target` is reached, and wait there for a file named `go`."""
    module, _, name = target.rpartition(".")
    original = getattr(importlib.import_module(module), name)

    def paused(*args, **kwargs):
        (folder / f"reached-{os.getpid()}").touch()
        eventually((folder / "go").exists, "the test's word")
        return original(*args, **kwargs)

    mock.patch(target, paused).start()


def start_paused(target, folder, store, *batches):
    fault = functools.partial(pause_before, f"sluice.stages.{target}", folder)
    runs = [start("run", path, "--store", store, "--json", fault=fault) for path in batches]

    def all_reached():
        assert all(each.process.is_alive() for each in runs), [each.result() for each in runs]
        return len(list(folder.glob("reached-*"))) == len(runs)

    eventually(all_reached, target)
    return runs


def finish(folder, runs):
    (folder / "go").touch()
    results = [each.result() for each in runs]
    assert [each.exit_code for each in results] == [0] * len(runs), results
    return [each.json for each in results]


@pytest.mark.parametrize("kind", ["store", "s3_store"])
def test_three_runs_at_once_all_land(api, kind, request, tmp_path):
    if kind == "s3_store":
        request.getfixturevalue("minio_only")
    store = request.getfixturevalue(kind)
    batches = [batch(tmp_path, number) for number in (6, 7, 8)]
    results = finish(tmp_path, start_paused("promote.promote", tmp_path, store, *batches))
    assert sorted(each["version"] for each in results) == [2, 3, 4]
    for each in results:
        before, made = (dataset(store).version(each["version"] - back) for back in (1, 0))
        assert (each["accuracy_before"], each["accuracy_after"]) == (
            before.model.accuracy,
            made.model.accuracy,
        )
        assert each["verdicts"].endswith(f"verdicts-{before.version}.parquet")
        assert made.images == before.images + each["counts"]["kept"] + each["counts"]["washed"]
    assert_verifies(store)


def test_two_runs_of_one_batch_make_one_version(api, store, tmp_path):
    path = batch(tmp_path, 6)
    results = finish(tmp_path, start_paused("promote.promote", tmp_path, store, path, path))
    assert sorted((each["decision"], each["version"]) for each in results) == [
        ("promoted", 2),
        ("unchanged", 2),
    ]


def test_a_run_that_a_rollback_overtakes_does_not_undo_it(api, store, tmp_path):
    assert run(batch(tmp_path, 9), store).json["version"] == 2
    runs = start_paused("promote.promote", tmp_path, store, batch(tmp_path, 10))
    assert start("rollback", "--store", store).result().exit_code == 0
    (result,) = finish(tmp_path, runs)
    assert (result["decision"], result["version"]) == ("promoted", 4)
    batches = [each.name for each in dataset(store).current().segments if each.kind == "batch"]
    assert batches == [result["batch"]["name"]]
    assert_verifies(store)


def test_what_is_promoted_is_what_was_screened_though_the_inbox_changes(api, store, tmp_path):
    pixels, labels = digits(1230, 1260)
    folder = write_folder(Path(store, "inbox/default/swapped"), pixels, labels)
    screened = {hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.rglob("*.png")}
    runs = start_paused("wash.wash", tmp_path, store, folder)
    write_folder(folder, [255 - image for image in pixels], labels)
    (result,) = finish(tmp_path, runs)
    assert result["decision"] == "promoted"

    target = dataset(store)
    segment = target.current().segments[-1]
    kept = [
        row
        for row in read_members(target.store, segment).to_pylist()
        if row["image_id"] == row["original_id"]
    ]
    served = segment_images(
        target.store, segment.partitions, [(row["partition"], row["offset"]) for row in kept]
    )
    assert len(served) > 20
    assert {hashlib.sha256(image).hexdigest() for image in served} <= screened
    assert_verifies(store)


def hold_the_gpu(held):
    from sluice.tasks.gpu import slot

    with slot("test-gpu", 1):
        held.touch()
        eventually(held.with_suffix(".free").exists, "the test's word")


def test_a_gpu_slot_has_one_holder_and_outlives_a_killed_one(api, tmp_path):
    first = Forked(hold_the_gpu, tmp_path / "first")
    eventually((tmp_path / "first").exists, "the first holder")
    second = Forked(hold_the_gpu, tmp_path / "second")
    second.process.join(8)
    assert not (tmp_path / "second").exists()
    first.process.kill()
    (tmp_path / "second.free").touch()
    assert (first.result().exit_code, second.result().exit_code) == (-signal.SIGKILL, 0)
    assert api.request("GET", "/v2/concurrency_limits/test-gpu")["active_slots"] == 0
