"""A store in a local folder."""

import errno
import hashlib
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from sluice.store.errors import MissingObject, StoreError
from sluice.store.objects import SCRATCH, Entry, Store, check_key, check_prefix

_LOCK = ".lock"
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class LocalStore(Store):
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser().resolve()

    def get(self, key: str) -> bytes:
        with self._errors("read", key):
            try:
                return self._path(key).read_bytes()
            except _ABSENT:
                raise MissingObject(key) from None

    def put(self, key: str, data: bytes | memoryview) -> None:
        path = self._path(key)
        draft = self.root / SCRATCH / secrets.token_hex(12)
        with self._errors("write", key):
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("xb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                _move(draft, path)
            finally:
                draft.unlink(missing_ok=True)

    def shelve(self, key: str) -> None:
        """Left in the system's cache, gigabytes of originals would push out what is still needed."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError), self._path(key).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def get_tagged(self, key: str) -> tuple[bytes, str]:
        data = self.get(key)
        return data, hashlib.sha256(data).hexdigest()

    def put_if(self, key: str, data: bytes, tag: str | None) -> bool:
        from filelock import FileLock  # slow to import, and commands that only read do without it

        # The system releases this lock when its holder dies.
        with self._errors("write", key), FileLock(self.root / _LOCK):
            if tag != (self.get_tagged(key)[1] if self.exists(key) else None):
                return False
            self.put(key, data)
            return True

    def stat(self, key: str) -> Entry | None:
        with self._errors("read", key):
            try:
                found = self._path(key).stat()
            except _ABSENT:
                return None
        if not stat.S_ISREG(found.st_mode):
            return None
        modified = datetime.fromtimestamp(found.st_mtime, UTC)
        return Entry(key, found.st_size, modified, f"{found.st_mtime_ns:x}-{found.st_size:x}")

    def list(self, prefix: str) -> Iterator[Entry]:
        def fail(error: OSError) -> None:
            if not isinstance(error, _ABSENT):
                raise error

        top = self.root / check_prefix(prefix).rpartition("/")[0]
        with self._errors("list", prefix):
            keys = [
                Path(folder, name).relative_to(self.root).as_posix()
                for folder, _, names in os.walk(top, onerror=fail)
                for name in names
            ]
        for key in sorted(keys):
            if key.startswith(prefix) and key != _LOCK and (entry := self.stat(key)):
                yield entry

    def folders(self, folder: str) -> Iterator[str]:
        with self._errors("list", folder), suppress(*_ABSENT):
            yield from sorted(path.name for path in self._path(folder).iterdir() if path.is_dir())

    def delete(self, key: str) -> None:
        path = self._path(key)
        with self._errors("delete", key), suppress(*_ABSENT):
            path.unlink()
        # As on S3, a folder ends with its last object. The top ones stay: every write uses them.
        with suppress(OSError):
            for folder in path.parents[: max(key.count("/") - 1, 0)]:
                folder.rmdir()

    def url(self, key: str) -> str:
        return str(self.root / check_prefix(key))

    def _path(self, key: str) -> Path:
        return self.root / check_key(key)

    @contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = "the disk is full. Free some space (`sluice gc` may help)" if full else error.strerror
            raise StoreError(f"Cannot {verb} {self.root / key}: {cause}.") from error


def _move(draft: Path, path: Path) -> None:
    """Put a finished file in place, so that it survives a power cut before anything that refers to it."""
    for last in (False, False, True):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)
            break
        except FileNotFoundError:  # a `delete` has just removed the empty folder
            if last:
                raise
    if os.name == "posix":
        with suppress(FileNotFoundError):
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
