"""`sluice bench`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Group, RenderableType
from rich.text import Text

from sluice.cli import options
from sluice.cli.output import emit, fields, note, table
from sluice.errors import InputError, SluiceError
from sluice.settings import load_settings

_DEFENCE = "Defence suite"


def bench(
    suite: Annotated[Literal["quick", "defence", "papers", "speed"], typer.Option()] = "quick",
    data: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="A folder with trusted, holdout and batch, or one labelled set to split."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Rows are merged with those already there.",
            show_default="./sluice-bench/SUITE",
        ),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="ROWS", help="Names or patterns, such as 'clean,flip-*'.")
    ] = None,
    list_rows: Annotated[
        bool, typer.Option("--list", help="Name the suite's rows, and run nothing.")
    ] = False,
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Repeat each row with N seeds.")] = 1,
    batch_size: Annotated[
        list[int] | None,
        typer.Option(
            min=20,
            metavar="N",
            help="Repeatable.",
            show_default="half the batch set, and all",
            rich_help_panel=_DEFENCE,
        ),
    ] = None,
    other: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Data for the other-* rows. Repeatable.", rich_help_panel=_DEFENCE),
    ] = None,
    poisons: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Holds tap.parquet and polytope.parquet.", rich_help_panel=_DEFENCE),
    ] = None,
    cache: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For attacks and features.", show_default="~/.cache/sluice"),
    ] = None,
    reuse: Annotated[
        bool, typer.Option("--reuse", help="Keep what the last run's `init` fitted, instead of fitting anew.")
    ] = False,
    scale: Annotated[
        float, typer.Option(min=0.001, help="Multiplies the speed suite's numbers of images.")
    ] = 1.0,
    label_column: options.LabelColumnOption = None,
    image_column: options.ImageColumnOption = None,
    json: options.JsonOption = False,
) -> None:
    """Attack labelled images, and measure what Sluice and its peers catch. Your store is not touched."""
    settings = load_settings(label_column=label_column, image_column=image_column)
    patterns = [pattern.strip() for given in only or () for pattern in given.split(",")]
    out = (out or Path("sluice-bench", suite)).absolute()
    if list_rows:
        _list(suite, patterns, json)
        return
    if data is None:
        raise InputError("Give --data PATH: labelled images to attack.")
    if suite == "speed":
        _speed(Path(data), out, patterns, scale, json)
        return

    from sluice.attacks.cache import default_folder
    from sluice.bench import peers, suites, tables

    if suite != "papers" and peers.missing():
        note("A peer is left out. For both: pip install cleanlab adversarial-robustness-toolbox")
    plan = suites.Plan(
        suite=suite,
        data=data,
        out=out,
        cache=cache or default_folder(),
        others=other or (),
        poisons=poisons,
        only=patterns,
        seeds=seeds,
        sizes=batch_size or (),
        reuse=reuse,
    )
    results = []
    for result in suites.run_suite(plan, settings):
        note(f"{result.name}: {tables.one_line(result)}")
        results.append(result)
    if not results:
        raise InputError("The other-* rows need --other PATH.")
    suites.publish(out)
    parts: list[RenderableType] = []
    for one in tables.tables(results):
        parts += [Text(one.title, "bold"), table(one.headers, one.rows), ""]
    files = {
        "results": str(out / "results.json"),
        "table": str(out / "results.md"),
        "plots": str(out / "plots"),
    }
    rows = [result.model_dump(mode="json") for result in results]
    emit(
        json,
        {**files, "rows": rows},
        Group(*parts, fields((key.title(), path) for key, path in files.items())),
    )


def _list(suite: str, patterns: list[str], json: bool) -> None:
    if suite == "speed":
        from sluice.bench.speed_rows import ROWS

        names = list(ROWS)
    else:
        from sluice.bench.suites import select

        names = [row.name for row in select(suite, patterns)]
    emit(json, {"rows": names}, "\n".join(names))


def _speed(data: Path, out: Path, rows: list[str], scale: float, json: bool) -> None:
    from sluice.bench.speed import run_speed_suite

    results = run_speed_suite(data, out, rows=rows, scale=scale)
    emit(json, results.model_dump(mode="json"), results.markdown())
    if results.failures:
        raise SystemExit(SluiceError.exit_code)
