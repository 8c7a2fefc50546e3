"""Threads for work that releases the interpreter lock: decoding, hashing and downloading."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

DOWNLOAD_THREADS = 8
_MAX_THREADS = 16
# Smaller images spend their time in Python, where threads only get in each other's way.
_WORTH_A_THREAD_BYTES = 8192


def decoding_threads(total_bytes: int, images: int) -> int:
    """Return how many threads decode these images fastest."""
    if images < 2 or total_bytes < images * _WORTH_A_THREAD_BYTES:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


def ordered_map(
    function: Callable[[T], R],
    items: Iterable[T],
    threads: int,
    *,
    ahead: int = 4,
    initializer: Callable[[], object] | None = None,
) -> Iterator[R]:
    """Like `map`, on threads. Each runs only `ahead` items ahead of the consumer, so memory stays flat."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, initializer=initializer) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
