"""Ingest: read a batch once, decode it, and store it as partitions."""

import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from sluice.errors import InputError
from sluice.images.config import InputConfig
from sluice.images.decode import image_id
from sluice.images.entries import Entry
from sluice.images.serve import strict_decoding
from sluice.images.sources import Decoded, chunks, decode_chunk, open_source
from sluice.progress import track
from sluice.records import Batch, ObjectRef, Partition
from sluice.stages.run import Mapper, Run
from sluice.store.dataset import Dataset
from sluice.store.partitions import PARTITION_SCHEMA, Originals, PartitionReader, write_partition
from sluice.store.tables import table_of

# Later stages hold a partition's pixels in memory.
PARTITION_PIXELS = 20_000_000
PARTITION_BYTES = 2**26
_ORIGINALS_BYTES = 28_000_000  # With one more photograph, this fits a buffer of 32 MiB.

Written = Callable[[PartitionReader], None]


class Stored(NamedTuple):
    """What became of a chunk. `identity` is its share of what the batch's id is the hash of."""

    partitions: list[Partition]
    identity: bytes
    rejected: int
    first_problem: str | None


def ingest(
    run: Run,
    source: Any,
    *,
    working_size: int,
    labelled: bool = True,
    mapper: Mapper = map,
    written: Written | None = None,
) -> Batch:
    """Store a batch: a path, an s3:// URL or a torch Dataset.

    No later stage looks at the source again, so a file that is replaced meanwhile changes nothing.
    `written` gets each partition at once, with its pixels decoded, in the process that wrote it.
    """
    config = run.settings.model_copy(update={"working_size": working_size})
    partitions: list[Partition] = []
    identity, rejected, problem = hashlib.sha256(), 0, None
    with open_source(source, config, labelled=labelled, classes=_known_classes(run.dataset)) as opened:
        work = _numbered(chunks(opened.entries, config))
        first = next(work, None)  # A source knows its size once it has begun.
        if first is None:
            raise InputError(f"{opened.name} holds no images. {' '.join(opened.notes)}".strip())
        with track("Ingest", opened.count) as advance:
            for stored in mapper(partial(_store_chunk, run, config, written), chain([first], work)):
                partitions += stored.partitions
                identity.update(stored.identity)
                rejected += stored.rejected
                problem = problem or stored.first_problem
                advance(sum(partition.rows for partition in stored.partitions))
    rows = sum(partition.rows for partition in partitions)
    if rejected == rows:
        raise InputError(
            f"{opened.name} has no usable image among its {rows:,} inputs. The first, {problem}."
        )
    return Batch(
        id=identity.hexdigest(),
        name=opened.name,
        rows=rows,
        rejected=rejected,
        partitions=tuple(partitions),
        notes=tuple(opened.notes),
    )


def _known_classes(dataset: Dataset) -> tuple[str, ...]:
    try:
        return dataset.current().guard.classes
    except InputError:  # `init` has yet to make the first version.
        return ()


def _numbered(pieces: Iterator[list[Entry]]) -> Iterator[tuple[int, list[Entry]]]:
    first_row = 0
    for chunk in pieces:
        yield first_row, chunk
        first_row += len(chunk)


def _store_chunk(
    run: Run, config: InputConfig, written: Written | None, work: tuple[int, list[Entry]]
) -> Stored:
    first_row, chunk = work
    identity, problems = [], []
    with ThreadPoolExecutor(1) as background, strict_decoding():
        writer = _PartitionWriter(run.dataset, background, written)
        for row, decoded in enumerate(decode_chunk(chunk, config), first_row):
            sha256 = hashlib.sha256(decoded.data).hexdigest()
            writer.add(row, sha256, decoded)
            identity.append(f"{sha256} {json.dumps(decoded.entry.label)}\n")
            if decoded.error:
                problems.append(f"{decoded.entry.source[:200]!r}: {decoded.error}")
        writer.flush()
    return Stored(writer.partitions, "".join(identity).encode(), len(problems), next(iter(problems), None))


class _PartitionWriter:
    """Collects rows, and writes them out whenever they reach a bound."""

    def __init__(self, dataset: Dataset, background: Executor, written: Written | None) -> None:
        self.dataset, self._background, self._written = dataset, background, written
        self.partitions: list[Partition] = []
        self._rows: list[tuple[Any, ...]] = []
        self._decoded: dict[int, np.ndarray] = {}
        self._originals = Originals()
        self._written_originals: list[Future[ObjectRef]] = []
        self._pixels = self._bytes = 0

    def add(self, row: int, sha256: str, decoded: Decoded) -> None:
        entry, data, served, error = decoded
        image: tuple[Any, ...] = (None, None, None, None)
        if served:
            height, width, _ = served.pixels.shape
            image = (image_id(served.pixels), width, height, served.data)
            if self._written:
                self._decoded[len(self._rows)] = served.pixels
            self._pixels += width * height
            self._bytes += len(served.data)
        self._rows.append(
            (row, entry.source, sha256, entry.label, entry.source_id, entry.extra, error, *image)
        )
        if data and not (served and served.data == data):
            self._originals.add(sha256, data)
        if self._pixels >= PARTITION_PIXELS or self._bytes >= PARTITION_BYTES:
            self.flush()
        elif self._originals.size >= _ORIGINALS_BYTES:
            self._flush_originals()

    def flush(self) -> None:
        self._flush_originals()
        if self._rows:
            rows = table_of(self._rows, PARTITION_SCHEMA)
            originals = [each.result() for each in self._written_originals]
            self.partitions.append(write_partition(self.dataset, rows, originals))
            if self._written:
                store, partition = self.dataset.store, self.partitions[-1]
                self._written(PartitionReader.just_written(store, partition, rows, self._decoded))
        self._rows, self._decoded, self._written_originals, self._pixels, self._bytes = [], {}, [], 0, 0

    def _flush_originals(self) -> None:
        if self._originals.size:
            # Decoding goes on while the store is written to, but no further than the next object.
            wait(self._written_originals[-1:])
            self._written_originals.append(self._background.submit(self._originals.store_in, self.dataset))
            self._originals = Originals()
