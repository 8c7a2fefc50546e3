"""Which column of a table holds the image, the label and the sender."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sluice.errors import InputError
from sluice.images.config import InputConfig

# Usual names, compared without case or punctuation. An earlier group wins; two from one group are ambiguous.
_IMAGE_NAMES = (
    "image img",
    "path filepath imagepath imgpath relativepath",
    "filename file imagefile imagefilename imagename imgname fname images",
    "bytes imagebytes jpg jpeg png picture photo",
    "imageid imgid",
    "id name",
)
_LABEL_NAMES = (
    "label",
    "labels class classname classlabel labelname category categoryname finelabel target",
    "labelid classid classindex classidx categoryid",
    "species breed tag annotation choice",
)
_SOURCE_NAMES = (
    "sourceid",
    "annotator",
    "annotatorid",
    "workerid",
    "contributor",
    "uploader",
    "vendor",
    "source",
)


class MissingColumn(InputError):
    """A table lacks a column that a label table has. In a folder of images it may be a stray file."""


class Columns(NamedTuple):
    image: str
    label: str | None
    source: str | None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def _matches(names: Sequence[str], chosen: str | None, usual: Sequence[str]) -> list[str]:
    if chosen in names:
        return [name for name in names if name == chosen]
    for group in usual if chosen is None else [_plain(chosen)]:
        if found := [name for name in names if _plain(name) in group.split()]:
            return found
    return []


def header_score(names: Sequence[str], config: InputConfig) -> int:
    """Count how many of the image and label columns a row names."""
    image = _matches(names, config.image_column, _IMAGE_NAMES)
    return bool(image) + bool(_matches(names, config.label_column, _LABEL_NAMES))


def choose_columns(table: str, names: Sequence[str], config: InputConfig) -> Columns:
    def choose(role: str, chosen: str | None, usual: Sequence[str]) -> str | None:
        found = _matches(names, chosen, usual)
        if len(found) > 1:
            fix = "Rename one" if found[0] == found[1] else f"Choose one with --{role}-column"
            raise InputError(f"In {table}, the {role} could be column {found[0]!r} or {found[1]!r}. {fix}.")
        if not found and (chosen is not None or role == "image"):
            raise missing_column(table, names, role, chosen)
        return found[0] if found else None

    image = choose("image", config.image_column, _IMAGE_NAMES)
    assert image is not None
    return Columns(
        image,
        choose("label", config.label_column, _LABEL_NAMES),
        choose("source", config.source_column, _SOURCE_NAMES),
    )


def missing_column(table: str, names: Sequence[str], role: str, chosen: str | None = None) -> InputError:
    shown = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
    lack = f"no {role} column" if chosen is None else f"no column {chosen!r}"
    option = "source_column" if role == "source" else f"--{role}-column"
    # A column that the user asked for by name is never quietly done without.
    kind = MissingColumn if chosen is None else InputError
    return kind(f"{table} has {lack} (its columns: {shown}). Give it a header row, or set {option}.")
