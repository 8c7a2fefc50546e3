"""One interface to a store of objects, whether a local folder or an S3 prefix holds them."""

import hashlib
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple, TypeVar

from pydantic import ValidationError

from sluice.errors import InputError
from sluice.records import ObjectRef, Record
from sluice.store.errors import DamagedObject, UnsupportedStore

# What can be computed again. `gc` may delete it at any time.
CACHE = "cache/"
# Half-written files and probes. Nothing refers to them.
SCRATCH = "tmp/"
# `gc` announces each round of deletions here, and ends the round well within the lease.
SWEEPS = "sweeps/"
SWEEP_LEASE_SECONDS = 60.0

R = TypeVar("R", bound=Record)


class Entry(NamedTuple):
    """An object in a listing. `etag` changes whenever its content does."""

    key: str
    size: int
    modified: datetime
    etag: str

    def as_ref(self) -> ObjectRef | None:
        """Return the reference that `Store.write` gave, if the object is named by its hash."""
        named = re.search(r"/([0-9a-f]{64})\.[^/]+$", self.key)
        return ObjectRef(key=self.key, sha256=named[1], size=self.size) if named else None


class Store(ABC):
    """Keys are paths below the store's root, with `/` between their parts. Every write is atomic."""

    _probed = False

    @abstractmethod
    def get(self, key: str) -> bytes:
        """Return an object's bytes, or raise `MissingObject`."""

    @abstractmethod
    def put(self, key: str, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def get_tagged(self, key: str) -> tuple[bytes, str]:
        """Return an object's bytes, and the tag by which `put_if` knows that they are still there."""

    @abstractmethod
    def put_if(self, key: str, data: bytes, tag: str | None) -> bool:
        """Write only if the object still has `tag` or, for None, does not exist. Return whether it did."""

    @abstractmethod
    def stat(self, key: str) -> Entry | None: ...

    @abstractmethod
    def list(self, prefix: str) -> Iterator[Entry]:
        """Yield the objects whose keys start with `prefix`, sorted by key."""

    @abstractmethod
    def folders(self, folder: str) -> Iterator[str]:
        """Yield the names of the folders directly in `folder`, sorted."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove an object. One that is already gone is no error."""

    @abstractmethod
    def url(self, key: str) -> str:
        """Return an absolute path or an s3:// URL; for the empty key, that of the root."""

    def exists(self, key: str) -> bool:
        return self.stat(key) is not None

    def shelve(self, key: str) -> None:  # noqa: B027 (only a local store has anything to do)
        """Hint that an object will not be read soon."""

    def write(self, folder: str, data: bytes | memoryview, suffix: str) -> ObjectRef:
        """Store `data` under its hash.

        An object that is already there is written again. That repairs it if it was damaged, and makes it
        young, which keeps `gc` away. A round of `gc` that saw it old may still be about to delete it, so
        the write counts only once the object has outlived those rounds.
        """
        digest = hashlib.sha256(data).hexdigest()
        ref = ObjectRef(key=f"{folder.rstrip('/')}/{digest}{suffix}", sha256=digest, size=len(data))
        self.put(ref.key, data)
        self._await_sweeps()
        if not self.exists(ref.key):
            self.put(ref.key, data)
        return ref

    def write_at(self, key: str, data: bytes) -> ObjectRef:
        self.put(key, data)
        return ObjectRef(key=key, sha256=hashlib.sha256(data).hexdigest(), size=len(data))

    def read(self, ref: ObjectRef) -> bytes:
        """Return the bytes that `ref` was made from, or raise `MissingObject` or `DamagedObject`."""
        data = self.get(ref.key)
        if hashlib.sha256(data).hexdigest() != ref.sha256:
            raise DamagedObject(ref.key)
        return data

    def write_record(self, key: str, record: Record) -> ObjectRef:
        return self.write_at(key, record.model_dump_json().encode())

    def read_record(self, where: str | ObjectRef, cls: type[R]) -> R:
        """Read a record by its key or, with a check of its hash, by its reference."""
        if isinstance(where, str):
            return parse_record(where, self.get(where), cls)
        return parse_record(where.key, self.read(where), cls)

    def require_conditional_writes(self) -> None:
        """Refuse a server that ignores conditions: there, two writers would silently lose a version.

        The result is not kept in the store, because a store can be copied to another server.
        """
        if self._probed:
            return
        key = f"{SCRATCH}probe-{secrets.token_hex(8)}"
        self.put(key, b"1")
        _, tag = self.get_tagged(key)
        # What counts is the content afterwards: a write whose reply is lost is retried, and then refused.
        self.put_if(key, b"2", tag)
        self.put_if(key, b"3", tag)
        self.put_if(key, b"4", None)
        found = self.get(key)
        self.delete(key)
        if found != b"2":
            raise UnsupportedStore(
                f"The server of {self.url('')} does not honour conditional writes (If-Match, If-None-Match), "
                "so two runs could overwrite each other's version. Use Amazon S3, MinIO or a local folder."
            )
        self._probed = True

    def _await_sweeps(self) -> None:
        deadline = time.monotonic() + SWEEP_LEASE_SECONDS
        for sweep in tuple(self.list(SWEEPS)):
            while self.exists(sweep.key):
                if time.monotonic() > deadline:
                    self.delete(sweep.key)  # its `gc` was killed
                time.sleep(0.05)


def parse_record(key: str, data: bytes, cls: type[R]) -> R:
    try:
        return cls.model_validate_json(data)
    except ValidationError as error:
        raise DamagedObject(key, f"it is not a valid {cls.__name__} record") from error


def check_key(key: str) -> str:
    """Return `key` if it stays below the store's root."""
    if "\0" in key or any(part in ("", ".", "..") for part in key.split("/")):
        raise InputError(f"{key!r} cannot be a key in a store: a part of it is empty, '.' or '..'.")
    return key


def check_prefix(prefix: str) -> str:
    check_key(prefix + "_")
    return prefix


def open_store(location: str) -> Store:
    """Return the store at a folder or at `s3://bucket/prefix`, without touching it."""
    if location.startswith("s3://"):
        from sluice.store.s3 import S3Store

        return S3Store(location)
    if not location or re.match(r"\w{2,}:/", location):
        # The location is not repeated: a URL can hold a password.
        raise InputError("A store is a folder or s3://bucket/prefix. Give an S3 server in AWS_ENDPOINT_URL.")
    from sluice.store.local import LocalStore

    return LocalStore(location)
