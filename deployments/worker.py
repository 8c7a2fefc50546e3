"""The worker of `serve`: a Prefect process worker whose runs start with their imports done.

Importing torch, Great Expectations and Prefect takes longer than screening a small batch. Here a fork server
imports them once, and each run is a fork of it. It never touches CUDA, so its forks can.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any
from uuid import UUID

import anyio
import anyio.abc
from prefect.client.schemas.objects import FlowRun
from prefect.context import SettingsContext, get_settings_context
from prefect.engine import handle_engine_signals
from prefect.flow_engine import load_flow_and_flow_run, run_flow
from prefect.settings import Settings
from prefect.states import Cancelled
from prefect.workers.process import ProcessJobConfiguration, ProcessWorker, ProcessWorkerResult

from sluice.flows.server import end_with_parent
from sluice.flows.session import flush, terminal_shows
from sluice.settings import load_settings

PRELOAD = [
    "prefect.task_engine",
    "sluice.deployments.worker",
    "sluice.flows.inbox",
    "sluice.model.backbone",
    "sluice.store.s3",
]
_CANCEL_CHECK_SECONDS = 5
_STOP_SECONDS = 20

_processes: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")


class WarmWorker(ProcessWorker):
    @classmethod
    def __dispatch_key__(cls) -> str:
        """Leave the type `process` to Prefect's own worker, which can serve the same pool."""
        return "sluice-process"

    async def run(
        self,
        flow_run: FlowRun,
        configuration: ProcessJobConfiguration,
        task_status: anyio.abc.TaskStatus[int] | None = None,
    ) -> ProcessWorkerResult:
        env = {name: value for name, value in configuration.env.items() if value is not None}
        process = _processes.Process(target=_execute, args=(flow_run.id, env))
        await anyio.to_thread.run_sync(process.start)
        if task_status:
            task_status.started(process.pid)
        cancelled = False
        try:
            while process.is_alive() and not cancelled:
                await anyio.to_thread.run_sync(process.join, _CANCEL_CHECK_SECONDS)
                cancelled = await self._is_cancelling(flow_run.id)
        finally:
            with anyio.CancelScope(shield=True):
                process.terminate()
                await anyio.to_thread.run_sync(process.join, _STOP_SECONDS)
                process.kill()
                await anyio.to_thread.run_sync(process.join)
        if cancelled:
            await self.client.set_flow_run_state(flow_run.id, Cancelled(), force=True)
        return ProcessWorkerResult(
            identifier=str(process.pid), status_code=0 if cancelled else process.exitcode
        )

    async def _is_cancelling(self, flow_run_id: UUID) -> bool:
        try:
            state = (await self.client.read_flow_run(flow_run_id)).state
        except Exception:  # A run can outlast an outage of the server.
            return False
        return state is not None and state.is_cancelling()


def _execute(flow_run_id: UUID, env: dict[str, str]) -> None:
    """What `python -m prefect.engine` does, in a process that ends with its worker."""

    def end_with_worker() -> None:
        if worker := multiprocessing.parent_process():
            worker.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end_with_worker, daemon=True).start()
    os.environ.update(env)
    with (
        SettingsContext(profile=get_settings_context().profile, settings=Settings()),
        terminal_shows(_is_news),
        handle_engine_signals(flow_run_id),
    ):
        try:
            flow_run, flow = load_flow_and_flow_run(flow_run_id)
            run_flow(flow, flow_run=flow_run, return_type="state")
        finally:
            flush()


def _is_news(record: logging.LogRecord) -> bool:
    if record.name.startswith("prefect.flow_runs") and record.getMessage().startswith("Finished"):
        return getattr(record, "flow_run_name", "") != "sweep" or record.levelno > logging.INFO
    return record.levelno >= logging.WARNING


async def _work() -> None:
    settings = load_settings()
    worker = WarmWorker(
        settings.work_pool, name=sys.argv[1], limit=settings.concurrent_runs, create_pool_if_not_found=False
    )
    if os.name != "nt":
        _processes.set_forkserver_preload(PRELOAD)
        warming = _processes.Process(target=int)
        await anyio.to_thread.run_sync(warming.start)  # It returns once the imports are done.
    await worker.start(printer=lambda _: None)


def main() -> None:
    end_with_parent()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    logging.getLogger("prefect.workers").setLevel(logging.WARNING)
    with suppress(KeyboardInterrupt), terminal_shows(_is_news):
        anyio.run(_work)
