"""An S3 server on the loopback interface: MinIO if it is installed, else moto."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

ACCESS_KEY, SECRET_KEY = "sluice-test", "sluice-test-secret"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def s3_server(folder):
    """Yield the server's URL."""
    port = free_port()
    with _minio(folder, port) if shutil.which("minio") else _moto(port):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def _minio(folder, port):
    import urllib3

    environment = os.environ | {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
    }
    command = ["minio", "server", str(folder), "--quiet", "--address", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 120
            with urllib3.HTTPConnectionPool("127.0.0.1", port, retries=False, timeout=10) as pool:
                while not _is_ready(pool):
                    assert server.poll() is None and time.monotonic() < deadline, "MinIO did not start"
                    time.sleep(0.1)
            yield
        finally:
            server.kill()


def _is_ready(pool):
    from urllib3.exceptions import HTTPError

    try:
        return pool.request("GET", "/minio/health/cluster").status == 200
    except HTTPError:
        return False


@contextmanager
def _moto(port):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    try:
        yield
    finally:
        server.stop()


def upload(folder, url):
    """Copy a local folder's files below an s3:// URL."""
    from sluice.store.s3 import s3_client

    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    for file in sorted(Path(folder).rglob("*")):
        if file.is_file():
            key = f"{prefix}/{file.relative_to(folder).as_posix()}".lstrip("/")
            s3_client().put_object(Bucket=bucket, Key=key, Body=file.read_bytes())
    return url
