"""Progress of long loops, sent to whichever display the caller has installed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]
Display = Callable[[str, int | None], AbstractContextManager[Advance]]


@contextmanager
def _silent(description: str, total: int | None) -> Iterator[Advance]:
    yield lambda steps: None


_display: ContextVar[Display] = ContextVar("display", default=_silent)


def current_display() -> Display:
    """Return the installed display, for one that wants to wrap it."""
    return _display.get()


def track(description: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """Open a progress bar; the value it yields takes the number of steps just finished."""
    return _display.get()(description, total)


@contextmanager
def displayed_by(display: Display) -> Iterator[None]:
    """Send the progress of the enclosed code to `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
