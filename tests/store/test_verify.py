import json

import pytest
from support.cli import sluice

from sluice.stages.promote import promote
from sluice.store.errors import DamagedObject, MissingObject
from sluice.store.verify import verify


def named(versions):
    return [problem.key for problem in verify(versions.dataset).problems]


def test_damage_to_any_object_is_named(versions):
    versions.promote("a")
    versions.promote("b", finish=False)
    versions.stop("c", "blocked")
    versions.store.write("cache/space", b"features", ".bin")
    for key in versions.stored():
        sound = versions.store.get(key)
        versions.store.put(key, sound[:-1] + b"?")
        assert named(versions) == [key]
        versions.store.put(key, sound)
    versions.assert_sound()


def test_a_missing_object_is_named_with_the_first_version_that_needs_it(versions):
    key = versions.promote("a").segments[-1].partitions[0].images.key
    versions.promote("b")
    versions.store.delete(key)
    result = sluice("verify", "--store", versions.location, "--json")
    assert result.exit_code == 1 and not result.json["ok"]
    assert result.json["problems"] == [{"key": key, "problem": "missing", "needed_by": "version 2"}]
    assert key in sluice("verify", "--store", versions.location).stdout
    versions.batch("a")  # what running it again does first
    assert sluice("verify", "--store", versions.location).exit_code == 0


def test_an_edited_manifest_is_refused(local):
    local.promote("a")
    key = local.dataset.pointer().manifest.key
    local.store.put(key, local.store.get(key).replace(b"passed", b"failed"))
    assert named(local) == [key]
    with pytest.raises(DamagedObject):
        local.dataset.current()


def test_a_pointer_that_was_edited_moved_back_or_deleted_is_named(local):
    key = local.dataset.pointer_key
    old = local.store.get(key)
    local.promote("a")
    for altered in (old, json.dumps(json.loads(local.store.get(key)) | {"version": 7}).encode(), b"[]"):
        local.store.put(key, altered)
        assert named(local) == [key]
    local.store.delete(key)
    assert named(local) == [key]
    with pytest.raises(MissingObject):
        local.dataset.require_new()


def test_what_was_altered_after_screening_is_not_promoted(versions):
    run, base, batch = versions.run(), versions.dataset.current(), versions.batch("a")
    screening = versions.screening(run, base, batch)
    versions.store.put(batch.partitions[0].images.key, b"other images")
    with pytest.raises(DamagedObject):
        promote(run, base, batch, screening, versions.model("a"))
    assert versions.dataset.current() == base
    assert versions.promote("a").version == 2
    versions.assert_sound()
