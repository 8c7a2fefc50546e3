"""Time and peak memory of a stretch of code."""

import threading
import time
from typing import Self

import psutil

_SAMPLE_SECONDS = 0.05


class Usage:
    """`peak_mb` is the whole process's resident memory, so it includes the benchmark's own images."""

    seconds = 0.0
    peak_mb = 0.0

    def __enter__(self) -> Self:
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        self._start = time.perf_counter()
        return self

    def __exit__(self, *error: object) -> None:
        self.seconds = time.perf_counter() - self._start
        self._done.set()
        self._sampler.join()

    def _sample(self) -> None:
        process = psutil.Process()
        while True:
            self.peak_mb = max(self.peak_mb, process.memory_info().rss / 1e6)
            if self._done.wait(_SAMPLE_SECONDS):
                return
