"""Make text from a batch safe to show."""

import re
from collections.abc import Sequence

# Control characters drive terminals, direction overrides disguise names, and surrogates cannot be encoded.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return `text` on one line, with unprintable characters spelt out as in a Python literal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clip(text: str, limit: int) -> str:
    """Return printable text of at most `limit` characters. It keeps both ends, where names differ."""
    text = printable(text if len(text) <= 2 * limit else text[:limit] + text[-limit:])
    if len(text) <= limit:
        return text
    tail = (limit - 1) // 2
    return f"{text[: limit - 1 - tail]}…{text[-tail:]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
