"""The speed suite: Sluice beside the script that a user would write, as whole processes with a cold cache."""

import importlib.metadata
import importlib.util
import os
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sluice.bench.speed_rig import Figure, Process, Rig
from sluice.bench.speed_rows import ROWS
from sluice.errors import InputError, SluiceError
from sluice.records import Record

_NEED_CLEANLAB = {"init", "scan", "small", "web", "photos"}


class RowResult(Record):
    """`processes` are those that the row was the first to need."""

    figures: tuple[Figure, ...]
    processes: tuple[Process, ...]
    failure: str | None


class SpeedResults(Record):
    setup: str
    """The machine, the backbone, the data and the scale."""
    rows: dict[str, RowResult]

    @property
    def figures(self) -> list[Figure]:
        return [figure for row in self.rows.values() for figure in row.figures]

    @property
    def processes(self) -> list[Process]:
        return [process for row in self.rows.values() for process in row.processes]

    @property
    def failures(self) -> dict[str, str]:
        return {name: row.failure for name, row in self.rows.items() if row.failure}

    def markdown(self) -> str:
        lines = [
            f"{self.setup}.",
            "",
            "| Measure | Value | Target | Met |",
            "|---|---|---|---|",
        ]
        for figure in self.figures:
            value = f"{figure.value:,.2f} {figure.unit}" if figure.unit else f"{figure.value:,.0f}"
            met = {True: "yes", False: "**no**", None: ""}[figure.met]
            lines.append(f"| {figure.measure} | {value} | {figure.target} | {met} |")
        lines += [
            "",
            "| Process | Seconds | CPU seconds | Peak MiB | Stages, in seconds |",
            "|---|---|---|---|---|",
        ]
        for process in self.processes:
            usage = f"{process.cpu_seconds:.1f} | {process.peak_mib:,.0f}" if process.peak_mib else " | "
            stages = ", ".join(f"{name} {seconds:.1f}" for name, seconds in process.stages.items())
            lines.append(f"| {process.name} | {process.seconds:.1f} | {usage} | {stages} |")
        for row, cause in self.failures.items():
            lines += ["", f"The row `{row}` failed:", "", *(f"    {line}" for line in cause.splitlines())]
        return "\n".join(lines) + "\n"


def run_speed_suite(data: Path, out: Path, *, rows: Sequence[str] = (), scale: float = 1.0) -> SpeedResults:
    """Measure `rows` (by default all of `ROWS`), with every number of images multiplied by `scale`.

    `data` holds `trusted`, `holdout` and `batch`. `speed.json` and `speed.md` in `out` are rewritten after
    each row, and keep the other rows of an earlier run of the same setup. A row that fails stops no other.
    """
    if unknown := [row for row in rows if row not in ROWS]:
        raise InputError(f"The speed suite has no row {unknown[0]!r}. It has {', '.join(ROWS)}.")
    if not scale > 0:
        raise InputError("The scale must be above 0.")
    chosen = [row for row in ROWS if row in rows or not rows]
    if _NEED_CLEANLAB.intersection(chosen) and not importlib.util.find_spec("cleanlab"):
        raise InputError("The baseline script needs cleanlab: pip install cleanlab.")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="speed-", dir=out) as work:
        rig, file = Rig(data, Path(work).resolve(), scale), out / "speed.json"
        network = f"{rig.settings.backbone} at {rig.settings.image_size} px"
        results = SpeedResults(setup=f"{_machine()}; {network}; {data.name} at scale {scale:g}", rows={})
        if (
            file.exists()
            and (old := SpeedResults.model_validate_json(file.read_text())).setup == results.setup
        ):
            results = old
        for row in chosen:
            results = SpeedResults(setup=results.setup, rows={**results.rows, row: _measure(rig, row)})
            file.write_text(results.model_dump_json(indent=2))
            (out / "speed.md").write_text(results.markdown())
    return results


def _measure(rig: Rig, row: str) -> RowResult:
    first, figures, failure = len(rig.processes), [], None
    try:
        figures = ROWS[row](rig)
    except InputError:
        raise
    except SluiceError as error:
        failure = str(error)
    return RowResult(figures=tuple(figures), processes=tuple(rig.processes[first:]), failure=failure)


def _machine() -> str:
    import torch

    from sluice.model.device import cpu_capabilities, cpu_has_bf16, cpu_has_vnni

    name = cpu_capabilities().get("cpu_name") or platform.machine()
    units = [torch.backends.cpu.get_cpu_capability(), *["VNNI"] * cpu_has_vnni(), *["bf16"] * cpu_has_bf16()]
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return (
        f"{name} ({', '.join(units)}), {torch.get_num_threads()} threads on {os.cpu_count()} cores{gpu}; "
        f"Python {platform.python_version()}, torch {importlib.metadata.version('torch')}"
    )
