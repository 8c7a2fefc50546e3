"""The two back ends, held to the same tests."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from sluice.errors import InputError
from sluice.store.dataset import Dataset
from sluice.store.errors import DamagedObject, MissingObject
from sluice.store.objects import open_store
from sluice.store.tables import read_table, write_table


@pytest.fixture
def objects(location):
    return open_store(location)


def test_an_object_is_written_read_and_deleted(objects):
    key = "a/b é+%20#?/c"
    assert objects.stat(key) is None
    objects.put(key, b"one")
    first = objects.stat(key)
    objects.put(key, b"other")
    assert objects.get(key) == b"other"
    assert objects.stat(key).size == 5 and objects.stat(key).etag != first.etag
    assert [entry.key for entry in objects.list("a/")] == [key]
    assert list(objects.folders("a")) == ["b é+%20#?"]
    assert not objects.exists("a")
    objects.delete(key)
    objects.delete(key)
    assert list(objects.folders("a")) == []
    with pytest.raises(MissingObject, match="is missing"):
        objects.get(key)


def test_a_listing_is_sorted_and_takes_any_prefix(objects):
    for key in ("a/b/c", "a/b-c", "a/a", "ab/c", "b"):
        objects.put(key, b"")
    assert [entry.key for entry in objects.list("a/")] == ["a/a", "a/b-c", "a/b/c"]
    assert [entry.key for entry in objects.list("a/b")] == ["a/b-c", "a/b/c"]
    assert len(list(objects.list(""))) == 5
    assert list(objects.list("none/")) == []


def test_a_listing_goes_past_a_thousand_keys(objects):
    names = [f"{number:04}" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: objects.put(f"many/{name}/x", b""), names))
    assert [entry.key for entry in objects.list("many/")] == [f"many/{name}/x" for name in names]
    assert list(objects.folders("many")) == names


def test_a_conditional_write_needs_the_current_tag(objects):
    assert objects.put_if("pointer", b"1", None)
    assert not objects.put_if("pointer", b"2", None)
    _, tag = objects.get_tagged("pointer")
    assert objects.put_if("pointer", b"3", tag)
    assert not objects.put_if("pointer", b"4", tag)
    assert objects.get("pointer") == b"3"


def test_damage_is_caught_and_writing_again_mends_it(objects):
    ref = objects.write("objects", b"content", ".bin")
    objects.put(ref.key, b"altered")
    with pytest.raises(DamagedObject, match=ref.key) as caught:
        objects.read(ref)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert objects.write("objects", b"content", ".bin") == ref
    assert pickle.loads(pickle.dumps(objects)).read(ref) == b"content"


def test_equal_tables_are_stored_once(objects):
    table = pa.table({"row": [0, 1], "reasons": [["a"], []], "image": [b"x", None]})
    ref = write_table(objects, "objects", table)
    assert write_table(objects, "objects", table) == ref
    assert read_table(objects, ref, ["reasons", "row"]).to_pydict() == {"reasons": [["a"], []], "row": [0, 1]}


@pytest.mark.parametrize("key", ["../out", "/out", "a/../../out", "a//b", "a\0"])
def test_a_key_cannot_leave_the_store(objects, key):
    for use in (objects.get, objects.delete, objects.url, lambda key: objects.put(key, b"")):
        with pytest.raises(InputError):
            use(key)
    with pytest.raises(InputError):
        list(objects.list(key))


@pytest.mark.parametrize("name", ["", "..", "a/b", "a b", "-a", "a.", "a\n", "é", "a" * 65])
def test_a_bad_dataset_name_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="cannot name a dataset"):
        Dataset.open(str(tmp_path), name)


@pytest.mark.parametrize(
    "bad", ["s3://key:hunter2@bucket/x", "https://key:hunter2@host/x", "gs://b", "s3://", ""]
)
def test_a_bad_location_is_refused_without_being_repeated(bad):
    with pytest.raises(InputError) as caught:
        open_store(bad)
    assert "hunter2" not in str(caught.value)


def test_a_relative_location_follows_the_working_folder(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        assert Dataset.open("store", "d").store.url("") == str(tmp_path / name / "store")
