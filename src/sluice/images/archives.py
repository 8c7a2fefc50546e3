"""zip and tar files as trees. Nothing is extracted under its own name, so no entry can write anywhere."""

import lzma
import posixpath
import re
import stat
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from shutil import copyfileobj
from typing import IO, Any, ClassVar

from sluice.errors import InputError
from sluice.images.config import InputConfig
from sluice.images.files import (
    LINK_OUTSIDE,
    NOT_A_FILE,
    OUTSIDE,
    File,
    Folder,
    Refused,
    spooled,
    too_many_entries,
)
from sluice.images.serve import Unreadable

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_DEPTH = 64
# Up to this size a file may expand at any ratio: flat pictures really do shrink a thousandfold.
ANY_RATIO_BYTES = 2**30
_MAX_HEADER_BYTES = 2**20
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)

# A path in the archive, and its file or the path that it links to.
Member = tuple[str, File | str]
# Readers share the archive's one position.
_reading = threading.Lock()


def check_expansion(name: str, packed: int, expanded: int, config: InputConfig) -> None:
    if expanded > config.max_archive_bytes:
        raise InputError(
            f"{name} expands to more than {config.max_archive_bytes:,} bytes. "
            "Split it, or raise max_archive_bytes."
        )
    if expanded > max(ANY_RATIO_BYTES, packed * config.max_archive_ratio):
        raise InputError(
            f"{name} expands to over {config.max_archive_ratio} times its size, as no set of images does. "
            "If you trust it, raise max_archive_ratio."
        )


def open_archive(name: str, file: File, config: InputConfig, stack: ExitStack) -> Folder:
    """Return the archive's root. It can be read until `stack` closes."""
    stream = stack.enter_context(file.open())
    try:
        is_zip = stream.read(2) == b"PK"
        stream.seek(0)
        members = (_zip_members if is_zip else _tar_members)(name, stream, file.size, config, stack)
        return _tree(list(members))
    except (*_DAMAGE, NotImplementedError) as error:
        cause = str(error).splitlines()[0].rstrip(":") if str(error) else "it ends early"
        raise InputError(
            f"{name} cannot be read as a zip or tar file ({cause}). Pack or send it again."
        ) from None


def _tree(members: list[Member]) -> Folder:
    root = Folder()
    files = {posixpath.normpath(path): file for path, file in members if isinstance(file, File)}
    for path, target in members:
        # Each link gets an object of its own, since tables tell files apart by identity.
        file = target if isinstance(target, File) else _copy(files.get(posixpath.normpath(target)))
        *folders, name = posixpath.normpath(path).split("/")
        if ".." in path.split("/") or re.match(r"/|[A-Za-z]:/", path):
            folders, name, file = [], path, Refused(OUTSIDE)
        elif len(folders) > MAX_DEPTH:
            raise InputError(f"The archive has folders more than {MAX_DEPTH} deep.")
        parent = root
        for folder in folders:
            child = parent.children.setdefault(folder, Folder())
            if not isinstance(child, Folder):
                raise InputError(f"In the archive, {folder!r} is both a file and a folder. Pack it again.")
            parent = child
        # A name can occur twice in an archive, and neither file may hide the other.
        parent.children[f"{name} ({len(parent.children)})" if name in parent.children else name] = file
    return root


def _copy(file: Any) -> File:
    return Refused(LINK_OUTSIDE) if file is None else replace(file)


@dataclass(frozen=True, slots=True)
class _ZipMember(File):
    portable: ClassVar[bool] = False
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo
    size: int

    def read(self, limit: int) -> bytes:
        with self._stream() as stream:
            return stream.read(min(limit, self.size + 1))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            with self._stream() as stream:
                copy = stack.enter_context(spooled(stream))
            yield copy

    @contextmanager
    def _stream(self) -> Iterator[IO[bytes]]:
        try:
            with _reading, self.archive.open(self.info) as stream:
                yield stream
        except (*_DAMAGE, NotImplementedError):
            raise Unreadable("the file is damaged inside the archive") from None


def _zip_members(
    name: str, stream: IO[bytes], size: int, config: InputConfig, stack: ExitStack
) -> Iterator[Member]:
    # zipfile loads the whole directory at once, so look first at the count in the zip64 trailer.
    stream.seek(max(0, size - 98))
    trailer = stream.read(40)
    if trailer.startswith(b"PK\x06\x06") and int.from_bytes(trailer[32:], "little") > config.max_entries:
        raise too_many_entries(config.max_entries)
    archive = stack.enter_context(zipfile.ZipFile(stream))
    entries = archive.infolist()
    if len(entries) > config.max_entries:
        raise too_many_entries(config.max_entries)
    check_expansion(name, size, sum(info.file_size for info in entries), config)
    for info in entries:
        if info.flag_bits & 0x1:
            raise InputError(f"{name} is encrypted. Pack it again without a password.")
        # zipfile cannot bound what one read of the other methods expands to.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(
                f"{name} uses a compression other than Deflate. Pack it again with that, or unpack it."
            )
        path, member = _zip_path(info), _ZipMember(archive, info, info.file_size)
        if stat.S_ISLNK(info.external_attr >> 16):
            yield path, posixpath.join(posixpath.dirname(path), member.read(4096).decode(errors="replace"))
        elif not path.endswith("/"):
            yield path, member


def _zip_path(info: zipfile.ZipInfo) -> str:
    path = info.filename
    if not info.flag_bits & 0x800:
        # macOS and Info-ZIP write UTF-8 without the flag that says so.
        with suppress(UnicodeError):
            path = path.encode("cp437").decode()
    return path.replace("\\", "/")


@dataclass(frozen=True, slots=True)
class _TarMember(File):
    """A stretch of the temporary file that a tar's contents were copied to."""

    portable: ClassVar[bool] = False
    spool: IO[bytes]
    start: int
    size: int

    def read(self, limit: int) -> bytes:
        return self._read(0, limit)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as copy:
            for offset in range(0, self.size, 2**20):
                copy.write(self._read(offset, 2**20))
            copy.seek(0)
            yield copy

    def _read(self, offset: int, limit: int) -> bytes:
        with _reading:
            self.spool.seek(self.start + offset)
            return self.spool.read(min(limit, self.size - offset))


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end, and reads one of any size."""

    @classmethod
    def fromtarfile(cls, tarfile_: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tarfile_)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError("it is truncated or damaged") from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (not self.isreg() and self.size > _MAX_HEADER_BYTES):
            raise ValueError("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


def _tar_members(
    name: str, stream: IO[bytes], size: int, config: InputConfig, stack: ExitStack
) -> Iterator[Member]:
    # A compressed tar can only be read from front to back, and a batch is read in the order of its paths.
    spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with tarfile.open(fileobj=stream, tarinfo=_StrictTarInfo, encoding="utf-8") as archive:
        for count, info in enumerate(archive):
            if count >= config.max_entries:
                raise too_many_entries(config.max_entries)
            check_expansion(name, size, max(info.offset_data, spool.tell()) + info.size, config)
            if info.isreg() and (content := archive.extractfile(info)):
                member = _TarMember(spool, spool.tell(), info.size)
                copyfileobj(content, spool)
                yield info.name, member
            elif info.issym():
                yield info.name, posixpath.join(posixpath.dirname(info.name), info.linkname)
            elif not info.isdir():
                yield info.name, info.linkname if info.islnk() else Refused(NOT_A_FILE)
        archive.fileobj.read(_MAX_HEADER_BYTES)  # Past the padding lies the compression's checksum.
