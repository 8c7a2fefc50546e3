"""A batch in the store: Parquet tables of consecutive rows, with the served and the original bytes."""

import hashlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sluice.images.decode import all_to_pixels, encode_png, image_id
from sluice.images.threads import decoding_threads, ordered_map
from sluice.records import ObjectRef, Partition
from sluice.store.dataset import Dataset
from sluice.store.objects import Store
from sluice.store.tables import read_table, table_of

PARTITION_SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("source", pa.string()),
        ("sha256", pa.string()),  # of the bytes that arrived
        ("label", pa.string()),  # as given
        ("source_id", pa.string()),
        ("extra", pa.string()),  # the other columns, as a JSON object; null if there are none
        ("error", pa.string()),  # null if the image is readable; if not, the columns below are
        ("image_id", pa.string()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("image", pa.binary()),  # the served bytes
    ]
)
ROW_COLUMNS = [name for name in PARTITION_SCHEMA.names if name != "image"]
_ORIGINALS_SCHEMA = pa.schema([("sha256", pa.string()), ("original", pa.binary())])
_ROW_GROUP_BYTES = 2**20
# Each holds a whole partition while it checks the hash.
READ_THREADS = 2


class PartitionReader:
    """Reads one partition, once, and decodes each image at most once."""

    def __init__(self, store: Store, partition: Partition) -> None:
        self.store = store
        self.partition = partition
        self._pixels: dict[int, np.ndarray] = {}

    @cached_property
    def table(self) -> pa.Table:
        return read_table(self.store, self.partition.images)

    @classmethod
    def just_written(
        cls, store: Store, partition: Partition, rows: pa.Table, pixels: dict[int, np.ndarray]
    ) -> "PartitionReader":
        """Return a reader that has the rows and their pixels, by offset, already."""
        reader = cls(store, partition)
        reader.table, reader._pixels = rows, pixels
        return reader

    def images(self, offsets: Sequence[int]) -> list[bytes]:
        """Return the served bytes of readable rows."""
        column = self.table["image"]
        return [column[int(offset)].as_py() for offset in offsets]

    def pixels(self, offsets: Sequence[int]) -> list[np.ndarray]:
        """Return the pixels of readable rows. The arrays are shared between calls: do not change them."""
        wanted = [int(offset) for offset in offsets]
        missing = sorted(set(wanted) - self._pixels.keys())
        if missing:
            self._pixels.update(zip(missing, all_to_pixels(self.images(missing)), strict=True))
        return [self._pixels[offset] for offset in wanted]

    def original(self, offset: int) -> bytes:
        """Return the bytes that arrived: none for a file that was missing or refused unread."""
        sha256 = self.table["sha256"][offset].as_py()
        served = self.table["image"][offset].as_py() or b""
        if hashlib.sha256(served).hexdigest() == sha256:
            return served
        for ref in self.partition.originals:
            originals = read_table(self.store, ref)
            if sha256 in (hashes := originals["sha256"].to_pylist()):
                return originals["original"][hashes.index(sha256)].as_py()
        raise LookupError("a washed image's original is in the partition that it was washed from")


def image_spans(partition: bytes) -> list[tuple[int, int]]:
    """Return where in a partition's file each row's image starts and ends. They lie there uncompressed."""
    spans, end = [], 0
    for image in pq.ParquetFile(pa.BufferReader(partition)).read(["image"])["image"].to_pylist():
        image = image or b""
        # Within a page, only its four-byte length comes between one image and the next.
        start = end + 4 if image and partition.startswith(image, end + 4) else partition.index(image, end)
        end = start + len(image)
        spans.append((start, end))
    return spans


def read_rows(store: Store, partitions: Sequence[Partition]) -> pa.Table:
    """Return every row without its image, and with its place: `partition` and `offset`."""
    places = pa.schema([("partition", pa.int32()), ("offset", pa.int32())])
    schema = pa.schema([*map(PARTITION_SCHEMA.field, ROW_COLUMNS), *places])
    tables = [pa.Table.from_batches([], schema)]
    read = ordered_map(lambda each: read_table(store, each.images, ROW_COLUMNS), partitions, READ_THREADS)
    for index, rows in enumerate(read):
        place = table_of([(index, offset) for offset in range(rows.num_rows)], places)
        tables.append(pa.Table.from_arrays([*rows.columns, *place.columns], schema=schema))
    return pa.concat_tables(tables)


def write_partition(dataset: Dataset, rows: pa.Table, originals: Sequence[ObjectRef] = ()) -> Partition:
    rows = rows.select(PARTITION_SCHEMA.names)
    file = _ImageFile(rows.schema)
    file.add(rows)
    return Partition(
        images=file.store_in(dataset),
        originals=tuple(originals),
        first_row=rows["row"][0].as_py(),
        rows=rows.num_rows,
    )


class Originals:
    """Collects files as they arrived, by their hashes, into one object.

    A large file is encoded at once, while it is in the processor's cache, and its memory serves the next.
    """

    def __init__(self) -> None:
        self.size = 0
        self._file = _ImageFile(_ORIGINALS_SCHEMA)
        self._held: set[str] = set()
        self._group: list[tuple[str, bytes]] = []
        self._encoded = 0

    def add(self, sha256: str, data: bytes) -> None:
        if sha256 not in self._held:
            self._held.add(sha256)
            self._group.append((sha256, data))
            self.size += len(data)
        if self.size - self._encoded >= _ROW_GROUP_BYTES:
            self._encode()

    def store_in(self, dataset: Dataset) -> ObjectRef:
        self._encode()
        ref = self._file.store_in(dataset)
        dataset.store.shelve(ref.key)
        return ref

    def _encode(self) -> None:
        if self._group:
            self._file.add(table_of(self._group, _ORIGINALS_SCHEMA))
        self._group, self._encoded = [], self.size


class _ImageFile:
    """Images are compressed already, so their column is written as it is. `image_spans` needs that."""

    def __init__(self, schema: pa.Schema) -> None:
        self._sink = pa.BufferOutputStream()  # Arrow reuses its memory; fresh pages cost more than the copy.
        compression = {field.name: "none" if field.type == pa.binary() else "zstd" for field in schema}
        self._writer = pq.ParquetWriter(
            self._sink, schema, compression=compression, use_dictionary=False, write_statistics=False
        )

    def add(self, rows: pa.Table) -> None:
        self._writer.write_table(rows)

    def store_in(self, dataset: Dataset) -> ObjectRef:
        self._writer.close()
        return dataset.store.write(dataset.objects, memoryview(self._sink.getvalue()), ".parquet")


def replace_images(rows: pa.Table, pixels: Sequence[np.ndarray]) -> pa.Table:
    """Return partition rows that serve other pixels, such as washed ones."""
    threads = decoding_threads(sum(image.nbytes for image in pixels), len(pixels))
    described = ordered_map(
        lambda image: (image_id(image), image.shape[1], image.shape[0], encode_png(image)), pixels, threads
    )
    fields = pa.schema(map(PARTITION_SCHEMA.field, ("image_id", "width", "height", "image")))
    for field, column in zip(fields, table_of(list(described), fields).columns, strict=True):
        rows = rows.set_column(rows.schema.get_field_index(field.name), field, column)
    return rows
