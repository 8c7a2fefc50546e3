"""What commands print. Nothing that passes through here is read as Rich markup or a terminal escape."""

from __future__ import annotations

import json as jsonlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TextIO

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from sluice.report.summary import headline, summary
from sluice.report.text import printable

if TYPE_CHECKING:
    from sluice.stages.run import Outcome
    from sluice.store.dataset import Dataset

BLOCKED = 3
"""The exit status of a command whose batch the gate stopped."""

_LOG_WIDTH = 200
_stdout: ContextVar[TextIO | None] = ContextVar("stdout", default=None)


class _Printable:
    """Renders its content with control characters spelt out."""

    def __init__(self, content: RenderableType) -> None:
        self._content = content

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for text, style, _ in console.render(self._content, options):
            yield Segment("\n".join(map(printable, text.split("\n"))), style)


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _LOG_WIDTH
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def show(content: RenderableType, *, stderr: bool = False) -> None:
    """Print text or a Rich renderable. Text is left to the terminal to wrap, so that paths can be copied."""
    console(stderr=stderr).print(_Printable(content), soft_wrap=isinstance(content, str | Text))


def note(message: RenderableType) -> None:
    """Tell the user something that is not the command's result."""
    show(message, stderr=True)


def emit(json: bool, data: dict[str, Any], text: RenderableType) -> None:
    """Print a command's result: `data` under `--json`, else `text`."""
    if json:
        print(jsonlib.dumps(data, indent=2, allow_nan=False), file=_stdout.get() or sys.stdout, flush=True)
    else:
        show(text)


def fail(message: str, json: bool) -> None:
    note(Text.assemble(("Error: ", "bold red"), message))
    if json:
        emit(json, {"error": message}, message)


@contextmanager
def reserved_stdout(json: bool) -> Iterator[None]:
    """Under `--json`, send whatever a library prints to standard error, so that only `emit` gets through."""
    token = _stdout.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr if json else sys.stdout):
            yield
    finally:
        _stdout.reset(token)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a table whose cells are plain text, one line each."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(*(printable(str(cell)) for cell in row))
    return result


def fields(rows: Iterable[tuple[str, str]]) -> Text:
    """Build lines of a name and a value."""
    return Text("\n").join(Text.assemble((f"  {name:<10}", "dim"), printable(value)) for name, value in rows)


def describe_outcome(dataset: Dataset, outcome: Outcome) -> Text:
    data = summary(dataset, outcome)
    rows = [("Batch", f"{outcome.batch.name} (run {outcome.run_id})")]
    if counted := [f"{count:,} {action}" for action, count in data["counts"].items() if count]:
        rows.append(("Images", ", ".join(counted)))
    rows += [
        ("Alarm", alarm["message"]) for alarm in data["alarms"] if alarm["message"] not in outcome.reason
    ]
    rows += [
        ("Failed", check.name if check.message in outcome.reason else f"{check.name}: {check.message}")
        for check in outcome.checks
        if not check.passed
    ]
    rows += [("Note", text) for text in data["notes"]]
    if outcome.evaluation:
        rows.append(
            ("Accuracy", f"{data['accuracy_before']:.1%} -> {data['accuracy_after']:.1%} on the holdout")
        )
    if data["verdicts"]:
        rows.append(("Verdicts", data["verdicts"]))
    rows.append(("Report", data["report"]))
    colour = "red" if outcome.decision == "blocked" else "green"
    return Text.assemble(
        (f"{headline(outcome)}. ", f"bold {colour}"), printable(outcome.reason), "\n", fields(rows)
    )


def show_outcome(dataset: Dataset, outcome: Outcome, json: bool) -> None:
    """Print how a run ended, and exit with status 3 if it was blocked."""
    emit(json, summary(dataset, outcome), describe_outcome(dataset, outcome))
    if outcome.decision == "blocked":
        raise SystemExit(BLOCKED)
