"""Versions, the ledger and rollback."""

import json
import random
import shutil

import pytest
from support.versions import Versions

from sluice.errors import InputError
from sluice.stages.promote import earlier_outcome, promote, record_block
from sluice.store import changes
from sluice.store.errors import LostRace, UnsupportedStore
from sluice.store.manifest import Stamp
from sluice.store.rollback import roll_back


def again(versions, name):
    return earlier_outcome(versions.run(), versions.batch(name))


def trust(versions):
    run, base = versions.run(), versions.dataset.current()
    more = versions.segment(run, versions.batch(f"more {base.version}"), "trusted")
    guard = base.guard.model_copy(update={"trusted": (*base.guard.trusted, more)})
    others = [segment for segment in base.segments if changes.is_screened(segment)]
    model = versions.model("trust", 0.5)
    return versions.dataset.commit(changes.trusted(base, Stamp.now("trust"), guard, others, model))


def retract(versions, name):
    base, model = versions.dataset.current(), versions.model("retract", 0.6)
    return versions.dataset.commit(changes.retracted(base, Stamp.now("bad"), versions.batch(name).id, model))


def test_a_promoted_batch_is_unchanged_when_run_again(versions):
    assert again(versions, "a") is None
    first = versions.promote("a")
    versions.promote("b")
    outcome = again(versions, "a")
    assert (outcome.decision, outcome.version, outcome.run_id) == ("unchanged", 3, first.run_id)
    assert [each.version for each in versions.dataset.history()] == [3, 2, 1]
    assert versions.dataset.version(2) == first
    versions.assert_sound()


def test_the_swap_alone_makes_a_batch_promoted(versions):
    versions.promote("a", finish=False)
    outcome = again(versions, "a")
    assert outcome.decision == "unchanged" and outcome.screening.counts == {"kept": 10}
    versions.assert_sound()


def test_a_retried_promotion_makes_one_version(local):
    run, base, batch = local.run(), local.dataset.current(), local.batch("a")
    arguments = (run, base, batch, local.screening(run, base, batch), local.model("a"))
    assert promote(*arguments) == promote(*arguments) == local.dataset.current()


def test_a_batch_is_not_promoted_twice_by_two_runs(local):
    local.promote("a")
    with pytest.raises(LostRace):
        local.promote("a")


def test_a_block_stands_until_the_guard_changes(versions):
    run = versions.stop("a", "blocked")
    versions.promote("b")
    outcome = again(versions, "a")
    assert (outcome.decision, outcome.reason, outcome.run_id) == ("blocked", "It was blocked.", run.id)
    trust(versions)
    assert again(versions, "a") is None
    roll_back(versions.dataset)
    assert again(versions, "a").decision == "blocked"


def test_scans_dry_runs_and_unfinished_blocks_decide_nothing(local):
    local.stop("a", "scanned")
    local.stop("a", "would-promote")
    record_block(local.run(), local.batch("a"), local.dataset.current())
    assert again(local, "a") is None


def test_a_rollback_is_a_new_version_and_its_batches_stay_out(versions):
    second = versions.promote("a")
    third = versions.promote("b", accuracy=0.95)
    _, after = roll_back(versions.dataset)
    assert (after.version, after.segments, after.model) == (4, second.segments, second.model)
    assert (third.best_version, after.best_version) == (3, 1)
    assert [segment.name for segment in after.withdrawn] == ["b"]
    outcome = again(versions, "b")
    assert outcome.decision == "blocked" and f"sluice release {third.run_id}" in outcome.reason
    assert again(versions, "a").decision == "unchanged"
    versions.assert_sound()


def test_a_second_rollback_goes_further_back(local):
    local.promote("a")
    local.promote("b")
    roll_back(local.dataset)
    roll_back(local.dataset)
    assert local.names() == ["trusted"]
    with pytest.raises(InputError, match="nothing to roll back"):
        roll_back(local.dataset)


def test_a_rollback_can_be_rolled_back(local):
    local.promote("a", accuracy=0.95)
    roll_back(local.dataset)
    local.promote("b")
    _, after = roll_back(local.dataset, 2)
    assert local.names() == ["trusted", "a"] and after.best_version == 2
    assert [segment.name for segment in after.withdrawn] == ["b"]
    assert (again(local, "a").decision, again(local, "b").decision) == ("unchanged", "blocked")


def test_a_rollback_to_what_is_current_changes_nothing(local):
    local.promote("a")
    roll_back(local.dataset, 1)
    assert [roll_back(local.dataset, number)[1].version for number in (1, 3)] == [3, 3]
    for number in (0, -1, 4):
        with pytest.raises(InputError, match="versions are 1 to 3"):
            roll_back(local.dataset, number)


def test_a_rollback_past_trust_restores_the_guard_and_its_best_model(local):
    before = local.promote("a", accuracy=0.95)
    assert trust(local).best_model.accuracy == 0.5
    _, after = roll_back(local.dataset, 2)
    assert (after.guard, after.best_model) == (before.guard, before.model)
    assert [segment.kind for segment in after.withdrawn] == ["trusted"]


def test_a_retracted_batch_returns_only_on_purpose(local):
    local.promote("a", accuracy=0.95)
    local.promote("b")
    assert retract(local, "a").best_model.accuracy == 0.6
    local.promote("c")
    with pytest.raises(InputError, match="version 4 retracted"):
        roll_back(local.dataset, 3)
    roll_back(local.dataset)
    assert local.names() == ["trusted", "b"]
    roll_back(local.dataset)  # undoes the retraction itself
    assert local.names() == ["trusted", "a", "b"]
    retract(local, "a")
    roll_back(local.dataset, 2, restore_retracted=True)
    assert local.names() == ["trusted", "a"]


@pytest.mark.parametrize("seed", range(4))
def test_any_history_keeps_ledger_and_segments_in_step(local, seed):
    rng, promoted = random.Random(seed), set()
    for step in range(20):
        base, choice = local.dataset.current(), rng.random()
        held = sorted(promoted & set(local.names()))
        if choice < 0.4:
            local.promote(f"batch {step}", accuracy=rng.random())
            promoted.add(f"batch {step}")
        elif choice < 0.5:
            trust(local)
        elif choice < 0.7 and held:
            retract(local, rng.choice(held))
        else:
            roll_back(local.dataset, rng.randint(1, base.version), restore_retracted=True)
        now = local.dataset.current()
        inside = [each.name for each in now.segments if each.kind == "batch"]
        outside = [each.name for each in now.withdrawn if each.kind == "batch"]
        assert sorted(inside + outside) == sorted(promoted)
        assert {entry.name for entry in now.ledger if entry.decision == "promoted"} == set(inside)
        best = local.dataset.version(now.best_version)
        assert (best.model, best.guard) == (now.best_model, now.guard)
        assert not changes.without(best.segments, now.segments)
    local.assert_sound()


def test_init_happens_once(versions):
    with pytest.raises(InputError, match="exists already"):
        versions.dataset.require_new()
    with pytest.raises(InputError, match="exists already"):
        versions.init()


def test_a_newer_format_is_refused(versions):
    assert json.loads(versions.store.get(versions.dataset.pointer_key))["format"] == 1
    versions.store.put(versions.dataset.pointer_key, b'{"format": 2, "head": "elsewhere"}')
    for use in (versions.dataset.current, versions.dataset.require_new, versions.assert_sound):
        with pytest.raises(UnsupportedStore, match="format 2"):
            use()


def test_a_copy_of_a_store_works_without_the_original(local, tmp_path):
    local.promote("a")
    copy = Versions(str(shutil.move(local.location, tmp_path / "moved")))
    assert copy.promote("b").version == 3
    assert not any(str(tmp_path).encode() in copy.store.get(entry.key) for entry in copy.store.list(""))
    copy.assert_sound()
