"""Parquet tables in a store."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sluice.records import ObjectRef
from sluice.store.objects import Store


def table_of(rows: Sequence[Sequence[Any]], schema: pa.Schema) -> pa.Table:
    return pa.table([[row[index] for row in rows] for index in range(len(schema))], schema=schema)


def table_bytes(table: pa.Table) -> bytes:
    """Encode a table. Binary columns hold images, which are compressed already and seldom repeat."""
    sink = pa.BufferOutputStream()
    binary = (pa.binary(), pa.large_binary())
    plain = [field.name for field in table.schema if field.type not in binary]
    pq.write_table(table, sink, compression="zstd", use_dictionary=plain, write_statistics=plain)
    return sink.getvalue().to_pybytes()


def write_table(store: Store, folder: str, table: pa.Table) -> ObjectRef:
    return store.write(folder, table_bytes(table), ".parquet")


def read_table(store: Store, ref: ObjectRef, columns: Sequence[str] | None = None) -> pa.Table:
    """Read a table, after checking its hash."""
    # `pq.read_table` would import pyarrow.dataset, and with it pandas.
    file = pq.ParquetFile(pa.BufferReader(store.read(ref)))
    return file.read(columns=None if columns is None else list(columns))
