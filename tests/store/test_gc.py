import threading
from datetime import timedelta

import pytest
from support.cli import sluice

from sluice.stages.promote import earlier_outcome, promote
from sluice.store import objects
from sluice.store.errors import LostRace, MissingObject, StoreError
from sluice.store.gc import Collection
from sluice.store.rollback import roll_back

MONTH = timedelta(days=30)


def test_only_caches_and_leavings_go(versions):
    base = versions.dataset.current()
    versions.promote("a")
    versions.promote("crashed after the swap", finish=False)
    roll_back(versions.dataset, 1)
    versions.stop("b", "blocked")
    versions.stop("c", "scanned")
    for key in ("inbox/default/x/1.png", "datasets/default/arrivals/x", "datasets/other/objects/x.bin"):
        versions.store.put(key, b"")
    needed = versions.stored()

    versions.stop("dead", None)
    with pytest.raises(LostRace):
        versions.promote("late", base)
    versions.store.put("tmp/half-written", b"")
    versions.store.write("cache/space", b"features", ".bin")
    everything = versions.stored()

    flags = ("gc", "--store", versions.location, "--idle", "0", "--json")
    shown = sluice(*flags).json
    assert {each["key"] for each in shown["objects"]} == everything - needed
    assert shown["removed"] == 0 and versions.stored() == everything
    assert sluice(*flags, "--yes").json["removed"] == len(everything - needed)
    assert versions.stored() == needed
    assert roll_back(versions.dataset, 3)[1].images == 30
    versions.assert_sound()


def test_a_run_in_progress_is_spared_however_old_its_first_objects(local):
    run = local.run().model_copy(update={"id": "20200101-000000-abcdef"})
    base, batch = local.dataset.current(), local.batch("slow")
    local.age(days=3)
    screening = local.screening(run, base, batch)
    assert Collection(local.dataset).sweep() == []
    promote(run, base, batch, screening, local.model("slow"))
    local.assert_sound()


def test_an_age_removes_old_blocked_data_and_the_block_still_stands(local):
    local.promote("a")
    old = local.stop("old", "blocked")
    images = local.batch("old").partitions[0].images
    local.age(days=35)
    recent = local.stop("recent", "blocked")
    local.age(days=5)
    assert Collection(local.dataset).garbage == []
    assert {each.kind for each in Collection(local.dataset, older_than=MONTH).sweep()} == {"expired"}
    assert not local.store.exists(images.key)
    assert set(local.dataset.runs()) == {local.dataset.current().run_id, recent.id}
    local.assert_sound()
    outcome = earlier_outcome(local.run(), local.batch("old"))
    assert (outcome.decision, outcome.reason, outcome.run_id) == ("blocked", "It was blocked.", old.id)


def test_an_old_object_that_a_run_takes_up_after_the_listing_stays(local):
    key = local.batch("a").partitions[0].images.key
    local.age(days=3)
    found = Collection(local.dataset)
    assert [each.entry.key for each in found.garbage] == [key]
    local.batch("a")
    assert found.sweep() == []


def test_an_old_object_that_a_run_takes_up_just_before_its_deletion_is_written_again(local, monkeypatch):
    ref = local.blob("reused")
    local.age(days=3)
    put, delete, written = local.store.put, local.store.delete, threading.Event()
    writer = threading.Thread(target=local.blob, args=("reused",))

    def noted(key, data):
        put(key, data)
        if key == ref.key:
            written.set()

    def late(key):
        if key == ref.key:
            writer.start()
            written.wait()
            writer.join(0.2)  # a writer that does not wait for the round ends here, and loses its object
        delete(key)

    monkeypatch.setattr(local.store, "put", noted)
    monkeypatch.setattr(local.store, "delete", late)
    assert len(Collection(local.dataset).sweep()) == 1
    writer.join()
    assert local.store.read(ref) == b"reused"


@pytest.mark.parametrize("commit_first", [True, False])
def test_a_commit_of_old_objects_lands_whole_or_not_at_all(local, commit_first):
    run, base, batch = local.run(), local.dataset.current(), local.batch("a")
    arguments = (run, base, batch, local.screening(run, base, batch), local.model("a"))
    local.finish(run, batch, arguments[3], "blocked", 1)
    local.age(days=40)
    found = Collection(local.dataset, older_than=MONTH)
    if commit_first:
        promote(*arguments)
        found.sweep()
    else:
        found.sweep()
        with pytest.raises(MissingObject):
            promote(*arguments)
    assert local.dataset.current().version == 1 + commit_first
    local.assert_sound()


def test_a_killed_gc_holds_up_one_write(local, monkeypatch):
    monkeypatch.setattr(objects, "SWEEP_LEASE_SECONDS", 0.1)
    local.store.put("sweeps/killed", b"")
    local.promote("a")
    assert "sweeps/killed" not in local.stored()


def test_nothing_is_removed_while_a_record_is_damaged(local):
    local.promote("a")
    local.store.put(local.dataset.current().ancestors[0].key, b"")
    with pytest.raises(StoreError, match="sluice verify"):
        Collection(local.dataset, idle=timedelta(0))


def test_gc_says_what_it_did_and_refuses_an_age_without_a_unit(local):
    local.store.write("cache/space", b"features", ".bin")
    flags = ("gc", "--store", local.location)
    assert "nothing to remove" in sluice(*flags, "--keep-cache", "--yes").stdout
    assert "add --yes" in sluice(*flags).stdout
    assert "Removed 1 " in sluice(*flags, "--yes").stdout
    result = sluice(*flags, "--older-than", "30")
    assert result.exit_code == 2 and "30d" in result.stderr
