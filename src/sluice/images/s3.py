"""A batch below a prefix of an S3 bucket."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, ClassVar

from botocore.exceptions import ClientError

from sluice.errors import InputError
from sluice.images.files import File, Folder, spooled, too_many_entries
from sluice.images.serve import Unreadable
from sluice.store.s3 import s3_client, s3_errors


@dataclass(frozen=True, slots=True)
class S3File(File):
    """A failure of the network or the server fails the run, so that it can be tried again."""

    remote: ClassVar[bool] = True
    bucket: str
    key: str
    size: int

    def read(self, limit: int) -> bytes:
        with self._body(Range=f"bytes=0-{limit - 1}") if limit < self.size else self._body() as body:
            return _read_up_to(body, limit)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        # One request, so that an object replaced meanwhile cannot be read half old and half new.
        with self._body() as body, spooled(body) as copy:
            yield copy

    @contextmanager
    def _body(self, **options: Any) -> Iterator[Any]:
        with s3_errors("read", f"s3://{self.bucket}/{self.key}"):
            try:
                response = s3_client().get_object(Bucket=self.bucket, Key=self.key, **options)
            except ClientError as error:
                if error.response["Error"]["Code"] == "NoSuchKey":
                    raise Unreadable("the file was deleted while the batch was being read") from None
                raise
            with closing(response["Body"]) as body:
                yield body


def _read_up_to(body: Any, limit: int) -> bytes:
    """boto3 notices a body that broke off only when it is read to its end."""
    data = body.read(limit)
    return data + body.read() if len(data) < limit else data


class S3Folder(Folder):
    def __init__(self, bucket: str, prefix: str, max_entries: int) -> None:
        self.bucket, self.prefix, self.max_entries = bucket, prefix, max_entries

    @cached_property
    def children(self) -> dict[str, File | Folder]:
        files: dict[str, File] = {}
        folders: dict[str, Folder] = {}
        with s3_errors("list", f"s3://{self.bucket}/{self.prefix}"):
            pages = s3_client().get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=self.prefix, Delimiter="/"):
                for item in page.get("Contents", ()):
                    # Consoles mark a folder with an empty object whose key ends in a slash.
                    if name := item["Key"].removeprefix(self.prefix):
                        files[name] = S3File(self.bucket, item["Key"], item["Size"])
                for common in page.get("CommonPrefixes", ()):
                    folder = S3Folder(self.bucket, common["Prefix"], self.max_entries)
                    folders[common["Prefix"].removeprefix(self.prefix)[:-1]] = folder
                if len(files) + len(folders) > self.max_entries:
                    raise too_many_entries(self.max_entries)
        # Some tools leave an empty object named after each folder: the folder wins.
        return {**files, **folders}


def locate(url: str, max_entries: int) -> tuple[Folder, File | None]:
    """Return the folder at a URL, or the file there and the folder that holds it."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    if not re.fullmatch(r"[\w.-]{3,255}", bucket, re.ASCII):
        # The URL is not repeated: what stands in place of the bucket may be a password.
        raise InputError("A batch on S3 is s3://bucket/prefix. Credentials go in the AWS_* variables.")
    folder = S3Folder(bucket, f"{key.rstrip('/')}/".lstrip("/"), max_entries)
    if folder.children:
        return folder, None
    with s3_errors("list", url):
        found = s3_client().list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", [])
    if not found or found[0]["Key"] != key or key.endswith("/"):
        raise InputError(f"There is nothing at {url}.")
    return S3Folder(bucket, key[: key.rfind("/") + 1], max_entries), S3File(bucket, key, found[0]["Size"])
