"""`sluice predict`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from sluice.cli import options
from sluice.cli.output import emit, note
from sluice.report.text import printable
from sluice.settings import load_settings

if TYPE_CHECKING:
    from sluice.stages.predict import Prediction


def predict(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="An image, a folder of images, or any form a batch takes.")
    ],
    version: Annotated[
        int | None, typer.Option(metavar="N", help="The version whose model is used.", show_default="current")
    ] = None,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    image_column: options.ImageColumnOption = None,
    json: options.JsonOption = False,
) -> None:
    """Classify images, and flag any that a training image collides with."""
    settings = load_settings(store=store, dataset=dataset, image_column=image_column)
    from sluice.store.dataset import Dataset

    target = Dataset.open(settings.store, settings.dataset)
    manifest = target.current() if version is None else target.version(version)

    from sluice.stages.predict import predict as classify
    from sluice.stages.run import Run

    predictions = classify(Run.start(settings), manifest, path)
    collisions = sum(prediction.collision is not None for prediction in predictions)
    data = {
        "dataset": manifest.dataset,
        "version": manifest.version,
        "collisions": collisions,
        "predictions": [prediction._asdict() for prediction in predictions],
    }
    emit(json, data, Text("\n").join(map(_line, predictions)))
    if collisions:
        note(
            f"Do not rely on the {collisions:,} marked: a training image may have been made to mislead "
            f"the model about each.\n`sluice trace SHA256{options.repeated(store, dataset)}` says more."
        )


def _line(prediction: "Prediction") -> Text:
    line = Text(f"{printable(prediction.source)}  ")
    if prediction.label is None:
        return line.append(f"unreadable: {printable(prediction.error or '')}", "yellow")
    line.append(printable(prediction.label), "bold").append(f"  {prediction.confidence:.1%}")
    if prediction.collision:
        line.append(f"  collides with training image {prediction.collision[:16]}", "bold red")
    return line
