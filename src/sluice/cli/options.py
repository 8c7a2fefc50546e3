"""Options that several commands share. `None` leaves the choice to `SLUICE_*` and `sluice.toml`."""

import shlex
from typing import Annotated, Literal

import typer

_SANITIZER = "Wrong labels"
_COLUMNS = "Tables and lists"

BatchArgument = Annotated[
    str,
    typer.Argument(
        metavar="BATCH",
        help="A folder per class, Parquet, a .csv or .jsonl list, or a zip or tar of these; local or s3://.",
    ),
]
StoreOption = Annotated[
    str | None,
    typer.Option("--store", metavar="DIR|s3://...", help="The store.", show_default="./sluice-store"),
]
DatasetOption = Annotated[
    str | None,
    typer.Option("--dataset", metavar="NAME", help="The dataset in the store.", show_default="default"),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]

SanitizerOption = Annotated[
    Literal["auto", "spia", "rpia"] | None,
    typer.Option("--sanitizer", help="How they are found.", show_default="auto", rich_help_panel=_SANITIZER),
]
PartsOption = Annotated[
    int | None,
    typer.Option("--parts", metavar="N", help="The parts of SPIA and RPIA.", rich_help_panel=_SANITIZER),
]
RoundsOption = Annotated[
    int | None,
    typer.Option(
        "--rounds", metavar="K", help="The rounds of RPIA.", show_default="100", rich_help_panel=_SANITIZER
    ),
]
DeltaOption = Annotated[
    float | None,
    typer.Option(
        "--delta",
        metavar="D",
        help="The accuracy that a part may fall short by.",
        show_default="0.2",
        rich_help_panel=_SANITIZER,
    ),
]

LabelColumnOption = Annotated[
    str | None,
    typer.Option("--label-column", metavar="NAME", help="The column of labels.", rich_help_panel=_COLUMNS),
]
ImageColumnOption = Annotated[
    str | None,
    typer.Option(
        "--image-column", metavar="NAME", help="The column of images or file names.", rich_help_panel=_COLUMNS
    ),
]


def repeated(store: str | None, dataset: str | None) -> str:
    """Return the flags that a suggested command needs to reach the same dataset, with a leading space."""
    flags = {"--store": store, "--dataset": dataset}
    return "".join(f" {flag} {shlex.quote(value)}" for flag, value in flags.items() if value)
