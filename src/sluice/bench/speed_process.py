"""Time whole processes, and watch the memory of everything that they start."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from sluice.errors import SluiceError

Command = Sequence[str | int | Path]

SLUICE = (sys.executable, "-m", "sluice")
# -P keeps the script's folder, whose modules have common names, off the import path.
BASELINE = (sys.executable, "-P", str(Path(__file__).with_name("speed_baselines.py")))

_SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """The largest sum of resident memory over the process and its descendants; shared pages count in each."""
    stdout: str
    stderr: str

    @property
    def json(self) -> dict[str, Any]:
        return json.loads(self.stdout)


def timed(command: Command) -> Timing:
    """Run `command` to its end. Any exit status but 0 is an error: a failed run's time means nothing."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        before, start, peak = os.times(), time.perf_counter(), 0
        with _started(words, stdout, stderr) as process:
            while process.poll() is None:
                peak = max(peak, _resident_bytes(process.pid))
                time.sleep(_SAMPLE_SECONDS)
        seconds, after = time.perf_counter() - start, os.times()
        stdout.seek(0)
        stderr.seek(0)
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        timing = Timing(seconds, cpu, peak, stdout.read(), stderr.read())
    if process.returncode:
        output = (timing.stdout[-1500:] + timing.stderr[-1500:]).strip()
        raise SluiceError(f"`{' '.join(words[1:])}` ended with status {process.returncode}:\n{output}")
    return timing


@contextmanager
def background(command: Command, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Keep a server running for the length of the block."""
    with log.open("w") as file, _started([str(word) for word in command], file, file) as process:
        yield process


@contextmanager
def _started(words: list[str], stdout: Any, stderr: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr) as process:
        try:
            yield process
        finally:
            process.terminate()


def _resident_bytes(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total
