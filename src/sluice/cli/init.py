"""`sluice init`."""

from typing import Annotated

import typer
from rich.text import Text

from sluice.cli import options
from sluice.cli.output import emit, fields
from sluice.settings import load_settings

_SHOWN_CLASSES = 12


def init(
    trusted: Annotated[
        str,
        typer.Argument(metavar="TRUSTED", help="Images whose labels you trust, in any form a batch takes."),
    ],
    holdout: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Images to evaluate on.", show_default="a share of TRUSTED"),
    ] = None,
    watchlist: Annotated[
        str | None, typer.Option(metavar="PATH", help="Images that must not be misclassified.")
    ] = None,
    backbone: Annotated[
        str | None, typer.Option(metavar="NAME", help="A timm model name.", show_default="DINOv2-S")
    ] = None,
    image_size: Annotated[
        int | None, typer.Option(metavar="N", help="The backbone's input, in pixels.")
    ] = None,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    label_column: options.LabelColumnOption = None,
    image_column: options.ImageColumnOption = None,
    json: options.JsonOption = False,
) -> None:
    """Make version 1 from trusted images, and calibrate the detectors on them."""
    settings = load_settings(
        store=store,
        dataset=dataset,
        backbone=backbone,
        image_size=image_size,
        label_column=label_column,
        image_column=image_column,
    )
    from sluice.store.dataset import Dataset

    target = Dataset.open(settings.store, settings.dataset)
    target.require_new()  # Reported before torch is imported.

    from sluice.stages.init import initialize

    manifest = initialize(settings, trusted, holdout=holdout, watchlist=watchlist)
    guard = manifest.guard
    held_out, watched = (sum(segment.count for segment in part) for part in (guard.holdout, guard.watchlist))
    review = target.store.url(guard.review.key)
    data = {
        "dataset": manifest.dataset,
        "version": manifest.version,
        "images": manifest.images,
        "holdout": held_out,
        "watchlist": watched,
        "classes": guard.classes,
        "backbone": guard.backbone.name,
        "image_size": guard.backbone.image_size,
        "accuracy": manifest.model.accuracy,
        "notes": guard.notes,
        "review": review,
    }
    names = ", ".join(guard.classes[:_SHOWN_CLASSES]) + (
        ", ..." if len(guard.classes) > _SHOWN_CLASSES else ""
    )
    rows = [
        ("Images", f"{manifest.images:,} to train on, {held_out:,} held out, {watched:,} on the watchlist"),
        ("Classes", f"{len(guard.classes):,}: {names}"),
        ("Backbone", f"{guard.backbone.name} at {guard.backbone.image_size} px"),
        ("Accuracy", f"{manifest.model.accuracy:.1%} on the holdout"),
        *(("Note", text) for text in guard.notes),
        ("Review", review),
        ("Next", f"sluice run BATCH{options.repeated(store, dataset)}"),
    ]
    title = (f"Made version {manifest.version} of dataset {manifest.dataset}.\n", "bold green")
    emit(json, data, Text.assemble(title, fields(rows)))
