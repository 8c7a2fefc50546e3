"""Spreading a stage's per-partition work over a Dask cluster, through Prefect's Dask task runner."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from sluice.errors import InputError, SluiceError
from sluice.settings import Settings
from sluice.stages.measure import two_at_a_time
from sluice.stages.run import Mapper
from sluice.tasks.gpu import device_slot

if TYPE_CHECKING:
    from prefect_dask import DaskTaskRunner


@task(name="partition", task_run_name="partition", cache_policy=NO_CACHE, persist_result=False)
def _partition(call: Callable[[], Any], settings: Settings, gpu: bool) -> Any:
    with device_slot(settings) if gpu else nullcontext():
        return call()


@contextmanager
def spread(settings: Settings, *, gpu: bool) -> Iterator[Mapper]:
    """Yield the mapper for a stage: over the cluster if a scheduler is set, else on this machine.

    Whoever computes holds the GPU slot. A stage that held one while it waited for the cluster would starve a
    Dask worker on the same device.
    """
    if settings.dask_scheduler is None:
        with device_slot(settings) if gpu else nullcontext():
            yield two_at_a_time if gpu else map
        return
    try:
        from prefect_dask import DaskTaskRunner
    except ImportError as error:
        raise InputError(
            "dask_scheduler is set, but Dask is not installed: pip install prefect-dask"
        ) from error
    with ExitStack() as stack:
        runner = stack.enter_context(DaskTaskRunner(address=settings.dask_scheduler))
        try:
            threads = sum(runner.client.nthreads().values())
        except OSError as error:
            raise SluiceError(
                f"No Dask scheduler answers at {settings.dask_scheduler}. Start it, or unset dask_scheduler."
            ) from error
        yield partial(_map, runner, 2 * max(threads, 1), settings, gpu)


def _map(
    runner: "DaskTaskRunner",
    window: int,
    settings: Settings,
    gpu: bool,
    work: Callable[[Any], Any],
    items: Iterable[Any],
) -> Iterator[Any]:
    """Keep at most `window` items in flight, so that a batch is never in memory as a whole."""
    flying: deque[Any] = deque()
    for item in items:
        # As one callable, the item is not taken apart by Prefect's search for futures.
        parameters = {"call": partial(work, item), "settings": settings, "gpu": gpu}
        flying.append(runner.submit(_partition, parameters))
        if len(flying) >= window:
            yield flying.popleft().result()
    while flying:
        yield flying.popleft().result()
