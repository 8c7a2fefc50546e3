"""Progress on standard error: bars in a terminal, a line per step in a log."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sluice.progress import Advance
from sluice.report.text import printable


class Bars:
    """A `sluice.progress.Display`. Steps may nest, and may run in several threads."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._lock = threading.Lock()
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )

    @contextmanager
    def __call__(self, description: str, total: int | None) -> Iterator[Advance]:
        description = printable(description)
        if not self._console.is_interactive:
            if total != 0:
                self._console.print(description if total is None else f"{description} ({total:,})")
            yield lambda steps: None
            return
        with self._lock:
            task = self._progress.add_task(description, total=total)
            self._progress.start()
        try:
            yield lambda steps: self._progress.advance(task, steps)
        finally:
            with self._lock:
                self._progress.remove_task(task)
                if not self._progress.tasks:
                    self._progress.stop()
