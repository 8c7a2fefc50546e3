"""Fixtures for every test: stores, local and on S3, and a dataset that has been through `init`."""

import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest
from filelock import FileLock
from support.s3 import ACCESS_KEY, SECRET_KEY, s3_server, upload

TEMPLATE_SETTINGS = {
    "backbone": "resnet18.tv_in1k",
    "image_size": 64,
    "precision": "half",
    "denoiser_steps": 60,
}


def pytest_configure(config):
    """Keep the tests away from the user's own settings, servers and cloud accounts."""
    for name in [name for name in os.environ if name.startswith(("SLUICE_", "AWS_", "PREFECT_"))]:
        del os.environ[name]
    prefect_home = tempfile.mkdtemp(prefix="sluice-prefect-")
    config.add_cleanup(lambda: shutil.rmtree(prefect_home, ignore_errors=True))
    os.environ.update(
        PREFECT_HOME=prefect_home,
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        AWS_ACCESS_KEY_ID=ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        DO_NOT_TRACK="1",
    )


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        yield url


@pytest.fixture
def s3_url(s3_endpoint):
    """`s3://<bucket>`, for a new, empty bucket."""
    from sluice.store.s3 import s3_client

    bucket = f"test-{uuid.uuid4().hex}"
    s3_client().create_bucket(Bucket=bucket)
    return f"s3://{bucket}"


@pytest.fixture
def minio_only():
    if not shutil.which("minio"):
        pytest.skip("needs minio on PATH: moto's conditional writes are not atomic")


@pytest.fixture(params=["local", "s3"])
def location(request, tmp_path):
    """Where an empty store can be made."""
    if request.param == "local":
        return str(tmp_path / "store")
    return f"{request.getfixturevalue('s3_url')}/store"


@pytest.fixture(scope="session")
def template_store(tmp_path_factory):
    """A store at version 1, never to be changed. Set TEST_TEMPLATE_STORE to keep it between runs."""
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    path = Path(os.environ.get("TEST_TEMPLATE_STORE") or shared_by_workers / "template-store")
    with FileLock(f"{path}.lock"):
        if not path.exists():
            _build_template(tmp_path_factory.mktemp("template"), path)
    return str(path)


def _build_template(scratch, path):
    from support.data import digits, write_parquet

    from sluice.settings import Settings
    from sluice.stages.init import initialize

    trusted = write_parquet(scratch / "trusted.parquet", *digits(0, 600))
    holdout = write_parquet(scratch / "holdout.parquet", *digits(600, 900))
    initialize(
        Settings(store=str(scratch / "store"), **TEMPLATE_SETTINGS), str(trusted), holdout=str(holdout)
    )
    shutil.move(scratch / "store", path)


@pytest.fixture
def store(template_store, tmp_path):
    """The path of a copy of the template store."""
    return str(shutil.copytree(template_store, tmp_path / "sluice-store"))


@pytest.fixture
def s3_store(template_store, s3_url):
    """The URL of a copy of the template store."""
    return upload(template_store, f"{s3_url}/store")


@pytest.fixture
def settings(store):
    from sluice.settings import Settings

    return Settings(store=store, **TEMPLATE_SETTINGS)
