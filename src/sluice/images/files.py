"""A batch as a tree of files, wherever it lies. A file can be reached only by walking down from the root."""

import errno
import os
import shutil
import stat
import tempfile
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, ClassVar

from sluice.errors import InputError, SluiceError
from sluice.images.serve import Unreadable

OUTSIDE = "the path leads outside the batch"
LINK_OUTSIDE = "the file is a link to something outside the batch: copy the file in"
LINK_TO_FOLDER = "this is a link to a folder, which is not followed: copy the folder in"
NOT_A_FILE = "this is a device, pipe or socket, not a file"

# What operating systems and tools leave behind. Folders whose names start with a dot are skipped too.
_LITTER = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "_success"}
# Any other error is this machine's, and must not become a verdict.
_FAULTS_OF_THE_FILE = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ELOOP, errno.ENXIO)


class File(ABC):
    __slots__ = ()
    size: int
    # Whether another process can read it, given only this object.
    portable: ClassVar[bool] = True
    remote: ClassVar[bool] = False

    @abstractmethod
    def read(self, limit: int) -> bytes:
        """Return the first `limit` bytes or fewer, or raise `Unreadable`."""

    @abstractmethod
    def open(self) -> AbstractContextManager[IO[bytes]]:
        """Return the content as a seekable file, or raise `Unreadable`."""

    def read_all(self, limit: int) -> bytes:
        """Return every byte, unless there are more than `limit`. A file can grow after its listing."""
        if self.size > limit or len(data := self.read(limit + 1)) > limit:
            raise Unreadable(too_many_bytes(limit))
        return data


def too_many_bytes(limit: int) -> str:
    return f"the file has more than {limit:,} bytes, the limit (max_file_bytes)"


@dataclass(frozen=True, slots=True)
class Refused(File):
    """Something that stands where a file should, and is never read."""

    reason: str
    size: int = 0

    def read(self, limit: int) -> bytes:
        raise Unreadable(self.reason)

    def open(self) -> AbstractContextManager[IO[bytes]]:
        raise Unreadable(self.reason)


@contextmanager
def spooled(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Copy a stream to a temporary file that has no name."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy, 2**20)
        copy.seek(0)
        yield copy


class Folder:
    """A folder held in memory. Subclasses list theirs on first use."""

    @cached_property
    def children(self) -> "dict[str, File | Folder]":
        return {}

    def find(self, parts: list[str]) -> "tuple[list[str], File] | None":
        """Return a path's true spelling and its file. Accents and case count only where they must."""
        node: File | Folder = self
        names = []
        for part in parts:
            if not isinstance(node, Folder):
                return None
            name = part if part in node.children else node._loose_names.get(_loose(part))
            if name is None:
                return None
            names.append(name)
            node = node.children[name]
        return (names, node) if isinstance(node, File) else None

    @cached_property
    def _loose_names(self) -> dict[str, str | None]:
        names: dict[str, str | None] = {}
        for name in self.children:
            names[_loose(name)] = None if _loose(name) in names else name
        return names


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def is_litter(name: str, node: File | Folder) -> bool:
    return name.lower() in _LITTER or name.startswith("." if isinstance(node, Folder) else "._")


def printable(text: str) -> str:
    """Return text that UTF-8 can hold: a file name, or a JSON string, need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()


def too_many_entries(limit: int) -> InputError:
    return InputError(f"The batch has more than {limit:,} entries. Split it, or raise max_entries.")


@dataclass(frozen=True, slots=True)
class LocalFile(File):
    """`folder` has no link in it. Paths are plain text here because a batch can have millions."""

    folder: str
    name: str
    size: int

    def read(self, limit: int) -> bytes:
        with self.open() as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        # The sender may have put a link or a pipe in its place since the listing.
        flags = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
        if os.path.realpath(self.folder) != self.folder:
            raise Unreadable(LINK_OUTSIDE)
        try:
            file = open(  # noqa: SIM115
                f"{self.folder}{os.sep}{self.name}",
                "rb",
                opener=lambda path, mode: os.open(path, mode | flags),
            )
        except OSError as error:
            if error.errno not in _FAULTS_OF_THE_FILE:
                raise SluiceError(f"Cannot read {printable(self.name)}: {error.strerror}.") from None
            raise Unreadable(f"the file cannot be read: {error.strerror}") from None
        with file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Unreadable(NOT_A_FILE)
            yield file


class LocalFolder(Folder):
    """`path` and `root`, the top of the batch, have no links in them."""

    def __init__(self, path: str, root: str, max_entries: int) -> None:
        self.path, self.root, self.max_entries = path, root, max_entries

    @cached_property
    def children(self) -> dict[str, File | Folder]:
        children: dict[str, File | Folder] = {}
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    children[entry.name] = self._child(entry)
                    if len(children) > self.max_entries:
                        raise too_many_entries(self.max_entries)
        except OSError as error:
            raise InputError(f"Cannot list {printable(self.path)}: {error.strerror}.") from None
        return children

    def _child(self, entry: os.DirEntry[str]) -> File | Folder:
        if entry.is_dir(follow_symlinks=False):
            return LocalFolder(entry.path, self.root, self.max_entries)
        folder, name = self.path, entry.name
        if entry.is_symlink():
            target = os.path.realpath(entry.path)
            if os.path.commonpath((target, self.root)) != self.root:
                return Refused(LINK_OUTSIDE)
            folder, name = os.path.split(target)
        try:
            status = entry.stat()
        except OSError as error:
            return Refused(f"the file cannot be read: {error.strerror}")
        if stat.S_ISREG(status.st_mode):
            return LocalFile(folder, name, status.st_size)
        return Refused(LINK_TO_FOLDER if stat.S_ISDIR(status.st_mode) else NOT_A_FILE)
