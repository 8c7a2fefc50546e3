"""Writers that start from the same version."""

import multiprocessing

import pytest
from support.versions import race

from sluice.store.errors import LostRace
from sluice.store.rollback import roll_back


def before_next_swap(versions, monkeypatch, rival):
    """Let `rival` commit at the last moment: after the next writer has read the pointer."""
    put_if = versions.store.put_if

    def late(key, data, tag):
        monkeypatch.setattr(versions.store, "put_if", put_if)
        rival()
        return put_if(key, data, tag)

    monkeypatch.setattr(versions.store, "put_if", late)


def test_the_second_of_two_writers_loses(versions):
    base = versions.dataset.current()
    versions.promote("a", base)
    with pytest.raises(LostRace):
        versions.promote("b", base)
    assert versions.promote("b").version == 3
    versions.assert_sound()


def test_a_promotion_loses_to_a_rollback_and_does_not_undo_it(versions, monkeypatch):
    versions.promote("a")
    before_next_swap(versions, monkeypatch, lambda: roll_back(versions.dataset))
    assert versions.dataset.retrying(lambda base: versions.promote("b", base)).version == 4
    assert versions.names() == ["trusted", "b"]
    versions.assert_sound()


def test_a_rollback_that_loses_keeps_its_target(versions, monkeypatch):
    versions.promote("a")
    before_next_swap(versions, monkeypatch, lambda: versions.promote("b"))
    _, after = roll_back(versions.dataset)
    assert (after.version, versions.names()) == (4, ["trusted"])
    assert {entry.decision for entry in after.ledger} == {"rolled-back"}
    versions.assert_sound()


def test_processes_that_swap_at_the_same_moment_all_land(versions, request):
    if versions.location.startswith("s3://"):
        request.getfixturevalue("minio_only")
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3)
    racers = [context.Process(target=race, args=(versions.location, name, barrier)) for name in "abc"]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0, 0, 0]
    assert sorted(versions.names()[1:]) == [f"{name}{number}" for name in "abc" for number in range(4)]
    assert [each.images for each in versions.dataset.history()] == list(range(130, 0, -10))
    versions.assert_sound()
