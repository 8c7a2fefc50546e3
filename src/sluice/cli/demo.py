"""`sluice demo`."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from sluice.cli import options
from sluice.cli.output import emit, fields, note
from sluice.errors import InputError
from sluice.report.summary import headline, summary
from sluice.report.text import printable
from sluice.settings import Settings, load_settings

if TYPE_CHECKING:
    from sluice.demo import Trial

# What makes the demo quick, unless the user has set it otherwise. Quantising pays off on large batches only.
_QUICK = {"precision": "half", "denoiser_steps": 200}
_DIGITS_BACKBONE = {"backbone": "resnet18.tv_in1k", "image_size": 64}


def _new_folder(out: Path | None) -> Path:
    if out is None:
        return next(path for number in count(1) if not (path := Path("sluice-demo", str(number))).exists())
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another --out.")
    return out


def _settings(folder: Path, *, digits: bool, label_column: str | None, image_column: str | None) -> Settings:
    given = load_settings(
        store=folder / "store", dataset="default", label_column=label_column, image_column=image_column
    )
    defaults = _QUICK | (_DIGITS_BACKBONE if digits and "backbone" not in given.model_fields_set else {})
    return Settings(**defaults | given.model_dump(exclude_unset=True))


def _describe(trial: "Trial", report: str) -> Text:
    outcome = trial.outcome
    benign = outcome.batch.rows - trial.planted
    rows = [
        ("Planted", f"{trial.attack}, in {trial.planted:,} of {outcome.batch.rows:,} images"),
        ("Caught", f"{trial.caught:,} of them, and {trial.benign_quarantined:,} of the {benign:,} others"),
        ("Accuracy", "{:.1%} without the gate, {:.1%} with it".format(*trial.accuracy)),
    ]
    if success := trial.backdoor_success:
        rows.append(
            ("Backdoor", "works on {:.1%} of images without the gate, {:.1%} with it".format(*success))
        )
    rows.append(("Report", report))
    style = "bold red" if outcome.decision == "blocked" else "bold green"
    return Text.assemble(
        "\n", (f"{headline(outcome)}. ", style), printable(outcome.reason), "\n", fields(rows)
    )


def demo(
    data: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="Any labelled set of images.", show_default="scikit-learn's digits"
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A new folder for the batches and the store.", show_default="sluice-demo/N"
        ),
    ] = None,
    label_column: options.LabelColumnOption = None,
    image_column: options.ImageColumnOption = None,
    json: options.JsonOption = False,
) -> None:
    """Poison two batches of real images, run the flow on them, and show what was caught."""
    folder = _new_folder(out)
    settings = _settings(folder, digits=data is None, label_column=label_column, image_column=image_column)
    from sluice.flows.session import connected
    from sluice.store.dataset import Dataset

    with connected():
        from sluice.demo import run_demo
        from sluice.flows.gate import run_batch

        trials = run_demo(
            settings, data, folder, run_batch=run_batch, announce=lambda text: note(Text(text, "bold"))
        )

    dataset = Dataset.open(settings.store, settings.dataset)
    batches: list[dict[str, Any]] = [
        {**vars(trial), "outcome": summary(dataset, trial.outcome)} for trial in trials
    ]
    texts = [
        _describe(trial, batch["outcome"]["report"]) for trial, batch in zip(trials, batches, strict=True)
    ]
    texts.append(
        Text(f"\nOpen the last report with: sluice report{options.repeated(str(folder / 'store'), None)}")
    )
    emit(json, {"store": settings.store, "batches": batches}, Text("\n").join(texts))
