import hashlib
import shutil
from pathlib import Path

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.batches import read
from support.cli import sluice
from support.s3 import upload

from sluice.stages import export, export_rows
from sluice.store.dataset import Dataset


def exported(store, out, *options):
    result = sluice("export", out, "--store", store, "--json", *options)
    assert result.exit_code == 0, result.output
    return result.json


def test_a_folder_per_class(awkward, tmp_path):
    out = tmp_path / "deep" / "er" / "out"
    count = exported(awkward.store, out)["images"]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.name for path in files if path.parent == out} == {"README.md", "metadata.parquet"}
    assert len([path for path in files if path.parent.parent == out]) == count == len(files) - 2

    rows = {row["label"]: row for row in pq.read_table(out / "metadata.parquet").to_pylist()}
    for label, data, pixels in zip(awkward.labels, awkward.files, awkward.pixels, strict=True):
        path = out / rows[label]["file_name"]
        assert path.name.startswith(hashlib.sha256(data).hexdigest()[:16])
        with Image.open(path) as image:
            assert (
                np.array_equal(image, pixels) and Image.registered_extensions()[path.suffix] == image.format
            )
    assert (out / rows[".."]["file_name"]).read_bytes() == awkward.files[1]
    folders = [Path(rows[label]["file_name"]).parent.name for label in ["7", *awkward.labels[:5]]]
    assert folders == ["7", "%2E.%2F..%2Fout", "%2E.", "a%5Cb%0A<script>", "README.md~2", "猫 it's"]
    assert [rows[label]["washed"] for label in awkward.labels] == [True] + [False] * 6


@pytest.mark.parametrize("format", ["folder", "parquet"])
def test_an_export_is_itself_a_batch(awkward, tmp_path, format):
    count = exported(awkward.store, tmp_path, "--format", format)["images"]
    items = read(tmp_path)
    assert len(items) == count
    assert {item.label: item.pixels.tolist() for item in items[-7:]} == {
        label: pixels.tolist() for label, pixels in zip(awkward.labels, awkward.pixels, strict=True)
    }


def test_duckdb_and_polars_read_the_shards(awkward, tmp_path, s3_url, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 1)
    count = exported(upload(awkward.store, s3_url), tmp_path, "--format", "parquet")["images"]
    assert len(list(tmp_path.glob("data/*.parquet"))) == 3

    query = (
        "select image.bytes, weight, extra_SHA256, box, batch_path from read_parquet(?) where label = '..'"
    )
    with duckdb.connect() as connection:
        found = connection.execute(query, [f"{tmp_path}/data/*.parquet"]).fetchall()
    assert found == [(awkward.files[1], 0.5, "b", [1, 2], "1.png")]

    frame = polars.read_parquet(tmp_path / "data")
    assert (frame.height, frame["weight"].null_count(), frame["washed"].sum()) == (count, count - 7, 1)


@pytest.mark.parametrize("format", ["folder", "parquet"])
def test_hugging_face_reads_it(awkward, tmp_path, monkeypatch, format):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    count = exported(awkward.store, tmp_path / "out", "--format", format)["images"]
    splits = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))
    assert {name: len(split) for name, split in splits.items()} == {"train": count}
    last = splits["train"][-1]
    assert (last["label"], last["weight"]) == (awkward.labels[0], 0.5)
    assert np.array_equal(last["image"], awkward.pixels[0])
    if format == "parquet":
        assert splits["train"].features["class_index"].int2str(last["class_index"]) == last["label"]
        assert [item.label for item in read(splits["train"].select([count - 1]))] == awkward.labels[:1]


def test_the_card_gives_the_lineage_as_text(awkward, tmp_path):
    for version in (1, 2):
        exported(awkward.store, tmp_path / str(version), "--version", version)
    first, second = ((tmp_path / name / "README.md").read_text(encoding="utf-8") for name in "12")
    assert "| 1 | init |" in first and "promote" not in first
    assert (
        "| 1 | init |" in second
        and "| 2 | promote |" in second
        and "| batch | &#60;b&#62;.parquet | 7 |" in second
    )
    assert "<" not in second and "http://" not in second


def test_nothing_is_overwritten(awkward, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "mine.txt", tmp_path / "mine.txt" / "x", "s3://bucket/out"):
        assert sluice("export", out, "--store", awkward.store).exit_code == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_failed_export_leaves_no_part_of_a_dataset(awkward, tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(export, "card", fail)
    result = sluice("export", tmp_path, "--store", awkward.store)
    assert "No space left" in result.stderr and not list(tmp_path.iterdir())


def test_a_damaged_store_is_not_exported(awkward, tmp_path):
    store = shutil.copytree(awkward.store, tmp_path / "store")
    (store / Dataset.open(str(store), "default").current().segments[-1].partitions[1].images.key).write_bytes(
        b"x"
    )
    result = sluice("export", tmp_path / "out", "--store", store)
    assert result.exit_code == 1 and "damaged" in result.stderr


def test_the_model_goes_beside_the_images(template_store, tmp_path):
    assert sluice("export", tmp_path, "--store", template_store, "--model", tmp_path / "model").exit_code == 2
    exported(template_store, tmp_path / "images", "--model", tmp_path / "model")
    assert {path.name for path in (tmp_path / "model").iterdir()} == {"config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("known", "values", "expected"),
    [
        (pa.null(), [1, None], pa.int64()),
        (pa.int64(), [None], pa.int64()),
        (pa.int64(), ["1"], None),
        (pa.null(), [1, "a"], None),
        (pa.null(), [2**70], None),
        (pa.null(), [{"file_name": "/x"}], None),
    ],
)
def test_a_column_of_mixed_types_becomes_text(known, values, expected):
    assert export_rows._widened(known, values) == expected
