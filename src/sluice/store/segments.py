"""Segments: the images that joined a dataset together, as a table that points into partitions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal

import numpy as np
import pyarrow as pa

from sluice.images.decode import all_to_pixels
from sluice.records import Partition, Segment
from sluice.store.dataset import Dataset
from sluice.store.objects import Store
from sluice.store.partitions import PartitionReader
from sluice.store.tables import read_table, write_table

MEMBER_SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("source", pa.string()),
        ("sha256", pa.string()),
        ("label", pa.string()),  # a class of the dataset
        ("image_id", pa.string()),
        ("original_id", pa.string()),  # differs from `image_id` if the image was washed
        ("partition", pa.int32()),
        ("offset", pa.int32()),
    ]
)
MEMBER_COLUMNS = MEMBER_SCHEMA.names

Place = tuple[int, int]


def write_segment(
    dataset: Dataset,
    members: pa.Table,
    partitions: Sequence[Partition],
    *,
    kind: Literal["trusted", "holdout", "watchlist", "batch", "release"],
    name: str,
    batch_id: str,
    run_id: str,
) -> Segment:
    """Store the members in the order given. Columns other than `MEMBER_COLUMNS` are left out."""
    members = members.select(MEMBER_COLUMNS).cast(MEMBER_SCHEMA).combine_chunks()
    return Segment(
        kind=kind,
        name=name,
        batch_id=batch_id,
        run_id=run_id,
        count=members.num_rows,
        members=write_table(dataset.store, dataset.objects, members),
        partitions=tuple(partitions),
    )


def read_members(store: Store, segment: Segment) -> pa.Table:
    return read_table(store, segment.members)


def iter_members(store: Store, segment: Segment) -> Iterator[tuple[pa.Table, PartitionReader]]:
    """Yield the members of each partition with its reader. This is partition order, not member order."""
    members = read_members(store, segment).sort_by("partition")
    start = 0
    for index, run in groupby(members["partition"].to_pylist()):
        count = len(list(run))
        yield members.slice(start, count), PartitionReader(store, segment.partitions[index])
        start += count


def iter_pixels(store: Store, segment: Segment) -> Iterator[tuple[pa.Table, list[np.ndarray]]]:
    """Yield members and their pixels, a partition at a time: washed members come after the others."""
    for members, reader in iter_members(store, segment):
        yield members, reader.pixels(members["offset"].to_pylist())


def segment_images(store: Store, partitions: Sequence[Partition], places: Sequence[Place]) -> list[bytes]:
    """Return the served bytes at each (partition, offset), reading each partition once."""
    wanted: dict[int, list[int]] = defaultdict(list)
    for partition, offset in places:
        wanted[int(partition)].append(offset)
    found = {
        index: iter(PartitionReader(store, partitions[index]).images(offsets))
        for index, offsets in wanted.items()
    }
    return [next(found[int(partition)]) for partition, _ in places]


def segment_pixels(
    store: Store, partitions: Sequence[Partition], places: Sequence[Place]
) -> list[np.ndarray]:
    return all_to_pixels(segment_images(store, partitions, places))
