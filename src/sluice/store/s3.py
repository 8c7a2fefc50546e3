"""A store below a prefix of an S3 bucket."""

import functools
import mimetypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import boto3
from botocore import exceptions as boto
from botocore.config import Config

from sluice.errors import InputError
from sluice.store.errors import MissingObject, StoreError
from sluice.store.objects import Entry, Store, check_key, check_prefix

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

CONNECT_SECONDS = 10.0
READ_SECONDS = 60.0
ATTEMPTS = 5

_MISSING = ("NoSuchKey", "404")
_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_DENIED = "Check the credentials and the bucket's policy."
_FULL = "The server has no room left; `sluice gc` may help."
_ADVICE = {
    "InvalidAccessKeyId": _CREDENTIALS,
    "SignatureDoesNotMatch": _CREDENTIALS,
    "ExpiredToken": "Renew the credentials.",
    "AccessDenied": _DENIED,
    "403": _DENIED,
    "XMinioStorageFull": _FULL,
    "QuotaExceeded": _FULL,
}


def s3_client() -> "S3Client":
    """Return a client for the usual `AWS_*` settings. Threads share it; a forked process gets its own."""
    return _client(os.getpid(), frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@functools.lru_cache(maxsize=4)
def _client(pid: int, environment: frozenset[tuple[str, str]]) -> "S3Client":
    config = Config(
        connect_timeout=CONNECT_SECONDS,
        read_timeout=READ_SECONDS,
        retries={"mode": "standard", "total_max_attempts": int(os.getenv("AWS_MAX_ATTEMPTS", ATTEMPTS))},
        max_pool_connections=32,
        # Some servers refuse the newer checksums, and every object is checked against its SHA-256 anyway.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        return boto3.session.Session().client("s3", config=config)
    except ValueError:
        raise InputError("AWS_ENDPOINT_URL is not a URL. It should look like https://host:9000.") from None


@contextmanager
def s3_errors(verb: str, url: str) -> Iterator[None]:
    """Turn boto3's errors into ours. Their text is dropped: it can hold the endpoint, password and all."""
    start = f"Cannot {verb} {url}:"
    try:
        yield
    except boto.ClientError as error:
        code = _code(error)
        if code == "NoSuchBucket":
            raise InputError(f"{start} the bucket does not exist. Create it first.") from None
        raise StoreError(f"{start} the server answered {code}. {_ADVICE.get(code, '')}".strip()) from None
    except (boto.NoCredentialsError, boto.PartialCredentialsError, boto.ProfileNotFound):
        raise InputError(f"{start} no credentials were found. {_CREDENTIALS}") from None
    except (boto.ReadTimeoutError, boto.ConnectTimeoutError):
        raise StoreError(f"{start} the server did not answer in time.") from None
    except boto.BotoCoreError as error:
        raise StoreError(f"{start} {type(error).__name__}. Check the server and AWS_ENDPOINT_URL.") from None


def _code(error: boto.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "an error")


class S3Store(Store):
    def __init__(self, location: str) -> None:
        self.bucket, _, prefix = location.removeprefix("s3://").rstrip("/").partition("/")
        if not re.fullmatch(r"[\w.-]{3,255}", self.bucket, re.ASCII):
            # The location is not repeated: what stands in place of the bucket may be a password.
            raise InputError("An S3 store is s3://bucket/prefix. Credentials go in the AWS_* variables.")
        self.prefix = f"{check_key(prefix)}/" if prefix else ""

    def get(self, key: str) -> bytes:
        return self.get_tagged(key)[0]

    def put(self, key: str, data: bytes | memoryview) -> None:
        with s3_errors("write", self.url(key)):
            s3_client().put_object(**self._upload(key, data))

    def get_tagged(self, key: str) -> tuple[bytes, str]:
        with s3_errors("read", self.url(key)):
            # boto3 retries a request, but not a body that breaks off.
            for _ in range(ATTEMPTS - 1):
                response = self._open(key)
                try:
                    return response["Body"].read(), response["ETag"]
                except (boto.ResponseStreamingError, boto.IncompleteReadError, boto.ReadTimeoutError):
                    response["Body"].close()
            response = self._open(key)
            return response["Body"].read(), response["ETag"]

    def put_if(self, key: str, data: bytes, tag: str | None) -> bool:
        condition: dict[str, Any] = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": tag}
        with s3_errors("write", self.url(key)):
            try:
                s3_client().put_object(**self._upload(key, data), **condition)
            except boto.ClientError as error:
                refusals = ("PreconditionFailed", "ConditionalRequestConflict", "NotImplemented", *_MISSING)
                if _code(error) in refusals:
                    return False
                raise
        return True

    def stat(self, key: str) -> Entry | None:
        with s3_errors("read", self.url(key)):
            try:
                found = s3_client().head_object(**self._address(key))
            except boto.ClientError as error:
                if _code(error) in _MISSING:
                    return None
                raise
        return Entry(key, found["ContentLength"], found["LastModified"], found["ETag"])

    def list(self, prefix: str) -> Iterator[Entry]:
        # Sorted here, because not every server lists in order. Consoles show folders as keys ending in "/".
        yield from sorted(
            Entry(item["Key"].removeprefix(self.prefix), item["Size"], item["LastModified"], item["ETag"])
            for item in self._listing(prefix, "Contents")
            if not item["Key"].endswith("/")
        )

    def folders(self, folder: str) -> Iterator[str]:
        found = self._listing(f"{folder}/", "CommonPrefixes", Delimiter="/")
        yield from sorted(item["Prefix"].split("/")[-2] for item in found)

    def delete(self, key: str) -> None:
        with s3_errors("delete", self.url(key)):
            s3_client().delete_object(**self._address(key))

    def url(self, key: str) -> str:
        return f"s3://{self.bucket}/{self.prefix}{check_prefix(key)}".rstrip("/")

    def _address(self, key: str) -> dict[str, Any]:
        return {"Bucket": self.bucket, "Key": self.prefix + check_key(key)}

    def _upload(self, key: str, data: bytes | memoryview) -> dict[str, Any]:
        kind = mimetypes.guess_type(key)[0] or "application/octet-stream"
        return {**self._address(key), "Body": bytes(data), "ContentType": kind}

    def _open(self, key: str) -> Any:
        try:
            return s3_client().get_object(**self._address(key))
        except boto.ClientError as error:
            if _code(error) in _MISSING:
                raise MissingObject(key) from None
            raise

    def _listing(self, prefix: str, field: str, **options: Any) -> Iterator[Any]:
        with s3_errors("list", self.url(prefix)):
            pages = s3_client().get_paginator("list_objects_v2")
            page: Any
            for page in pages.paginate(Bucket=self.bucket, Prefix=self.prefix + prefix, **options):
                yield from page.get(field, ())
