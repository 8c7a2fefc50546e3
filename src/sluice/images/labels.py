"""From labels as they were typed to a dataset's classes."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from sluice.errors import InputError


def _tidy(label: str) -> str:
    """Drop the differences that nobody can see: how accents are composed, and space at the ends."""
    return unicodedata.normalize("NFC", label).strip(" \t\r\n\u00a0\u200b\u3000\ufeff")


def _loose(label: str) -> str:
    """Drop letter case too, and the choice between space and underscore."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", _tidy(label)).casefold())


def class_names(given: Iterable[str | None]) -> tuple[str, ...]:
    """Return the classes of a trusted set, in the order that torchvision's ImageFolder gives them."""
    names = {_tidy(label) for label in set(given) if label is not None} - {""}
    for spellings in _by_loose_name(names).values():
        # Single letters are the one common case of classes that differ by case alone.
        if len(spellings) > 1 and len(spellings[0]) > 1:
            raise InputError(
                f"The trusted labels {spellings[0]!r} and {spellings[1]!r} differ only in case or spacing. "
                "Spell them alike if they are one class, or rename one if they are two."
            )
    return tuple(sorted(names))


def resolve_labels(given: Sequence[str | None], classes: Sequence[str]) -> list[str | None]:
    """Return each label's class: the same name, else the only one that differs in case or spacing."""
    exact, loose = set(classes), _by_loose_name(classes)

    def resolve(label: str) -> str | None:
        if _tidy(label) in exact:
            return _tidy(label)
        # pandas writes the class 3 as 3.0 once its column has a gap.
        matches = loose.get(_loose(label)) or loose.get(re.sub(r"^(-?\d+)\.0$", r"\1", _tidy(label)), [])
        return matches[0] if len(matches) == 1 else None

    resolved = {label: None if label is None else resolve(label) for label in set(given)}
    return [resolved[label] for label in given]


def nearest_class(label: str | None, classes: Sequence[str]) -> str | None:
    """Return the class whose name is most like an unknown label, or None if none is like it at all."""
    loose = _by_loose_name(classes)
    close = difflib.get_close_matches(_loose(label or "")[:200], loose, n=1, cutoff=0.01)
    return loose[close[0]][0] if close else None


def _by_loose_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in sorted(names):
        groups[_loose(name)].append(name)
    return dict(groups)
