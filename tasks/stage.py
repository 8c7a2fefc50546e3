"""What every stage's task has in common: retries, a time, and progress in the UI."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, Concatenate, ParamSpec, TypeVar, cast
from uuid import UUID

from prefect import State, get_run_logger, runtime, task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE

from sluice.progress import Advance, current_display, displayed_by
from sluice.stages.run import Run
from sluice.store.errors import DamagedObject, LostRace, StoreError

P = ParamSpec("P")
T = TypeVar("T")

_UPDATE_SECONDS = 3.0


class Meter:
    """The times of a run's stages, and its progress bar in the UI."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.last_task: UUID | None = None
        self._context = copy_context()  # Stages also advance from threads of their own.
        self._lock = threading.Lock()
        self._artifact = cast(UUID, create_progress_artifact(0, key="progress", description="Starting"))
        self._percent = 0.0
        self._updated = time.monotonic()

    def show(self, percent: float, description: str, *, now: bool = False) -> None:
        with self._lock:
            self._percent = max(self._percent, percent)
            if now or time.monotonic() - self._updated > _UPDATE_SECONDS:
                self._updated = time.monotonic()
                self._context.run(update_progress_artifact, self._artifact, self._percent, description)

    @contextmanager
    def measuring(self, name: str, start: float, end: float) -> Iterator[None]:
        """Time a stage, and let its own progress bars move the run's from `start` to `end` percent."""
        terminal = current_display()

        @contextmanager
        def display(description: str, total: int | None) -> Iterator[Advance]:
            done = 0
            with terminal(description, total) as advance_terminal:

                def advance(steps: int) -> None:
                    nonlocal done
                    done += steps
                    advance_terminal(steps)
                    share = min(done / total, 1) if total else 0
                    self.show(start + (end - start) * share, f"{name}: {done:,} done")

                yield advance

        self.last_task = UUID(runtime.task_run.id)
        self.show(start, name)
        began = time.perf_counter()
        try:
            with displayed_by(display):
                yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - began


_meter: ContextVar[Meter] = ContextVar("meter")


@contextmanager
def metered() -> Iterator[Meter]:
    """Stages run inside this, in a flow."""
    meter = Meter()
    token = _meter.set(meter)
    try:
        yield meter
        meter.show(100, "Finished", now=True)
    finally:
        _meter.reset(token)


def _current_meter() -> Meter:
    # Dask pickles a task with the globals that it names, and a ContextVar cannot be pickled.
    return _meter.get()


def seconds() -> dict[str, float]:
    """Return the time that each stage of this run has taken so far."""
    return dict(_current_meter().seconds)


def _store_may_recover(_task: Any, _task_run: Any, state: State) -> bool:
    error = state.result(raise_on_failure=False, _sync=True)  # type: ignore[call-overload]
    return isinstance(error, StoreError) and not isinstance(error, LostRace | DamagedObject)


def stage(
    name: str, percent: tuple[float, float]
) -> Callable[[Callable[Concatenate[Run, P], T]], Callable[Concatenate[Run, P], T]]:
    """Make a Prefect task of a stage. The store is the cache, so Prefect keeps no result."""

    def decorate(work: Callable[Concatenate[Run, P], T]) -> Callable[Concatenate[Run, P], T]:
        @functools.wraps(work)
        def measured(run: Run, *args: P.args, **kwargs: P.kwargs) -> T:
            with _current_meter().measuring(name, *percent):
                return work(run, *args, **kwargs)

        as_task = task(
            name=name,
            task_run_name=name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=2,
            retry_delay_seconds=[2, 10],
            retry_condition_fn=_store_may_recover,
        )
        return cast(Callable[Concatenate[Run, P], T], as_task(measured))

    return decorate


def log(message: str) -> None:
    get_run_logger().info("%s", message)
