"""A folder's files in natural order, and the labels that their folders give them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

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
_SETS = ("trusted", "holdout", "watchlist", "batch")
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
        if isinstance(child, File):
            yield Found(path, name, child)
        elif not _is_store(child):
            yield from _walk(child, (*path, name))


def _is_store(folder: Folder) -> bool:
    """A store within the batch, as after `sluice init .`, is full of tables of images and labels."""
    datasets = folder.children.get("datasets")
    return isinstance(datasets, Folder) and any(
        isinstance(dataset, Folder) and "objects" in dataset.children
        for dataset in datasets.children.values()
    )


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
    images: list[Found], classes: Sequence[str], notes: list[str], depth: int = 0, split: str | None = None
) -> list[Placed]:
    """Find the level whose folders are the classes. `classes` are the dataset's, if it has any yet."""
    runs = [
        (level, list(run)) for level, run in groupby(images, lambda item: item.folders[depth : depth + 1])
    ]
    below = {
        level[0]: {item.folders[depth + 1] for item in run if len(item.folders) > depth + 1}
        for level, run in runs
        if level
    }
    role = _role(below, classes, notes)
    placed = []
    for level, run in runs:
        name = printable(unicodedata.normalize("NFC", level[0])) if level else None
        if name is None or role == "classes":
            placed.append(Placed(run, name or None, split))
        else:
            placed += place(run, classes, notes, depth + 1, name if role == "splits" else split)
    return placed


def _role(
    below: dict[str, set[str]], classes: Sequence[str], notes: list[str]
) -> Literal["classes", "splits", "wrappers"]:
    """Tell what the folders of one level are, from their names and those of their subfolders."""
    names, inner = list(below), Counter(name for folders in below.values() for name in folders)
    unknown = [name for name, known in zip(names, resolve_labels(names, classes), strict=True) if not known]
    splits = [name for name in unknown if is_split(name)]
    if len(splits) == len(names) and (len(splits) > 1 or inner):
        return "splits"
    if unknown == names and inner and (len(names) == 1 or any(resolve_labels(list(inner), classes))):
        return "wrappers"
    repeated = sorted(name for name, count in inner.items() if count > 1 and not is_split(name))
    sets = [name for name in unknown if below[name] and (is_split(name) or name.lower() in _SETS)]
    if len(sets) > 1 or (sets and len(repeated) > 1):
        raise InputError(
            f"The folders {examples(names)} look like separate sets of images, not like classes. "
            f"Give one of them, such as {printable(sets[0])}, or move what is no split out of the way."
        )
    if unknown == names and len(repeated) > 1:
        notes.append(
            f"The folders {examples(names)} were taken for classes, although each has subfolders such as "
            f"{examples(repeated)}. If those are the classes, list the files in a metadata.csv."
        )
    return "classes"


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
