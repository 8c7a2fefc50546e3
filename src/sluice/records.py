"""Small frozen references to data in a store. They travel between stages; the data does not."""

import hashlib
from typing import Literal

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable, and strict about unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


class ObjectRef(Record):
    """An immutable object, by its key below the store's root, and the hash that it must have."""

    key: str
    sha256: str
    size: int


class Partition(Record):
    """Consecutive rows of a batch.

    `images` is a Parquet table with the bytes that are screened and served. `originals` hold the bytes that
    arrived, for the rows where the two differ.
    """

    images: ObjectRef
    originals: tuple[ObjectRef, ...] = ()
    first_row: int
    rows: int


class Batch(Record):
    """An ingested batch. `id` is the hash of its bytes and labels, in order."""

    id: str
    name: str
    rows: int
    rejected: int
    partitions: tuple[Partition, ...]
    notes: tuple[str, ...] = ()


class Segment(Record):
    """Images that joined a dataset together. `members` is a Parquet table that points into `partitions`."""

    kind: Literal["trusted", "holdout", "watchlist", "batch", "release"]
    name: str
    batch_id: str
    run_id: str
    count: int
    members: ObjectRef
    partitions: tuple[Partition, ...]
