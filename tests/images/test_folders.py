import json
import os
import unicodedata

import pytest
from support.batches import listing, png, read, write_archive
from support.data import write_files
from support.s3 import upload

from sluice.errors import InputError
from sluice.images.config import InputConfig
from sluice.images.sources import open_source

CLEAN = {"cat/1.png": png(1), "cat/2.png": png(2), "dog/1.png": png(3)}
EXPECTED = [("cat/1.png", "cat"), ("cat/2.png", "cat"), ("dog/1.png", "dog")]
LITTER = {
    "__MACOSX/cat/._1.png": b"\0\5\x16\7",
    ".DS_Store": b"\0",
    "cat/._1.png": b"\0\5\x16\7",
    "cat/Thumbs.db": b"\xd0\xcf",
    "cat/.ipynb_checkpoints/1-checkpoint.png": png(1),
    "README.md": "# Cats",
    "dog/notes.txt": "P1 is the best dog",
    "stats.csv": "class,count\ncat,2\ndog,1\n",
    "classes.csv": "id,label\n0,cat\n1,dog\n",
    "my-store/datasets/default/objects/1.parquet": b"PAR1",
    "_SUCCESS": b"",
}


@pytest.fixture(params=["folder", "s3", "b.zip", "b.tar.gz"])
def pack(request, tmp_path):
    """Write files in each of the ways in which a tree can arrive."""
    if request.param == "folder":
        return lambda files: write_files(tmp_path / "b", files)
    if request.param == "s3":
        url = request.getfixturevalue("s3_url")
        return lambda files: upload(write_files(tmp_path / "b", files), f"{url}/b")
    return lambda files: write_archive(tmp_path / request.param, files)


def opened(location, **options):
    with open_source(location, InputConfig(), **options) as source:
        return list(source.entries), source.notes


@pytest.mark.parametrize("wrapper", ["", "My photos/", "export/images/"])
def test_litter_and_wrapping_folders_change_nothing(pack, wrapper):
    files = {wrapper + name: data for name, data in reversed((CLEAN | LITTER).items())}
    batch = pack(files | {"__MACOSX/._b": b"\0"})
    assert [(item.source, item.label, item.data) for item in read(batch)] == [
        (source, label, CLEAN[source]) for source, label in EXPECTED
    ]
    (note,) = opened(batch)[1]
    assert "README.md" in note and "dog/notes.txt" in note and "Thumbs" not in note


def test_any_extension_will_do(pack):
    names = ["a/1.PNG", "a/2.JpEg", "a/3", "a/4.txt", "a/.5.png", "b/6.png.download"]
    assert sorted(listing(pack(dict.fromkeys(names, png())))) == sorted((name, name[0]) for name in names)


def test_order_is_natural(pack):
    names = ["c2/img2.png", "c2/img10.png", "c10/deep/9.png", "c10/deep/11.png", "c10/x.png"]
    assert listing(pack(dict.fromkeys(sorted(names), png()))) == [
        (name, name.split("/")[0]) for name in names
    ]


def test_names_in_any_script(pack):
    labels = ['it\'s "x" & y', "crème brûlée", "猫", "حصان", "a+b %20", "007"]
    batch = pack({f"{unicodedata.normalize('NFD', label)}/{label}.png": png() for label in labels})
    assert sorted(item.label for item in read(batch)) == sorted(labels)


def test_a_name_that_is_not_unicode(tmp_path):
    (item,) = read(write_files(tmp_path, {os.fsdecode(b"cat/caf\xe9.png"): png()}))
    assert item.error is None and item.source.encode().startswith(b"cat/caf")


def test_empty_class_folders_and_empty_files(tmp_path):
    (write_files(tmp_path, CLEAN | {"dog/2.jpg": b""}) / "bird").mkdir()
    assert listing(tmp_path) == [*EXPECTED, ("dog/2.jpg", "the file is empty")]


@pytest.mark.parametrize(
    "splits", [["train"], ["train", "val"], ["Testing", "Training"], ["seg_test", "seg_train"]]
)
def test_splits_are_not_classes(pack, splits):
    entries, _ = opened(
        pack({f"set/{split}/{name}": data for split in splits for name, data in CLEAN.items()})
    )
    assert [(entry.source, entry.label, json.loads(entry.extra)) for entry in entries] == [
        (f"{split}/{source}", label, {"split": split}) for split in splits for source, label in EXPECTED
    ]


def test_a_class_may_be_called_train(tmp_path):
    files = {"bus/1.png": png(), "train/steam/1.png": png()}
    assert [label for _, label in listing(write_files(tmp_path, files))] == ["bus", "train"]


def test_a_split_without_classes_has_no_labels(tmp_path):
    files = {"test/1.png": png(), "train/cat/1.png": png()}
    assert listing(write_files(tmp_path, files)) == [("test/1.png", None), ("train/cat/1.png", "cat")]


@pytest.mark.parametrize(
    "tops", [("more", "train", "val"), ("batch", "holdout", "trusted"), ("new", "train")]
)
def test_several_sets_of_images_are_not_classes(tmp_path, tops):
    write_files(tmp_path, {f"{top}/{name}": data for top in tops for name, data in CLEAN.items()})
    with pytest.raises(InputError, match=f"{', '.join(tops)} look like separate sets"):
        read(tmp_path)


def test_subfolders_that_repeat_are_classes_only_if_they_are_known(tmp_path):
    write_files(tmp_path, {f"{top}/{name}": data for top in ("east", "west") for name, data in CLEAN.items()})
    assert {entry.label for entry in opened(tmp_path, classes=["cat", "dog"])[0]} == {"cat", "dog"}
    entries, (note,) = opened(tmp_path)
    assert {entry.label for entry in entries} == {"east", "west"} and "such as cat, dog" in note


def test_known_classes_tell_a_lone_class_from_a_wrapper(tmp_path):
    write_files(tmp_path, {"Cat/indoor/1.png": png(), "Cat/outdoor/1.png": png()})
    assert {entry.label for entry in opened(tmp_path, classes=["cat", "dog"])[0]} == {"Cat"}
    assert {entry.label for entry in opened(tmp_path)[0]} == {"indoor", "outdoor"}


def test_an_image_beside_the_classes_has_no_label(tmp_path):
    write_files(tmp_path, {f"wrap/{name}": data for name, data in (CLEAN | {"preview.png": png()}).items()})
    assert listing(tmp_path) == [*EXPECTED, ("preview.png", None)]


def test_images_without_labels(tmp_path):
    write_files(tmp_path, {"1.png": png(), "2.png": png()})
    with pytest.raises(InputError, match="have no labels"):
        read(tmp_path)
    assert listing(tmp_path, labelled=False) == [("1.png", None), ("2.png", None)]
    assert listing(tmp_path / "1.png", labelled=False) == [("1.png", None)]


def test_links_are_followed_only_to_files_in_the_batch(tmp_path):
    outside = write_files(tmp_path / "outside", {"secret.png": png(9)})
    batch = write_files(tmp_path / "batch", CLEAN)
    (batch / "dog/2.png").symlink_to("../cat/1.png")
    (batch / "dog/3.png").symlink_to(outside / "secret.png")
    (batch / "dog/4.png").symlink_to("4.png")
    (batch / "dog/5").symlink_to(batch)
    (batch / "fox").symlink_to(outside)
    os.mkfifo(batch / "dog/6.png")
    inside, *refused = read(batch)[3:]
    assert inside.data == png(1)
    assert [item.source for item in refused] == ["dog/3.png", "dog/4.png", "dog/5", "dog/6.png", "fox"]
    assert all(item.error and not item.data for item in refused)


@pytest.mark.parametrize("swapped", ["cat", "cat/1.png"])
def test_a_link_put_in_after_the_listing_is_not_followed(tmp_path, swapped):
    outside = write_files(tmp_path / "outside", {"cat/1.png": png(9)})
    batch = write_files(tmp_path / "batch", CLEAN)
    first = opened(batch)[0][0]
    (batch / swapped).rename(tmp_path / "gone")
    (batch / swapped).symlink_to(outside / swapped)
    assert "link" in first.loaded(10**6).content.reason


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("nowhere", "No such file"),
        ("notes.txt", "is not a batch"),
        ("https://user:pw@host/x", "local path or an s3"),
    ],
)
def test_what_is_no_batch_is_named(tmp_path, monkeypatch, location, cause):
    monkeypatch.chdir(write_files(tmp_path, {"notes.txt": "hello"}))
    with pytest.raises(InputError, match=cause):
        read(location)


def test_an_s3_prefix_is_not_its_neighbour(tmp_path, s3_url):
    upload(write_files(tmp_path, CLEAN), f"{s3_url}/batch-2")
    with pytest.raises(InputError, match="nothing at"):
        read(f"{s3_url}/batch")
    assert listing(f"{s3_url}/batch-2/") == listing(s3_url) == EXPECTED
