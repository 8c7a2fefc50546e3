"""The verdict table in the shape that the report's parts read it."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sluice.report.text import clip

# What each finding is called in the report, most serious first.
FINDING_NAMES = {
    "trigger": "Trigger",
    "collision": "Collision",
    "perturbed": "Perturbed",
    "wrong-label": "Wrong label",
    "unknown-label": "Unknown label",
    "holdout-copy": "Copy of a holdout image",
    "conflicting-copies": "Copies with conflicting labels",
    "withdrawn": "Withdrawn earlier",
    "duplicate": "Duplicate",
    "near-copy": "Near copy",
    "unreadable": "Unreadable",
}
LABEL_LENGTH = 40
NAME_LENGTH = 80


def label_text(label: str | None) -> str:
    return clip(label, LABEL_LENGTH) if label else "(none)"


class Rows:
    """Verdicts by position. A column is converted when it is first read."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self._columns: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return self._table.num_rows

    def __contains__(self, column: str) -> bool:
        return column in self._table.column_names

    def __getitem__(self, column: str) -> list[Any]:
        if column not in self._columns:
            self._columns[column] = self._table[column].to_pylist()
        return self._columns[column]

    def numbers(self, column: str) -> np.ndarray:
        """Return a numeric column, with NaN for null."""
        return np.array(self[column], dtype=float)

    @cached_property
    def action(self) -> np.ndarray:
        return np.array(self["action"], dtype=str)

    @cached_property
    def suspicion(self) -> np.ndarray:
        return np.nan_to_num(self.numbers("suspicion")).clip(0, 1)

    @cached_property
    def position(self) -> dict[int, int]:
        return {row: position for position, row in enumerate(self["row"])}

    def worst_first(self, action: str) -> list[int]:
        """Return the positions with this action, most suspicious first."""
        positions = np.flatnonzero(self.action == action)
        return positions[np.argsort(-self.suspicion[positions], kind="stable")].tolist()

    @cached_property
    def quarantined_by_finding(self) -> dict[str, list[int]]:
        """For each finding, most serious first, the quarantined positions that have it, worst first."""
        groups, findings = defaultdict(list), self["findings"]
        for position in self.worst_first("quarantined"):
            for finding in findings[position]:
                groups[finding].append(position)
        return {finding: groups[finding] for finding in FINDING_NAMES if finding in groups}
