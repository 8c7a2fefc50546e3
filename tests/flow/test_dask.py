"""A Dask cluster of two workers on the loopback interface."""

import asyncio
import os
import shutil
import signal
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from flow.harness import Forked, assert_verifies, eventually, run, verdicts
from support.data import digits, write_parquet

from sluice.flows.server import free_port

pytest.importorskip("prefect_dask", reason="needs the dask extra")

LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


def be_scheduler(port):
    from distributed import Scheduler

    async def main():
        async with Scheduler(port=port, **LOOPBACK) as scheduler:
            await scheduler.finished()

    asyncio.run(main())


def be_worker(address, folder, name, doomed):
    """Leave a file for having embedded. A doomed worker dies at that point."""
    from distributed import Worker

    from sluice.model.engine import Engine

    embed = Engine.embed

    def noting(engine, images):
        (folder / f"{name}.embedded").touch()
        if doomed:
            os.kill(os.getpid(), signal.SIGKILL)
        return embed(engine, images)

    async def main():
        async with Worker(address, nthreads=1, local_directory=folder, **LOOPBACK) as worker:
            (folder / f"{name}.ready").touch()
            await worker.finished()

    with mock.patch.object(Engine, "embed", noting):
        asyncio.run(main())


@contextmanager
def cluster(folder, kill):
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    scheduler = Forked(be_scheduler, port)
    workers = [Forked(be_worker, address, folder, name, kill and name == "b") for name in "ab"]
    try:
        eventually(lambda: len(list(folder.glob("*.ready"))) == 2, "the workers")
        yield address, workers
    finally:
        for each in (*workers, scheduler):
            each.process.kill()
            each.result()


def small_partitions():
    mock.patch("sluice.images.sources.CHUNK_ROWS", 12).start()


@pytest.fixture(scope="module")
def alone(prefect_server, prefect_home, template_store, tmp_path_factory):
    """A batch of five partitions, and its verdicts from one process."""
    folder = tmp_path_factory.mktemp("dask")
    store = shutil.copytree(template_store, folder / "store")
    pixels, labels = digits(1500, 1560)
    labels[:6] = [str((int(label) + 3) % 10) for label in labels[:6]]
    noise = np.random.default_rng(0).normal(0, 25, (60, 32, 32, 3))
    for row in range(8, 60, 12):
        pixels[row] = (pixels[row] + noise[row]).clip(0, 255).astype(np.uint8)
    path = write_parquet(folder / "spread.parquet", pixels, labels)
    with mock.patch.dict(os.environ, PREFECT_API_URL=prefect_server.url, PREFECT_HOME=str(prefect_home)):
        return path, verdicts(store, run(path, store, fault=small_partitions).json["run"])


@pytest.mark.parametrize("kill", [False, True], ids=["healthy", "a worker is killed"])
def test_a_cluster_gives_the_verdicts_of_one_process(api, alone, store, tmp_path, monkeypatch, kill):
    path, expected = alone
    with cluster(tmp_path, kill) as (address, workers):
        monkeypatch.setenv("SLUICE_DASK_SCHEDULER", address)
        result = run(path, store, fault=small_partitions)
        assert [each.process.is_alive() for each in workers] == [True, not kill]
    assert (result.exit_code, result.json.get("decision")) == (0, "promoted"), result.output
    assert len(list(tmp_path.glob("*.embedded"))) == 2
    found = verdicts(store, result.json["run"])
    scores = [name for name in expected.column_names if name.startswith("score_") or name == "suspicion"]
    assert found.drop_columns(scores).to_pylist() == expected.drop_columns(scores).to_pylist()
    for name in scores:
        np.testing.assert_allclose(found[name].to_numpy(), expected[name].to_numpy(), rtol=1e-3, atol=1e-4)
    assert_verifies(store)
