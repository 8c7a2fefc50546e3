"""The entries that a label table lists: images held in its cells, or files named in them."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from sluice.images.columns import Columns
from sluice.images.entries import Entry, cell_text, extra_json
from sluice.images.files import OUTSIDE, File, Folder, LocalFolder, Refused, printable
from sluice.images.folders import IMAGE_SUFFIXES, Found, is_split
from sluice.images.tables import PARQUET_SUFFIXES, Table


@dataclass
class Lookup:
    """Finds the files that rows name, and remembers which were named."""

    root: Folder
    listed: set[int] = field(default_factory=set)
    folders: set[tuple[str, ...]] = field(default_factory=set)

    def find(self, table: Found, written: str) -> tuple[str, File]:
        """Return the path within the batch, and the file or why there is none."""
        path = written.strip().replace("\\", "/")
        if re.match(r"[A-Za-z][\w+]+://", path):
            return written, Refused("the row gives a URL, which is never fetched: put the file in the batch")
        if re.match(r"/|[A-Za-z]:/", path):
            top = (
                self.root.path.replace("\\", "/").rstrip("/") + "/"
                if isinstance(self.root, LocalFolder)
                else None
            )
            if top is None or not path.startswith(top):
                return written, Refused(f"{OUTSIDE}: write it relative to the table")
            path = "../" * len(table.folders) + path.removeprefix(top).lstrip("/")
        plain = posixpath.normpath(posixpath.join(*table.folders, path))
        if plain.split("/")[0] == "..":
            return written, Refused(OUTSIDE)
        for candidate in _candidates(table, path, plain):
            if found := self.root.find(candidate.split("/")):
                parts, file = found
                self.listed.add(id(file))
                self.folders.add(tuple(parts[:-1]))
                return "/".join(parts), file
        return plain, Refused("the file is missing")

    def unlisted_beside_listed(self) -> list[str]:
        """Return the paths of images that no row named, in the folders that rows led to."""
        paths = []
        for parts in sorted(self.folders):
            folder: Any = self.root
            for part in parts:
                folder = folder.children[part]
            for name, file in sorted(folder.children.items()):
                if id(file) not in self.listed and name.lower().endswith(IMAGE_SUFFIXES) and name[:2] != "._":
                    paths.append("/".join((*parts, name)))
        return paths


def _candidates(table: Found, path: str, plain: str) -> Iterator[str]:
    """Yield the path as written, then the usual ways in which tables shorten one."""
    yield plain
    beside = [
        posixpath.join(*table.folders, folder, path) for folder in ("images", table.name.rpartition(".")[0])
    ]
    shortened = [posixpath.normpath(candidate) for candidate in beside]
    if table.folders:  # As in annotations/labels.csv, whose paths start at the top.
        shortened += map(posixpath.normpath, (path, f"images/{path}"))
    yield from shortened
    if not path.lower().endswith(IMAGE_SUFFIXES):
        yield from (stem + suffix for stem in (plain, *shortened) for suffix in IMAGE_SUFFIXES[:8])


def path_columns(table: Found) -> dict[str, str]:
    """Return the columns that a table's own path gives: its split, and Hive's `name=value` folders."""
    pairs = (printable(folder).split("=", 1) for folder in table.folders if "=" in folder)
    columns = {name: unquote(value) for name, value in pairs}
    for name in (re.split(r"[-.]", table.name)[0], *table.folders):
        if is_split(name):
            columns.setdefault("split", printable(name))
    return columns


def table_entries(
    found: Found, table: Table, columns: Columns, lookup: Lookup, fallback: dict[int, str | None]
) -> Iterator[Entry]:
    """`fallback` has the label that each file's folder gives it, for a table without labels."""
    constants = path_columns(found)
    unit = "row" if found.name.lower().endswith(PARQUET_SUFFIXES) else "line"
    for number, cells in table.rows:
        where = f"{found.path}, {unit} {number}"
        if isinstance(cells, Refused):
            yield Entry(where, None, cells)
            continue
        row = constants | cells
        for column, names in table.class_names.items():
            if isinstance(index := row.get(column), int):
                row[column] = names[index] if 0 <= index < len(names) else None
        source, content = _image(row.pop(columns.image, None), found, lookup)
        label = cell_text(row.pop(columns.label, None)) if columns.label else fallback.get(id(content))
        source_id = cell_text(row.get(columns.source)) if columns.source else None
        yield Entry(printable(source or where), label, content, source_id, extra_json(row))


def _image(cell: Any, table: Found, lookup: Lookup) -> tuple[str | None, bytes | File]:
    data, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, cell)
    if isinstance(data, bytes):
        return path if isinstance(path, str) else None, data
    if isinstance(path, str | int) and str(path).strip():
        return lookup.find(table, str(path))
    return None, Refused("the row has neither an image nor a path")
