"""Rows of CSV, TSV, JSON Lines and Parquet files. In the text formats, every label stays text."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sluice.errors import InputError
from sluice.images.archives import check_expansion
from sluice.images.columns import MissingColumn, header_score
from sluice.images.config import InputConfig
from sluice.images.files import File, Refused, too_many_entries
from sluice.images.serve import Unreadable

PARQUET_SUFFIXES = (".parquet", ".pq")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 30
_REMARKS = ("# ", "// ", "```")
_BATCH_BYTES = 2**26
_BATCH_ROWS = 64

# A row's line or number in its file, and its cells or why it has none.
Row = tuple[int, dict[str, Any] | Refused]


@dataclass
class Table:
    """`class_names` gives the names behind Hugging Face's integer ClassLabel columns."""

    names: list[str]
    rows: Iterator[Row]
    count: int | None = None
    class_names: dict[str, list[str]] = field(default_factory=dict)


@contextmanager
def open_table(name: str, file: File, config: InputConfig) -> Iterator[Table]:
    try:
        if name.lower().endswith(PARQUET_SUFFIXES):
            with file.open() as stream:
                yield _parquet(name, stream, file.size, config)
        else:
            text = _text(name, file.read_all(config.max_file_bytes))
            if text.count("\n") > 2 * config.max_entries + _MAX_TITLE_LINES:
                raise too_many_entries(config.max_entries)
            is_json = name.lower().endswith((".jsonl", ".ndjson"))
            yield _json_lines(name, text) if is_json else _delimited(name, text, config)
    except Unreadable as error:
        raise InputError(f"Cannot read {name}: {error}.") from None


def _text(name: str, data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f'{name} is not UTF-8 text (line {line}). Save it as UTF-8; in Excel, as "CSV UTF-8".'
        ) from None
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    return text


def _lines(text: str) -> io.TextIOWrapper:
    """Split at LF, CRLF and CR only: `splitlines` would also split inside a label."""
    return io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", newline="")


def _delimited(name: str, text: str, config: InputConfig) -> Table:
    lines = _lines(text)
    top = list(islice(lines, _MAX_TITLE_LINES))
    candidates = []
    for number, line in enumerate(top):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = [
                    cell.strip()
                    for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                ]
                if any(cells):
                    # The header is the first line that names the most of the columns that we need.
                    candidates.append(((header_score(cells, config), -number, len(cells)), delimiter, cells))
    if not candidates:
        raise MissingColumn(f"{name} is empty.")
    (_, number, _), delimiter, header = max(candidates, key=lambda candidate: candidate[0])
    start = 1 - number
    rows = _delimited_rows(name, islice(_lines(text), start, None), start, delimiter, header)
    return Table([column for column in header if column], rows)


def _delimited_rows(
    name: str, lines: Iterator[str], start: int, delimiter: str, header: list[str]
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    keys = [
        column if column and column not in header[:index] else f"column_{index + 1}"
        for index, column in enumerate(header)
    ]
    line = start + 1
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if stripped and stripped[0].startswith(_REMARKS) and not any(stripped[1:]):
                pass
            elif any(stripped[len(header) :]):
                yield (
                    line,
                    Refused(f"the row has more cells than the header: quote text that holds {delimiter!r}"),
                )
            elif any(stripped) and stripped != header:  # Files that were joined repeat their header.
                named = zip(keys, header, cells, strict=False)
                yield line, {key: cell or None for key, column, cell in named if column or cell}
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name} is malformed from line {line} ({error}). Check its quotation marks."
        ) from None


def _json_lines(name: str, text: str) -> Table:
    def rows() -> Iterator[Row]:
        for number, line in enumerate(_lines(text), 1):
            if (line := line.strip().removesuffix(",")) and not line.startswith(_REMARKS):
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    row = None
                yield number, row if isinstance(row, dict) else Refused("the line is not a JSON object")

    names = {key: None for _, row in rows() if isinstance(row, dict) for key in row}
    if not names:
        raise MissingColumn(f"{name} has no line that is a JSON object. Write one object on each line.")
    return Table(list(names), rows())


def _parquet(name: str, stream: Any, size: int, config: InputConfig) -> Table:
    with _parquet_errors(name):
        # With a buffer, a row group of any size is read a page at a time.
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        schema = file.schema_arrow
    if file.metadata.num_rows > config.max_entries:
        raise too_many_entries(config.max_entries)
    check_expansion(name, size, sum(group.total_byte_size for group in groups), config)

    def rows() -> Iterator[Row]:
        number = expanded = 0
        with _parquet_errors(name):
            for index, group in enumerate(groups):
                for batch in file.iter_batches(_batch_rows(group), [index], use_threads=False):
                    check_expansion(name, size, expanded := expanded + batch.nbytes, config)
                    yield from enumerate(batch.to_pylist(), number)
                    number += batch.num_rows

    return Table(schema.names, rows(), file.metadata.num_rows, _class_names(schema))


def _batch_rows(group: pq.RowGroupMetaData) -> int:
    """Return how many rows fit in memory at once, even if each repeats the largest value that it can."""
    row_bytes = group.total_byte_size // max(1, group.num_rows)
    for column in map(group.column, range(group.num_columns)):
        if "DELTA_BYTE_ARRAY" in column.encodings:
            row_bytes += column.total_uncompressed_size
        elif column.has_dictionary_page:
            dictionary = column.data_page_offset - column.dictionary_page_offset
            row_bytes += dictionary + max(0, column.total_uncompressed_size - column.total_compressed_size)
    return min(max(1, _BATCH_BYTES // max(1, row_bytes)), _BATCH_ROWS)


@contextmanager
def _parquet_errors(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{name} cannot be read as Parquet ({cause}). Write or send it again.") from None


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {column: list(feature["names"]) for column, feature in features.items() if "names" in feature}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}
