"""`sluice serve`, and the services of infra/compose.yaml, as processes on the loopback interface."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import httpx
import psutil
import pytest
from flow.harness import PATIENCE, ROOT, eventually

from sluice.flows.server import free_port

INFRA = ROOT / "infra"


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} on PATH")


@contextmanager
def running(command, log, **options):
    with Path(log).open("ab") as output:
        process = subprocess.Popen(command, **{"stdout": output, "stderr": output, **options})
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(90)
        process.kill()
        process.communicate()


def answers(process, url):
    assert process.poll() is None, f"{process.args} has ended"
    with suppress(httpx.TransportError):
        return httpx.get(url).is_success


class Serve:
    def __init__(self, process, log, addresses):
        self.process, self.log, self.addresses = process, log, addresses

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill_worker(self):
        """Kill the worker and its runs at once, as when their machine goes down."""
        children = psutil.Process(self.process.pid).children()
        (worker,) = [each for each in children if "sluice.deployments.worker" in " ".join(each.cmdline())]
        os.killpg(worker.pid, signal.SIGKILL)


@contextmanager
def serving(log, env, *options):
    command = [sys.executable, "-m", "sluice", "serve", "--json", *options]
    with running(command, log, env=os.environ | env, stdout=subprocess.PIPE, text=True) as process:
        lines = []
        while lines[-1:] != ["}\n"]:
            lines.append(process.stdout.readline())
            assert lines[-1], log.read_text()
        addresses = json.loads("".join(lines))
        assert "error" not in addresses, addresses
        yield Serve(process, log, addresses)


class Minio:
    """With the bucket, users and notification that infra/minio/setup.sh makes."""

    def __init__(self, url, secrets, notify_port):
        self.url, self.secrets, self.notify_port = url, secrets, notify_port

    def env(self, role):
        name = "admin" if role == "admin" else f"sluice-{role}"
        secret = self.secrets["MINIO_ROOT_PASSWORD" if role == "admin" else f"{role.upper()}_SECRET"]
        return {"AWS_ENDPOINT_URL": self.url, "AWS_ACCESS_KEY_ID": name, "AWS_SECRET_ACCESS_KEY": secret}

    def client(self, role):
        url, name, secret = self.env(role).values()
        return boto3.client("s3", endpoint_url=url, aws_access_key_id=name, aws_secret_access_key=secret)

    def load(self, store):
        admin = self.client("admin")
        for file in Path(store).rglob("*"):
            if file.is_file():
                admin.put_object(
                    Bucket="sluice", Key=file.relative_to(store).as_posix(), Body=file.read_bytes()
                )

    def drop(self, name, file, *, finished=True):
        uploader = self.client("uploader")
        uploader.put_object(Bucket="sluice", Key=f"inbox/default/{name}/{file.name}", Body=file.read_bytes())
        if finished:
            uploader.put_object(Bucket="sluice", Key=f"inbox/default/{name}/_SUCCESS", Body=b"")


def make_secrets(folder):
    require("openssl")
    subprocess.run(["sh", INFRA / "make-env.sh", folder / "env"], check=True)
    return dict(line.split("=") for line in (folder / "env").read_text().splitlines())


@contextmanager
def minio(folder):
    require("minio", "mc")
    secrets, port, notify_port = make_secrets(folder), free_port(), free_port()
    env = os.environ | secrets
    env |= {
        "MINIO_ROOT_USER": "admin",
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_NOTIFY_WEBHOOK_ENABLE_SLUICE": "on",
        "MINIO_NOTIFY_WEBHOOK_ENDPOINT_SLUICE": f"http://127.0.0.1:{notify_port}/",
        "MINIO_NOTIFY_WEBHOOK_AUTH_TOKEN_SLUICE": secrets["NOTIFY_TOKEN"],
        "MC_CONFIG_DIR": str(folder / "mc"),
        "MC_HOST_store": f"http://admin:{secrets['MINIO_ROOT_PASSWORD']}@127.0.0.1:{port}",
    }
    command = ["minio", "server", folder / "data", "--quiet", "--address", f"127.0.0.1:{port}"]
    with running(command, folder / "minio.log", env=env) as process:
        eventually(lambda: answers(process, f"http://127.0.0.1:{port}/minio/health/cluster"), "MinIO")
        for _ in range(2):  # Compose runs it at every start.
            subprocess.run(["sh", INFRA / "minio/setup.sh"], env=env, check=True, timeout=PATIENCE)
        yield Minio(f"http://127.0.0.1:{port}", secrets, notify_port)


@contextmanager
def postgres(log, password):
    """Yield the URL of an empty database."""
    require("initdb", "postgres", "pg_isready")
    user = "nobody" if os.getuid() == 0 else None  # PostgreSQL refuses to run as root.
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(password)
        if user:
            shutil.chown(folder, user)
        initdb = ["initdb", "data", "-U", "prefect", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
        subprocess.run(initdb, cwd=folder, user=user, check=True, capture_output=True)
        command = ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with running(command, log, cwd=folder, user=user):
            ready = ["pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
            eventually(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL")
            yield f"postgresql+asyncpg://prefect:{password}@127.0.0.1:{port}/postgres"
