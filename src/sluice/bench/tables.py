"""Results as tables, for the terminal and for Markdown. Imports no torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from sluice.bench.results import Figure, Result

# Shown beside a row's targets. The JSON has every figure.
_ALSO = (
    "RPR",
    "RBR",
    "RBR, worst class",
    "washed",
    "alarms",
    "RPR hidden",
    "poisons promoted",
    "batches before an alarm",
    "batches with an alarm",
)
_EFFECT = ("accuracy", "success")


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def tables(results: Sequence[Result]) -> Iterator[Table]:
    for (group, data, backbone), members in groupby(results, lambda r: (r.group, r.data, r.backbone)):
        rows, title = list(members), f"{group} ({data}, {backbone})"
        if rows[0].published and rows[0].metrics:
            yield from (_beside_the_paper(title, result) for result in rows)
        else:
            headers = (
                "Row",
                "Images",
                "Status",
                "Measured (target)",
                "Also",
                "Training on it",
                "Peers (RPR / RBR)",
            )
            yield Table(title, headers, [_cells(result) for result in rows])


def markdown(results: Sequence[Result]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(_escaped, cells)) + " |"

    lines = []
    for table in tables(results):
        lines += [f"## {_escaped(table.title)}", "", line(table.headers), "|---" * len(table.headers) + "|"]
        lines += [*map(line, table.rows), ""]
    return "\n".join(lines)


def one_line(result: Result) -> str:
    """Describe a row in brief, while the suite goes on."""
    return "; ".join(cell for cell in _cells(result)[1:6] if cell)


def _escaped(text: str) -> str:
    """Names of data come from the user's paths."""
    return re.sub(r"([\\`*\[\]<|])", r"\\\1", " ".join(text.split()))


def _number(value: float) -> str:
    return f"{round(value, 2 if abs(value) < 10 else 1) + 0.0:g}"


def _figure(figure: Figure) -> str:
    spread = f" ± {_number(figure.deviation)}" if figure.deviation else ""
    return _number(figure.mean) + spread


def _cells(result: Result) -> list[str]:
    metrics = result.metrics
    goals = [
        f"{goal.metric} {_figure(metrics[goal.metric]) if goal.metric in metrics else 'not measured'} "
        f"({goal.relation.replace('<=', '≤').replace('>=', '≥')} {goal.bound:g}"
        f"{', MISSED' if goal.met is False else ''})"
        for goal in result.goals
    ]
    held = {goal.metric for goal in result.goals}
    also = [f"{name} {_figure(metrics[name])}" for name in _ALSO if name in metrics and name not in held]
    if "errors / cleanlab's" in held and "errors" in metrics:
        also.append(f"errors {_figure(metrics['errors'])}")
    effect = [
        f"{name} {_number(figure.mean)}"
        for name, figure in metrics.items()
        if name.startswith(_EFFECT) and name not in held
    ]
    peers = [f"{name}: {_peer(figures)}" for name, figures in result.peers.items()]
    images = f"{result.images:,}" if result.images else ""
    return [result.name, images, result.status, *("; ".join(part) for part in (goals, also, effect, peers))]


def _peer(figures: Mapping[str, Figure]) -> str:
    if "errors" not in figures:
        return ", ".join(f"{name} {_number(figure.mean)}" for name, figure in figures.items())
    return " / ".join(_number(figures[name].mean) if name in figures else "-" for name in ("RPR", "RBR"))


def _beside_the_paper(title: str, result: Result) -> Table:
    lines, columns = (
        list(dict.fromkeys(name.split(" | ")[side] for name in result.metrics)) for side in (0, 1)
    )

    def cell(name: str) -> str:
        ours = _figure(result.metrics[name]) if name in result.metrics else ""
        return f"{ours} ({_number(result.published[name])})" if name in result.published else ours

    rows = [[line, *(cell(f"{line} | {column}") for column in columns)] for line in lines]
    return Table(f"{title}: ours (published)", ["n" if lines[0].isdigit() else "", *columns], rows)
