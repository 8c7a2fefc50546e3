"""A folder's files in natural order, and the labels that their folders give them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from natsort import natsort_keygen

from sluice.errors import InputError
from sluice.images.archives import ARCHIVE_SUFFIXES, MAX_DEPTH
from sluice.images.entries import Entry, examples, extra_json
from sluice.images.files import File, Folder, Refused, is_litter, printable, too_many_entries
from sluice.images.labels import resolve_labels
from sluice.images.serve import Unreadable
from sluice.images.threads import DOWNLOAD_THREADS, ordered_map

# The last few cannot be decoded, but are meant as images: each gets a verdict that says so.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm"),
    *(".jpe", ".jfif", ".mpo", ".apng", ".pnm", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".dcm"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq")
_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0\0\0\0|P[1-6]\s+[#\d]", re.DOTALL
)
_SPLIT = re.compile(
    r"(\w+_)?(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?)([-_ ]?(set|data|images|\d+))?", re.IGNORECASE
)
_natural = natsort_keygen()


class Found(NamedTuple):
    folders: tuple[str, ...]
    name: str
    file: File

    @property
    def path(self) -> str:
        return printable("/".join((*self.folders, self.name)))


@dataclass
class Contents:
    """The files of a batch by kind, each in natural path order."""

    images: list[Found] = field(default_factory=list)
    tables: list[Found] = field(default_factory=list)
    archives: list[Found] = field(default_factory=list)
    others: list[Found] = field(default_factory=list)


def is_split(name: str) -> bool:
    return _SPLIT.fullmatch(name) is not None


def list_contents(root: Folder, max_entries: int) -> Contents:
    found = []
    for item in _walk(root, ()):
        found.append(item)
        if len(found) > max_entries:
            raise too_many_entries(max_entries)
    contents = Contents()
    unnamed = any(item.file.remote and not item.name.lower().endswith(IMAGE_SUFFIXES) for item in found)
    for item, kind in zip(found, ordered_map(_kind, found, DOWNLOAD_THREADS if unnamed else 1), strict=True):
        getattr(contents, kind).append(item)
    return contents


def _walk(folder: Folder, path: tuple[str, ...]) -> Iterator[Found]:
    if len(path) > MAX_DEPTH:
        raise InputError(f"The batch has folders more than {MAX_DEPTH} deep.")
    for name in sorted(sorted(folder.children), key=lambda name: _natural(name[:255])):
        child = folder.children[name]
        if is_litter(name, child):
            continue
        if isinstance(child, Folder):
            yield from _walk(child, (*path, name))
        else:
            yield Found(path, name, child)


def is_image(found: Found) -> bool:
    """Tell whether a file is named like an image or, under any other name, starts like one."""
    try:
        return found.name.lower().endswith(IMAGE_SUFFIXES) or bool(_IMAGE_START.match(found.file.read(16)))
    except Unreadable:
        return True  # It may be one, so it gets a verdict.


def _kind(found: Found) -> str:
    if found.name.lower().endswith(TABLE_SUFFIXES):
        return "tables"
    if found.name.lower().endswith(ARCHIVE_SUFFIXES):
        return "archives"
    return "images" if is_image(found) else "others"


class Placed(NamedTuple):
    """Consecutive images that share a label and a split."""

    images: list[Found]
    label: str | None
    split: str | None


def place(
    images: list[Found], classes: Sequence[str], depth: int = 0, split: str | None = None
) -> list[Placed]:
    """Find the level whose folders are the classes, below any wrapping folders and splits.

    `classes`, if known, tell a lone class with subfolders from a wrapping folder.
    """
    runs = [
        (name, list(run))
        for name, run in groupby(
            images, lambda item: item.folders[depth] if len(item.folders) > depth else None
        )
    ]
    nested = {
        name: any(len(item.folders) > depth + 1 for item in run) for name, run in runs if name is not None
    }
    unknown = [
        name for name, known in zip(nested, resolve_labels(list(nested), classes), strict=True) if not known
    ]
    splits = [name for name in unknown if is_split(name)]
    if sum(nested[name] for name in splits) > 1 and len(splits) < len(nested):
        raise InputError(
            f"The folders {examples(splits)} look like splits, unlike "
            f"{examples(sorted(nested.keys() - splits))} beside them. Move that into a split, or out."
        )
    are_splits = len(splits) == len(nested) and (len(splits) > 1 or any(nested.values()))
    is_wrapper = len(nested) == len(unknown) == 1 and any(nested.values())
    placed = []
    for name, run in runs:
        if name is not None and (are_splits or is_wrapper):
            placed += place(run, classes, depth + 1, printable(name) if are_splits else split)
        else:
            placed.append(Placed(run, printable(unicodedata.normalize("NFC", name)) if name else None, split))
    return placed


def folder_entries(placed: list[Placed]) -> Iterator[Entry]:
    for images, label, split in placed:
        extra = extra_json({"split": split} if split else {})
        for image in images:
            yield Entry(image.path, label, image.file, extra=extra)


def unwrap(root: Folder, contents: Contents, classes: Sequence[str]) -> Folder:
    """Take the folders that merely wrap a batch off its paths, and return the new root."""
    while True:
        # An entry that was refused for its path lies at the top, wherever it claimed to be.
        inputs = [
            item
            for item in (*contents.images, *contents.tables)
            if item.folders or not isinstance(item.file, Refused)
        ]
        tops = {item.folders[:1] for item in inputs}
        if len(tops) != 1 or not (top := tops.pop()):
            return root
        name = top[0]
        holds_more = bool(contents.tables) or any(len(item.folders) > 1 for item in inputs)
        inner = root.children[name]
        if not holds_more or is_split(name) or "=" in name or resolve_labels([name], classes)[0]:
            return root
        assert isinstance(inner, Folder)
        root = inner
        for files in (contents.images, contents.tables):
            files[:] = [item._replace(folders=item.folders[1:]) for item in files]
