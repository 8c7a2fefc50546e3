"""Opening a batch in any of its forms, and reading its images in order."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sluice.errors import InputError
from sluice.images.archives import ARCHIVE_SUFFIXES, open_archive
from sluice.images.config import InputConfig
from sluice.images.datasets import dataset_source
from sluice.images.entries import Entry, Source
from sluice.images.files import File, Folder, LocalFile, LocalFolder, Refused, printable, too_many_entries
from sluice.images.folders import TABLE_SUFFIXES, Found, is_image, list_contents, unwrap
from sluice.images.layouts import Layout
from sluice.images.serve import Served, Unreadable, serve, strict_decoding
from sluice.images.threads import DOWNLOAD_THREADS, decoding_threads, ordered_map

CHUNK_ROWS = 1024
# Of the bytes that a chunk holds, and of those that it points to.
_CHUNK_HELD_BYTES = 2**26
_CHUNK_BYTES = 2**30
_DISK_THREADS = 2


class Item(NamedTuple):
    """An input, read. `data` is what arrived; `pixels` are as served, or None if there is an `error`."""

    source: str
    label: str | None
    data: bytes
    pixels: np.ndarray | None
    error: str | None
    source_id: str | None


class Decoded(NamedTuple):
    entry: Entry
    data: bytes
    served: Served | None
    error: str | None


@contextmanager
def open_source(
    location: Any, config: InputConfig, *, labelled: bool = True, classes: Sequence[str] = ()
) -> Iterator[Source]:
    """Open a path, an s3:// URL or a dataset. `classes`, if known, settle what a lone folder is."""
    if not isinstance(location, str | os.PathLike):
        yield dataset_source(location, config, labelled)
        return
    name, root, file = _locate(os.fspath(location), config)
    source = Source(name, iter(()))
    with ExitStack() as stack:
        try:
            entries = _entries(source, root, file, config, stack, labelled, classes)
        except Unreadable as error:
            raise InputError(f"Cannot read {name}: {error}.") from None
        source.entries = entries
        stack.callback(getattr(entries, "close", lambda: None))
        yield source


def _locate(location: str, config: InputConfig) -> tuple[str, Folder, File | None]:
    if location.startswith("s3://"):
        from sluice.images.s3 import locate

        return location.rstrip("/").rpartition("/")[2], *locate(location, config.max_entries)
    if not location or re.match(r"\w{2,}:/", location):
        raise InputError("A batch is a local path or an s3:// URL. Download it first.")
    given = Path(location).expanduser()
    name = printable(Path(os.path.normpath(given.absolute())).name)
    try:
        path = given.resolve(strict=True)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {printable(location)}: {cause}.") from None
    if path.is_dir():
        return name, LocalFolder(str(path), str(path), config.max_entries), None
    parent = str(given.parent.resolve())
    file = LocalFile(str(path.parent), path.name, path.stat().st_size)
    return name, LocalFolder(parent, parent, config.max_entries), file


def _entries(
    source: Source,
    root: Folder,
    file: File | None,
    config: InputConfig,
    stack: ExitStack,
    labelled: bool,
    classes: Sequence[str],
) -> Iterator[Entry]:
    if file is not None:
        found = Found((), source.name, file)
        if source.name.lower().endswith(TABLE_SUFFIXES):
            return Layout(source, root, config, classes, labelled).of_table(found)
        if not source.name.lower().endswith(ARCHIVE_SUFFIXES):
            if not labelled and is_image(found):
                return iter([Entry(found.path, None, file)])
            raise InputError(
                f"{source.name} is not a batch. Give a folder per class; a .parquet, .csv, .tsv "
                "or .jsonl table of images and labels; or a zip or tar of these."
            )
        root = open_archive(source.name, file, config, stack)
    contents = list_contents(root, config.max_entries)
    if file is None and len(contents.archives) == 1 and not contents.images and not contents.tables:
        # An arrival in the inbox is a folder, so an archive comes inside one.
        root = open_archive(contents.archives[0].path, contents.archives[0].file, config, stack)
        contents = list_contents(root, config.max_entries)
    root = unwrap(root, contents, classes)
    return Layout(source, root, config, classes, labelled).of_folder(contents)


def chunks(entries: Iterable[Entry], config: InputConfig) -> Iterator[list[Entry]]:
    """Group entries into pieces of work of bounded size, which another process can take."""
    chunk: list[Entry] = []
    held = total = 0
    for count, entry in enumerate(entries):
        if count >= config.max_entries:
            raise too_many_entries(config.max_entries)
        if isinstance(entry.content, bytes) or not entry.content.portable:
            entry = entry.loaded(config.max_file_bytes)
            held += entry.size
        held += len(entry.extra or "")
        total += entry.size
        chunk.append(entry)
        if len(chunk) == CHUNK_ROWS or held >= _CHUNK_HELD_BYTES or total >= _CHUNK_BYTES:
            yield chunk
            chunk, held, total = [], 0, 0
    if chunk:
        yield chunk


def decode_chunk(chunk: list[Entry], config: InputConfig) -> Iterator[Decoded]:
    """Read each entry once, and decode it. Call this under `strict_decoding`."""

    def decode(entry: Entry) -> Decoded:
        content = entry.loaded(config.max_file_bytes).content
        if isinstance(content, Refused):
            return Decoded(entry, b"", None, content.reason)
        assert isinstance(content, bytes)
        try:
            served = serve(content, working_size=config.working_size, max_pixels=config.max_pixels)
        except Unreadable as error:
            return Decoded(entry, content, None, printable(str(error)))
        return Decoded(entry, content, served, None)

    entries: Iterable[Entry] = chunk
    threads = decoding_threads(sum(entry.size for entry in chunk), len(chunk))
    # Read ahead, or the decoders' cores would stand idle while they wait for a disk or a server.
    if (remote := any(entry.remote for entry in chunk)) or threads > 1:
        readers = DOWNLOAD_THREADS if remote else _DISK_THREADS
        entries = ordered_map(lambda entry: entry.loaded(config.max_file_bytes), chunk, readers)
    return ordered_map(decode, entries, threads)


def read_images(location: Any, config: InputConfig | None = None, labelled: bool = True) -> Iterator[Item]:
    """Yield every input of a batch, without a store."""
    config = config or InputConfig()
    with open_source(location, config, labelled=labelled) as source, strict_decoding():
        for chunk in chunks(source.entries, config):
            for entry, data, served, error in decode_chunk(chunk, config):
                yield Item(entry.source, entry.label, data, served and served.pixels, error, entry.source_id)
