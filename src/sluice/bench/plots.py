"""Results as pictures. They show figures only, never the images."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sluice.bench.results import Result

_OURS = "#0b5cad"
_PEER_MARKERS = "s^vDP*X"


def draw(results: Sequence[Result], out: Path) -> list[Path]:
    """Write the pictures into `out`/plots."""
    folder, paths = out / "plots", []
    folder.mkdir(exist_ok=True)
    for name, figure in _figures(results):
        paths.append(folder / f"{name}.png")
        figure.savefig(paths[-1], dpi=90)
    return paths


def _figures(results: Sequence[Result]) -> Iterator[tuple[str, Figure]]:
    if rated := [result for result in results if {"RPR", "RBR"} & result.metrics.keys()]:
        yield "removal", _removal(rated)
    for result in results:
        if "1 | SPIA RPR" in result.metrics:
            yield result.name, _sweep(result)
    shown = {result.name: result for result in results if "confusion" in result.details}
    for name in ("flip-concentrated", "flip-paired", "class-shift-8", "partition-4", "partition-5"):
        if name in shown:
            yield f"confusion-{name}", _confusion(shown[name])


def _removal(results: Sequence[Result]) -> Figure:
    """A line for each row, with Sluice and its peers on it."""
    figure = Figure((12, 1.8 + 0.24 * len(results)), layout="constrained")
    found, lost = figure.subplots(1, 2, sharey=True)
    peers = dict.fromkeys(name for r in results for name, figures in r.peers.items() if "errors" in figures)
    for axes, metric in ((found, "RPR"), (lost, "RBR")):
        for number, name in enumerate(peers):
            means = [
                r.peers[name][metric].mean if metric in r.peers.get(name, {}) else np.nan for r in results
            ]
            style = {"marker": _PEER_MARKERS[number % len(_PEER_MARKERS)], "color": f"C{number + 1}"}
            axes.scatter(means, range(len(results)), s=22, alpha=0.7, label=name, **style)
        ours = {line: r.metrics[metric] for line, r in enumerate(results) if metric in r.metrics}
        means, spread = [one.mean for one in ours.values()], [one.deviation or 0 for one in ours.values()]
        axes.errorbar(means, list(ours), xerr=spread, fmt="o", color=_OURS, label="Sluice")
        axes.grid(alpha=0.3)
    found.set(xlabel="Poison removed, % (right is better)", xlim=(-2, 102), ylim=(len(results), -1))
    found.set_yticks(range(len(results)), [f"{r.name} ({r.images:,})" for r in results], fontsize=8)
    lost.set_xscale("symlog", linthresh=1)
    lost.set(xlabel="Good images removed, % (left is better)", xlim=(-0.05, 110))
    lost.set_xticks([0, 0.5, 1, 3, 10, 30, 100], ["0", "0.5", "1", "3", "10", "30", "100"])
    figure.legend(*found.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _sweep(result: Result) -> Figure:
    figure = Figure((9, 3.4), layout="constrained")
    parts = sorted({int(name.split(" | ")[0]) for name in result.metrics})
    for axes, algorithm in zip(figure.subplots(1, 2, sharey=True), ("SPIA", "RPIA"), strict=True):
        for metric, colour in (("RPR", _OURS), ("RBR", "C1")):
            names = [f"{n} | {algorithm} {metric}" for n in parts]
            axes.plot(
                parts, [result.metrics[name].mean for name in names], color=colour, label=f"{metric}, ours"
            )
            theirs = [result.published[name] for name in names]
            axes.plot(parts, theirs, "o", color=colour, fillstyle="none", label=f"{metric}, published")
        axes.set(title=algorithm, xscale="log", xlabel="n", ylabel="%")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(result.group)
    return figure


def _confusion(result: Result) -> Figure:
    matrices, classes = result.details["confusion"], result.details["classes"]
    figure = Figure((4 * len(matrices), 4.2), layout="constrained")
    panels = figure.subplots(1, len(matrices), sharey=True)
    for axes, (name, counts) in zip(panels, matrices.items(), strict=True):
        matrix = np.array(counts)
        shares = matrix / matrix.sum(axis=1, keepdims=True).clip(min=1)
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        axes.set(title=f"{name}: {np.trace(matrix) / matrix.sum():.1%}", xlabel="predicted")
        if len(classes) <= 20:
            labels = [label[:20] for label in classes]
            axes.set_xticks(range(len(classes)), labels, rotation=90, fontsize=7, parse_math=False)
            axes.set_yticks(range(len(classes)), labels, fontsize=7, parse_math=False)
    panels[0].set_ylabel("true")
    figure.colorbar(image, ax=panels, shrink=0.7)
    return figure
