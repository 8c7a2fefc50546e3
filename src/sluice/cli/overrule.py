"""`sluice release`, `retract` and `trust`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from sluice.cli import options
from sluice.cli.output import show_outcome
from sluice.cli.versions import AuthorOption, ReasonOption, show_change
from sluice.errors import InputError
from sluice.gate.waivers import Waiver
from sluice.settings import Settings, load_settings
from sluice.store.dataset import Dataset


def release(
    run: Annotated[
        str,
        typer.Argument(metavar="RUN|FILE", help="A run's id, or the .json selection that its report saved."),
    ],
    row: Annotated[
        list[int] | None, typer.Option(metavar="N", min=0, help="An image, by its row. Repeat for more.")
    ] = None,
    sha256: Annotated[
        list[str] | None, typer.Option(metavar="HASH", help="An image, by 8 or more digits of its hash.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="CLASS", help="Relabel the images of --row and --sha256.")
    ] = None,
    waive: Annotated[
        list[Waiver] | None,
        typer.Option(metavar="NAME", help=f"An expectation to waive: {', '.join(Waiver)}. Repeat for more."),
    ] = None,
    reason: ReasonOption = None,
    author: AuthorOption = None,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    json: options.JsonOption = False,
) -> None:
    """Let images out of quarantine, approve a blocked batch, or let a withdrawn one back in."""
    if label is not None and not (row or sha256):
        raise InputError("--label relabels the images of --row and --sha256, and none is given.")
    if bad := [each for each in sha256 or () if not re.fullmatch("[0-9a-fA-F]{8,64}", each)]:
        raise InputError(f"--sha256 takes 8 to 64 hexadecimal digits, not {bad[0]!r}.")
    settings = load_settings(store=store, dataset=dataset)
    target = _existing(settings)

    from sluice.stages.overrule_selection import Choice, Selection

    images = [Choice(row=each, label=label) for each in row or ()]
    images += [Choice(sha256=each, label=label) for each in sha256 or ()]
    if run.endswith(".json") or Path(run).is_file():
        selection = Selection.read(Path(run))
        run, images = selection.run, [*selection.images, *images]

    from sluice.stages.overrule_release import release as release_batch

    names = [each.value for each in waive or ()]
    outcome = release_batch(settings, run, images=images, waive=names, reason=reason, author=author)
    show_outcome(target, outcome, json)


def retract(
    batch: Annotated[
        str,
        typer.Argument(metavar="BATCH", help="The run or the version that promoted it, or its name or id."),
    ],
    reason: ReasonOption = None,
    author: AuthorOption = None,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    json: options.JsonOption = False,
) -> None:
    """Pull a promoted batch, keep the later ones, and train the model again."""
    settings = load_settings(store=store, dataset=dataset)
    _existing(settings)

    from sluice.stages.overrule import retract as retract_batch

    change = retract_batch(settings, batch, reason=reason, author=author)
    show_change(change.before, change.after, json, change.notes)


def trust(
    trusted: Annotated[
        str | None,
        typer.Argument(
            metavar="[TRUSTED]", help="More images whose labels you trust. They may bring new classes."
        ),
    ] = None,
    holdout: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="More images to evaluate on.", show_default="a share of TRUSTED"),
    ] = None,
    watchlist: Annotated[
        str | None, typer.Option(metavar="PATH", help="More images that must not be misclassified.")
    ] = None,
    reason: ReasonOption = None,
    author: AuthorOption = None,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    label_column: options.LabelColumnOption = None,
    image_column: options.ImageColumnOption = None,
    json: options.JsonOption = False,
) -> None:
    """Add trusted images or new classes, extend the holdout, and calibrate the detectors again."""
    if not (trusted or holdout or watchlist):
        raise InputError("There is nothing to trust. Give TRUSTED, --holdout or --watchlist.")
    settings = load_settings(
        store=store, dataset=dataset, label_column=label_column, image_column=image_column
    )
    _existing(settings)

    from sluice.stages.overrule import trust as trust_images

    change = trust_images(
        settings, trusted, holdout=holdout, watchlist=watchlist, reason=reason, author=author
    )
    show_change(change.before, change.after, json, change.notes)


def _existing(settings: Settings) -> Dataset:
    """Report a missing dataset before torch is imported."""
    dataset = Dataset.open(settings.store, settings.dataset)
    dataset.current()
    return dataset
