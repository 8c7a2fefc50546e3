"""Arrow tables from Python values, without `pyarrow.array`: that imports pandas, which is slow to load."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa


def table_of(rows: Sequence[Sequence[Any]], schema: pa.Schema) -> pa.Table:
    """Build a table of text, bytes and signed integers, any of which may be None."""
    columns = [array_of([row[index] for row in rows], field.type) for index, field in enumerate(schema)]
    return pa.Table.from_arrays(columns, schema=schema)


def array_of(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    present = np.packbits(np.array([value is not None for value in values], bool), bitorder="little")
    buffers: list[Any]
    if pa.types.is_signed_integer(kind):
        buffers = [np.array([value or 0 for value in values], f"int{kind.bit_width}")]
    else:
        cells = [value.encode() if isinstance(value, str) else value or b"" for value in values]
        offsets = np.cumsum([0, *map(len, cells)])
        if offsets[-1] >= 2**31:
            raise OverflowError("an Arrow array holds less than 2 GiB")
        buffers = [offsets.astype(np.int32), b"".join(cells)]
    return pa.Array.from_buffers(kind, len(values), [pa.py_buffer(part) for part in (present, *buffers)])
