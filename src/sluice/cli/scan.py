"""`sluice scan`."""

from sluice.cli import options
from sluice.cli.output import show_outcome
from sluice.settings import load_settings


def scan(
    batch: options.BatchArgument,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    sanitizer: options.SanitizerOption = None,
    parts: options.PartsOption = None,
    rounds: options.RoundsOption = None,
    delta: options.DeltaOption = None,
    label_column: options.LabelColumnOption = None,
    image_column: options.ImageColumnOption = None,
    json: options.JsonOption = False,
) -> None:
    """Screen a batch and write its report, without training or promoting anything."""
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
    from sluice.store.dataset import Dataset

    target = Dataset.open(settings.store, settings.dataset)
    target.current()  # A missing dataset is reported before torch is imported.

    from sluice.stages.scan import scan as scan_batch

    show_outcome(target, scan_batch(settings, batch), json)
