"""`sluice run`."""

from pathlib import Path
from typing import Annotated

import typer

from sluice.cli import options
from sluice.cli.output import show_outcome
from sluice.errors import InputError
from sluice.settings import load_settings


def run(
    batch: options.BatchArgument,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Decide, but promote and record nothing.")
    ] = False,
    sanitizer: options.SanitizerOption = None,
    parts: options.PartsOption = None,
    rounds: options.RoundsOption = None,
    delta: options.DeltaOption = None,
    label_column: options.LabelColumnOption = None,
    image_column: options.ImageColumnOption = None,
    json: options.JsonOption = False,
) -> None:
    """Screen a batch, train on what survives, and promote a new version if the gate passes."""
    settings = load_settings(
        store=store,
        dataset=dataset,
        sanitizer=sanitizer,
        parts=parts,
        rounds=rounds,
        delta=delta,
        label_column=label_column,
        image_column=image_column,
    )
    from sluice.flows.session import connected
    from sluice.store.dataset import Dataset

    target = Dataset.open(settings.store, settings.dataset)
    # A missing dataset or a mistyped path is reported before anything slow starts.
    target.current()
    if "://" not in batch and not Path(batch).expanduser().exists():
        raise InputError(f"Cannot read {batch}: No such file or directory.")

    with connected():
        # torch and Great Expectations load while a temporary server starts.
        from sluice.flows.gate import run_batch

        outcome = run_batch(settings, batch, dry_run)
    show_outcome(target, outcome, json)
