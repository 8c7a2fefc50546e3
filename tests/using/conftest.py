"""A version with awkward classes, extra columns and a washed image, put together without a model."""

import shutil
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from support.batches import picture, saved
from support.data import write_parquet

from sluice.settings import Settings
from sluice.stages.ingest import ingest
from sluice.stages.run import Run
from sluice.store import changes
from sluice.store.manifest import Stamp
from sluice.store.partitions import PartitionReader, read_rows, replace_images, write_partition
from sluice.store.segments import write_segment

LABELS = ["../../out", "..", "a\\b\n<script>", "README.md", "猫 it's", "é" * 300, "test"]


class Awkward(NamedTuple):
    """`files` arrived with `labels`; `pixels` are what version 2 serves for them, after 1's images."""

    store: str
    labels: list[str]
    files: list[bytes]
    pixels: list[np.ndarray]


@pytest.fixture(scope="session")
def awkward(template_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    run = Run.start(Settings(store=str(shutil.copytree(template_store, folder / "store"))))
    dataset, store = run.dataset, run.dataset.store
    files = [saved(picture(seed), "JPEG" if seed % 2 else "PNG") for seed in range(6)]
    files.append(saved(picture(6, (900, 300)).convert("RGBA")))
    columns = {
        "weight": [0.5] * 7,
        "SHA256": list("abcdefg"),
        "box": [[1, 2]] * 7,
        "mask_file_name": ["/x"] * 7,
    }
    batch = ingest(run, write_parquet(folder / "<b>.parquet", files, LABELS, **columns), working_size=512)

    reader = PartitionReader(store, batch.partitions[0])
    pixels = [np.asarray(picture(99)), *reader.pixels(range(1, 7))]
    partitions = (*batch.partitions, write_partition(dataset, replace_images(reader.table[:1], pixels[:1])))
    members = read_rows(store, partitions).take([7, *range(1, 7)])
    members = members.append_column("original_id", pa.array(reader.table["image_id"].to_pylist()))
    segment = write_segment(
        dataset, members, partitions, kind="batch", name=batch.name, batch_id=batch.id, run_id=run.id
    )
    base = dataset.current()
    draft = changes.added(base, Stamp.now("[x](http://y) | z"), "promote", segment, base.model)
    guard = base.guard.model_copy(update={"classes": (*base.guard.classes, *LABELS)})
    dataset.commit(draft.model_copy(update={"guard": guard}))
    return Awkward(run.settings.store, LABELS, files, pixels)
