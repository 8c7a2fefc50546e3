"""Measuring a batch while it is still being ingested, from the pixels that ingest has just decoded."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from sluice.defence.records import Guard
from sluice.images.labels import resolve_labels
from sluice.stages.features import open_engine
from sluice.stages.measure import Gauge
from sluice.stages.run import Run
from sluice.stages.selection import Selection
from sluice.store.partitions import PartitionReader

# One partition is in the backbone while the pixels of the next are measured.
_AT_ONCE = 2


@contextmanager
def measuring(run: Run, guard: Guard) -> Iterator[Callable[[PartitionReader], None]]:
    """Yield a `written` for `ingest`, which holds it up if it runs ahead. `detect` then finds the caches full."""
    pending: deque[Future[None]] = deque()

    def written(reader: PartitionReader) -> None:
        if len(pending) > _AT_ONCE:
            pending.popleft().result()
        pending.append(pool.submit(_measure, run, guard, reader))

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        pending.append(pool.submit(open_engine(run, guard.backbone).prepare))
        yield written
        for future in pending:
            future.result()


def _measure(run: Run, guard: Guard, reader: PartitionReader) -> None:
    ids, labels = (reader.table[name].to_pylist() for name in ("image_id", "label"))
    judged = np.flatnonzero(
        [bool(i and y) for i, y in zip(ids, resolve_labels(labels, guard.classes), strict=True)]
    )
    images = Selection((reader.partition,), judged * 0, judged, [ids[offset] for offset in judged])
    Gauge(run, guard.backbone, guard.pixels, reader).measure(images)
