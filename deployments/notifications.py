"""The endpoint for a bucket's notifications, in the S3 event format that MinIO posts."""

import hmac
import json
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote_plus

from sluice.errors import SluiceError
from sluice.stages.inbox import MARKER, batch_name

_LARGEST = 1 << 20
_ARRIVAL = re.compile(rf"(?:^|/)inbox/([^/]+)/([^/]+)/{MARKER}\Z")


def markers(body: bytes) -> list[tuple[str, str]]:
    """Return the dataset and batch of each marker in a notification, whose keys are URL-encoded."""
    keys = [unquote_plus(record["s3"]["object"]["key"]) for record in json.loads(body).get("Records", ())]
    return [(found[1], batch_name(found[2])) for key in keys if (found := _ARRIVAL.search(key))]


@contextmanager
def listening(
    host: str, port: int, token: str | None, notified: Callable[[str, str], None]
) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_HEAD(self) -> None:
            self._answer(HTTPStatus.OK)

        def do_POST(self) -> None:
            self._answer(self._receive())

        def _receive(self) -> HTTPStatus:
            given = self.headers.get("Authorization", "")
            if token and not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
                return HTTPStatus.UNAUTHORIZED
            try:
                if not 0 <= (length := int(self.headers["Content-Length"])) <= _LARGEST:
                    return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
                found = markers(self.rfile.read(length))
            except (ValueError, KeyError, TypeError, AttributeError):
                return HTTPStatus.BAD_REQUEST
            try:
                for dataset, batch in found:
                    notified(dataset, batch)
            except SluiceError:
                return HTTPStatus.SERVICE_UNAVAILABLE
            return HTTPStatus.OK

        def _answer(self, status: HTTPStatus) -> None:
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: object) -> None:
            """Log nothing: a bucket may notify of every image."""

    class Listener(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    with Listener((host, port), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown()
