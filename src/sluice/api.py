"""`sluice.scan`: screening from Python."""

from __future__ import annotations

import csv
import html
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sluice.defence.records import Alarm
from sluice.report.summary import REPORT_NAME, summary
from sluice.settings import load_settings
from sluice.store.dataset import Dataset
from sluice.store.tables import read_table

if TYPE_CHECKING:
    import pandas
    import pyarrow as pa
    import torch.utils.data

    from sluice.stages.run import Outcome


def _cell(value: object) -> object:
    """Keep text that a spreadsheet would run as a formula as text."""
    if isinstance(value, list):
        value = " | ".join(value)
    if isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    ):
        return f"'{value}"
    return value


class ScanResult:
    """What a scan found. As the last expression of a notebook's cell it shows the report.

    Attributes:
        counts: Images by action.
        alarms: Signs of an attack, each with a `kind` and a `message`.
        verdicts: The path or URL of the verdict table, a Parquet file.
        report: The path or URL of the HTML report.
        outcome: The whole record of the run.
    """

    def __init__(self, dataset: Dataset, outcome: Outcome) -> None:
        if outcome.screening is None:
            raise ValueError(f"run {outcome.run_id} stopped before screening")
        self._dataset, self._screening, self.outcome = dataset, outcome.screening, outcome
        data = self.to_dict()
        self.counts: dict[str, int] = data["counts"]
        self.alarms: tuple[Alarm, ...] = outcome.screening.alarms
        self.verdicts: str = data["verdicts"]
        self.report: str = data["report"]

    def to_dict(self) -> dict[str, Any]:
        """Return what `sluice scan --json` prints."""
        return summary(self._dataset, self.outcome)

    @cached_property
    def _table(self) -> pa.Table:
        return read_table(self._dataset.store, self._screening.verdicts)

    def to_arrow(self) -> pa.Table:
        """Return the verdicts: a row for each input, in the batch's order."""
        return self._table

    def to_pandas(self) -> pandas.DataFrame:
        return self._table.to_pandas()

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the verdicts for a spreadsheet. Text that starts like a formula gets a leading apostrophe."""
        # Excel reads UTF-8 only after a byte-order mark.
        with Path(path).open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(self._table.column_names)
            for chunk in self._table.to_batches(10_000):
                writer.writerows(map(_cell, row.values()) for row in chunk.to_pylist())

    def __repr__(self) -> str:
        kinds = [alarm.kind for alarm in self.alarms]
        return f"ScanResult(counts={self.counts}, alarms={kinds}, report={self.report!r})"

    def _repr_html_(self) -> str:
        page = self._dataset.store.get(self._dataset.run_key(self.outcome.run_id, REPORT_NAME)).decode()
        page = page.replace(
            'href="#', 'href="about:srcdoc#'
        )  # A bare anchor would lead to the notebook's URL.
        return (
            f'<iframe srcdoc="{html.escape(page)}" sandbox="allow-scripts allow-downloads"'
            ' title="Sluice report" style="width:100%;height:40rem;border:0"></iframe>'
        )


def scan(
    batch: str | os.PathLike[str] | torch.utils.data.Dataset[Any],
    store: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> ScanResult:
    """Screen a batch against a store's current version. Nothing is promoted.

    Args:
        batch: A path or `s3://` URL in any form that `sluice scan` takes, or a Dataset of (image, label).
        store: The store; by default `SLUICE_STORE`, `sluice.toml` or `./sluice-store`.
        settings: Any other setting, such as `dataset` or `sanitizer`. An unknown one raises `InputError`.
    """
    resolved = load_settings(store=None if store is None else os.fspath(store), **settings)
    dataset = Dataset.open(resolved.store, resolved.dataset)

    from sluice.stages.scan import scan as scan_batch

    return ScanResult(dataset, scan_batch(resolved, batch))
