"""A proxy in front of the tests' own S3 server, which misbehaves on request."""

import http.client
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Proxy(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()
        self.faults = []

    def fail(self, how, method, path="", times=1, meanwhile=None):
        """`how` is (status, code), "hang", "lose reply" (`meanwhile` is called first) or "cut body"."""
        self.faults += [(how, method, path, meanwhile)] * times

    def take(self, method, path):
        for fault in self.faults:
            if fault[1] == method and fault[2] in path:
                self.faults.remove(fault)
                return fault[0], fault[3]
        return None, None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        how, meanwhile = self.server.take(self.command, self.path)
        if how == "hang":
            self.server.closing.wait()
            return None
        if isinstance(how, tuple):
            error = f"<Error><Code>{how[1]}</Code><Message>injected</Message></Error>".encode()
            return self.answer(how[0], [("Content-Length", len(error))], error)
        upstream = http.client.HTTPConnection(self.server.upstream)
        try:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            data = reply.read()
        finally:
            upstream.close()
        if how == "lose reply":
            self.close_connection = True
            return meanwhile and meanwhile()
        headers = [
            item for item in reply.getheaders() if item[0].lower() not in ("transfer-encoding", "connection")
        ]
        if reply.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(data)))
        return self.answer(reply.status, headers, data[: len(data) // 2] if how == "cut body" else data)

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in [*headers, ("Connection", "close")]:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass

    do_GET = do_PUT = do_HEAD = do_DELETE = relay


@contextmanager
def faulty_s3(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()
