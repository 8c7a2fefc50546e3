"""`sluice export` and `sluice trace`."""

from __future__ import annotations

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.text import Text

from sluice.cli import options
from sluice.cli.output import emit, fields
from sluice.errors import InputError
from sluice.report.text import plural, printable
from sluice.settings import load_settings
from sluice.store.dataset import Dataset

if TYPE_CHECKING:
    from sluice.stages.lineage import History

_ROLES = {"holdout": "Holdout", "watchlist": "Watchlist", "trusted": "Trusted", "release": "Released"}


def export(
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new or empty local folder.")],
    format: Annotated[
        Literal["folder", "parquet"], typer.Option("--format", help="A folder per class, or Parquet.")
    ] = "folder",
    version: Annotated[
        int | None,
        typer.Option("--version", metavar="N", help="The version.", show_default="the current one"),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="FOLDER", help="Also write the model there, for timm.")
    ] = None,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    json: options.JsonOption = False,
) -> None:
    """Write a version's training images, as they were screened, with a card that gives their lineage."""
    settings = load_settings(store=store, dataset=dataset)
    source = Dataset.open(settings.store, settings.dataset)
    manifest = source.current() if version is None else source.version(version)
    folder, model_folder = _local(out), _local(model) if model else None
    if model_folder and model_folder.is_relative_to(folder):
        raise InputError("Put --model outside OUT: a loader would take its folder for a class.")

    from sluice.stages import export as stage

    stage.export(source, manifest, folder, format)
    rows = [("Card", str(folder / stage.CARD))]
    if model_folder:
        from sluice.stages.export_model import export_model
        from sluice.stages.run import Run

        export_model(Run.start(settings), manifest, model_folder)
        rows.append(("Model", str(model_folder)))
    data = {"version": manifest.version, "images": manifest.images, "format": format, "path": str(folder)}
    headline = f"Exported version {manifest.version}, {plural(manifest.images, 'image')}, to {folder}."
    emit(
        json,
        data | {name.lower(): value for name, value in rows},
        Text.assemble(headline, "\n", fields(rows)),
    )


def _local(location: str) -> Path:
    if "://" in location:
        raise InputError("An export is written to a local folder. Upload it from there.")
    return Path(location).expanduser().resolve()


def trace(
    image: Annotated[
        str,
        typer.Argument(metavar="IMAGE", help="A file, the start of a sha256, or a path within a batch."),
    ],
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    json: options.JsonOption = False,
) -> None:
    """Tell where an image came from, how it scored, and which versions hold it."""
    settings = load_settings(store=store, dataset=dataset)

    from sluice.stages import lineage

    histories = lineage.trace(Dataset.open(settings.store, settings.dataset), image, settings)
    data = {"images": [each.model_dump(mode="json") | {"versions": each.versions} for each in histories]}
    emit(json, data, Text("\n\n").join(map(_describe, histories)))


def _describe(history: History) -> Text:
    rows = [("Versions", _ranges(history.versions) or "none trains on it")]
    for each in history.memberships:
        state = f"{'washed, ' if each.washed else ''}as {each.label!r}, in version {_ranges(each.versions)}"
        rows.append(
            (_ROLES.get(each.kind, "Promoted"), f"{each.source} (row {each.row} of {each.batch}), {state}")
        )
    for verdict in history.verdicts:
        sender = f", sent by {verdict.source_id}" if verdict.source_id else ""
        rows.append(("Run", f"{verdict.run_id} ({verdict.decision})"))
        rows.append(("", f"{verdict.source} (row {verdict.row} of {verdict.batch}{sender})"))
        rows.append(("", f"{verdict.action}, labelled {verdict.label!r}"))
        rows += [("", reason) for reason in verdict.reasons]
        for name, score in verdict.scores.items():
            cutoff = f" (cut-off {verdict.cutoffs[name]:.3g})" if name in verdict.cutoffs else ""
            rows.append(("", f"  {name} {score:.3g}{cutoff}"))
    return Text.assemble((printable(history.sha256), "bold"), "\n", fields(rows))


def _ranges(numbers: list[int] | tuple[int, ...]) -> str:
    """Write 1, 2, 3, 5 as "1-3, 5"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
