"""The rows of an export: each image with its label, where it came from, and the columns that came with it."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from sluice.store.manifest import Manifest
from sluice.store.objects import Store
from sluice.store.segments import iter_members

OWN_COLUMNS = pa.schema(
    [
        ("label", pa.string()),
        ("class_index", pa.int64()),
        ("sha256", pa.string()),
        ("washed", pa.bool_()),
        ("batch", pa.string()),
        ("batch_path", pa.string()),
    ]
)
# Past this, as when every JSON line has keys of its own, they stay together in one column of JSON.
MAX_EXTRA_COLUMNS = 500


class Piece(NamedTuple):
    """A partition's worth of served images, and a row for each."""

    images: list[bytes]
    rows: pa.Table


class Rows:
    """Reads a version twice: first to learn the extra columns and their types, which all pieces share."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest
        self._types = self._extra_types()
        taken = {"image", *OWN_COLUMNS.names}
        extras = {"extra": None} if self._types is None else self._types
        fields = [(_free_name(name, taken), kind or pa.string()) for name, kind in extras.items()]
        self.schema = pa.schema([*OWN_COLUMNS, *fields])

    def _extra_types(self) -> dict[str, pa.DataType | None] | None:
        """Return each extra column's type, or None for one that only text can hold."""
        types: dict[str, pa.DataType | None] = {}
        for segment in self.manifest.segments:
            for members, reader in iter_members(self.store, segment):
                extras = _parsed(reader.table["extra"].take(members["offset"]))
                for name in {name: None for extra in extras for name in extra}:
                    if (known := types.get(name, pa.null())) is not None:
                        types[name] = _widened(known, [extra.get(name) for extra in extras])
                    if len(types) > MAX_EXTRA_COLUMNS:
                        return None
        return types

    def pieces(self) -> Iterator[Piece]:
        indices = {name: index for index, name in enumerate(self.manifest.guard.classes)}
        for segment in self.manifest.segments:
            for members, reader in iter_members(self.store, segment):
                own = members.to_pydict()
                columns = [
                    own["label"],
                    [indices[label] for label in own["label"]],
                    own["sha256"],
                    [now != before for now, before in zip(own["image_id"], own["original_id"], strict=True)],
                    [segment.name] * members.num_rows,
                    own["source"],
                    *self._extra_columns(reader.table["extra"].take(members["offset"])),
                ]
                rows = pa.table(dict(zip(self.schema.names, columns, strict=True)), self.schema)
                yield Piece(reader.images(own["offset"]), rows)

    def _extra_columns(self, texts: pa.ChunkedArray) -> Iterator[list[Any]]:
        if self._types is None:
            yield texts.to_pylist()
            return
        extras = _parsed(texts)
        for name, kind in self._types.items():
            values = [extra.get(name) for extra in extras]
            yield values if kind is not None else list(map(_as_text, values))


def _parsed(texts: pa.ChunkedArray) -> list[dict[str, Any]]:
    return [json.loads(text) if text else {} for text in texts.to_pylist()]


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _widened(known: pa.DataType, values: list[Any]) -> pa.DataType | None:
    """Return a type that holds these values and the earlier ones without loss, if there is one."""
    try:
        found = pa.array(values).type
    except (pa.ArrowException, OverflowError):
        return None
    # Records could name files for a loader to open, and an empty one cannot be written to Parquet.
    if "struct" in str(found):
        return None
    if pa.types.is_null(found) or found == known:
        return known
    return found if pa.types.is_null(known) else None


def _free_name(name: str, taken: set[str]) -> str:
    """Keep a sender's column from standing in for one of ours. DuckDB ignores case in names."""
    # Hugging Face's image loader opens whatever path a column with such a name holds.
    name = f"{name}_" if name.endswith(("file_name", "file_names")) else name
    while not name or name.casefold() in taken:
        name = f"extra_{name}"
    taken.add(name.casefold())
    return name
