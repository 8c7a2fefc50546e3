import hashlib
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from support.batches import picture, png, random_batch, saved, write_archive
from support.data import write_files, write_folder, write_parquet

from sluice.errors import InputError
from sluice.images import files, sources
from sluice.images.decode import image_id
from sluice.settings import Settings
from sluice.stages import ingest as stage
from sluice.stages.ingest import ingest
from sluice.stages.run import Run
from sluice.store.partitions import PartitionReader, image_spans, read_rows, replace_images, write_partition
from sluice.store.segments import iter_pixels, read_members, segment_pixels, write_segment

MIXED = {
    "cat/1.png": png(1),
    "cat/2.jpg": saved(picture(2, (400, 300)), "JPEG"),
    "cat/3.png": png(3)[:50],
    "dog/4.gif": saved(picture(4), "GIF"),
    "dog/5.png": b"",
}


@pytest.fixture
def run(tmp_path):
    return Run.start(Settings(store=str(tmp_path / "store")))


def readers(run, batch):
    return [PartitionReader(run.dataset.store, partition) for partition in batch.partitions]


def test_partitions_hold_what_is_served_and_what_arrived(location, tmp_path):
    run = Run.start(Settings(store=location))
    batch = ingest(run, write_files(tmp_path / "mixed", MIXED), working_size=100)
    assert (batch.name, batch.rows, batch.rejected) == ("mixed", 5, 2)
    (reader,) = readers(run, batch)
    rows = reader.table.to_pylist()
    assert [reader.original(offset) for offset in range(5)] == list(MIXED.values())
    assert [row["sha256"] for row in rows] == [hashlib.sha256(data).hexdigest() for data in MIXED.values()]
    assert [(row["width"], row["height"]) for row in rows if not row["error"]] == [
        (24, 16),
        (100, 75),
        (24, 16),
    ]
    assert list(map(image_id, reader.pixels([3, 0, 1]))) == [rows[offset]["image_id"] for offset in (3, 0, 1)]
    data = run.dataset.store.read(reader.partition.images)
    assert [data[start:end] for start, end in image_spans(data)] == [row["image"] or b"" for row in rows]


def test_a_batch_is_its_bytes_and_labels_in_order(run, tmp_path):
    def batch_id(path):
        return ingest(run, path, working_size=64).id

    images, labels = [png(1), png(2), png(3)], ["cat", "cat", "dog"]
    folder = batch_id(write_folder(tmp_path / "folder", images, labels))
    stored = [entry.key for entry in run.dataset.store.list("datasets/")]
    assert batch_id(tmp_path / "folder") == folder
    assert [entry.key for entry in run.dataset.store.list("datasets/")] == stored
    assert batch_id(write_parquet(tmp_path / "a.parquet", images, labels, note=list("xyz"))) == folder
    assert batch_id(write_parquet(tmp_path / "b.parquet", images, ["cat", "dog", "dog"])) != folder
    assert batch_id(write_parquet(tmp_path / "c.parquet", images[::-1], labels[::-1])) != folder


def test_partitions_are_bounded_and_do_not_shape_the_id(run, tmp_path, monkeypatch):
    images = [saved(picture(seed).convert("L")) for seed in range(11)]
    path = write_parquet(tmp_path / "b.parquet", images, ["cat"] * 11)
    whole = ingest(run, path, working_size=64)
    monkeypatch.setattr(sources, "CHUNK_ROWS", 5)
    monkeypatch.setattr(stage, "PARTITION_PIXELS", 3 * 24 * 16)
    monkeypatch.setattr(stage, "_ORIGINALS_BYTES", 1)
    split = ingest(run, path, working_size=64)
    assert split.id == whole.id
    assert [(part.first_row, part.rows) for part in split.partitions] == [
        (0, 3),
        (3, 2),
        (5, 3),
        (8, 2),
        (10, 1),
    ]
    rows = read_rows(run.dataset.store, split.partitions).to_pylist()
    assert [readers(run, split)[row["partition"]].original(row["offset"]) for row in rows] == images


@pytest.mark.parametrize("name", ["folder", "b.zip", "b.tar.gz"])
def test_the_work_can_be_sent_to_another_process(run, tmp_path, name):
    def mapper(function, items):
        return [pickle.loads(pickle.dumps(function))(pickle.loads(pickle.dumps(item))) for item in items]

    path = (write_files if name == "folder" else write_archive)(tmp_path / name, MIXED)
    assert ingest(run, path, working_size=64, mapper=mapper) == ingest(run, path, working_size=64)


def test_each_file_is_read_once(run, tmp_path, monkeypatch):
    reads, read = Counter(), files.LocalFile.read

    def read_then_replace(file, limit):
        reads[file.name] += 1
        data = read(file, limit)
        write_files(file.folder, {file.name: png(99)})
        return data

    monkeypatch.setattr(files.LocalFile, "read", read_then_replace)
    (reader,) = readers(run, ingest(run, write_files(tmp_path / "b", MIXED), working_size=64))
    assert list(reads.values()) == [1] * 5
    assert [reader.original(offset) for offset in range(5)] == list(MIXED.values())


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"README": "hello"}, "holds no images.*README"),
        ({"cat/1.png": b""}, "no usable image.*cat/1.png.*empty"),
    ],
)
def test_a_batch_without_a_usable_image_is_bad_input(run, tmp_path, contents, message):
    with pytest.raises(InputError, match=message):
        ingest(run, write_files(tmp_path / "b", contents), working_size=64)


def test_a_segment_serves_washed_and_unwashed_members(run, tmp_path):
    dataset, store = run.dataset, run.dataset.store
    batch = ingest(run, write_folder(tmp_path / "b", [png(1), png(2)], ["cat", "dog"]), working_size=64)
    washed = np.asarray(picture(7, (5, 4)))
    rows = replace_images(readers(run, batch)[0].table.slice(0, 1), [washed])
    partitions = (*batch.partitions, write_partition(dataset, rows))
    members = read_rows(store, partitions).take([2, 1])
    members = members.append_column("original_id", members["image_id"])
    segment = write_segment(
        dataset, members, partitions, kind="batch", name="b", batch_id=batch.id, run_id=run.id
    )

    assert read_members(store, segment)["label"].to_pylist() == ["cat", "dog"]
    found = [
        (part["image_id"].to_pylist(), list(map(image_id, pixels)))
        for part, pixels in iter_pixels(store, segment)
    ]
    assert found == [
        ([identity], [identity]) for identity in (image_id(np.asarray(picture(2))), image_id(washed))
    ]
    assert [pixels.shape[0] for pixels in segment_pixels(store, partitions, [(0, 1), (1, 0), (0, 0)])] == [
        16,
        4,
        16,
    ]


def test_ingest_of_small_images_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from sluice.settings import Settings; from sluice.stages.run import Run;"
        "from sluice.stages.ingest import ingest;"
        "ingest(Run.start(Settings(store=sys.argv[1])), sys.argv[2], working_size=512);"
        "print([name for name in ('torch', 'boto3') if name in sys.modules])"
    )
    batch = write_parquet(tmp_path / "b.parquet", list(MIXED.values()), list("aabbc"), weight=[0.5] * 5)
    command = [sys.executable, "-c", script, tmp_path / "store", batch]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "[]"


@pytest.mark.parametrize("seed", range(30))
def test_every_input_ends_as_exactly_one_row(run, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(sources, "CHUNK_ROWS", 7)
    path, inputs = random_batch(np.random.default_rng(seed), tmp_path)
    batch = ingest(run, path, working_size=32)
    rows = read_rows(run.dataset.store, batch.partitions).to_pylist()
    assert [row["row"] for row in rows] == list(range(len(inputs)))
    found = [
        (readers(run, batch)[row["partition"]].original(row["offset"]), not row["error"]) for row in rows
    ]
    assert Counter(found) == Counter(inputs)
    assert batch.rejected == sum(not readable for _, readable in inputs)
