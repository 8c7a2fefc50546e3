"""The inputs of a batch, before they are read."""

import json
import math
from base64 import b64encode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sluice.images.files import File, Refused, printable, too_many_bytes
from sluice.images.serve import Unreadable


class Entry(NamedTuple):
    """One input, which will end as one verdict. `extra` is its other columns, as a JSON object."""

    source: str
    label: str | None
    content: bytes | File
    source_id: str | None = None
    extra: str | None = None

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.size

    @property
    def remote(self) -> bool:
        return isinstance(self.content, File) and self.content.remote

    def loaded(self, limit: int) -> "Entry":
        """Return the entry with its bytes, or with a `Refused` that says why it has none."""
        if isinstance(self.content, bytes):
            return self if self.size <= limit else self._replace(content=Refused(too_many_bytes(limit)))
        try:
            return self._replace(content=self.content.read_all(limit))
        except Unreadable as error:
            return self._replace(content=Refused(str(error)))


@dataclass
class Source:
    """A batch's entries, in order. `notes` are for the user, and complete once the entries have been read."""

    name: str
    entries: Iterator[Entry]
    count: int | None = None
    notes: list[str] = field(default_factory=list)


def cell_text(value: Any) -> str | None:
    """Return a label or an id as text, or None if the cell is empty."""
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, float):
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return None if value is None or not str(value).strip() else printable(str(value))


def extra_json(columns: Mapping[str, Any]) -> str | None:
    return printable(json.dumps(columns, ensure_ascii=False, default=_as_text)) if columns else None


def _as_text(value: Any) -> str:
    return b64encode(value).decode() if isinstance(value, bytes) else str(value)


def examples(names: list[str]) -> str:
    """Name the first few of many things."""
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(printable(name[:80]) for name in names[:3]) + more
