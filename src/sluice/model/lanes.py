"""Many small pieces of torch work, shared out a piece to a core.

Split among all cores, as torch would do it, each of a piece's operations takes microseconds, and the cores spend
their time waiting for each other.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import torch

from sluice.images.threads import ordered_map

T = TypeVar("T")
R = TypeVar("R")


def in_lanes(work: Callable[[T], R], pieces: Iterable[T], most: int) -> Iterator[R]:
    """Like `map`, with up to `most` pieces at once. If that is too few for the cores, torch splits each."""
    cores = torch.get_num_threads()
    lanes = min(cores, most) if 2 * most > cores else 1
    return ordered_map(work, pieces, lanes, initializer=alone)


def alone() -> AbstractContextManager[Any]:
    """Keep this thread's torch work on one core: from now on, or for the length of a `with` block.

    OpenMP's limit is the calling thread's own; `torch.set_num_threads` would also bind every later thread.
    """
    torch.get_num_threads()  # A thread's first use of torch resets its limit.
    return _openmp().limit(limits=1)


@cache
def _openmp() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")
