"""What was found on each image, and the verdict table that follows from it."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from torch import Tensor

from sluice.defence.records import Action
from sluice.defence.verdicts import VERDICT_SCHEMA
from sluice.images.labels import nearest_class
from sluice.stages.screening.candidates import Candidates
from sluice.stages.selection import Selection

# Of an image's findings, the one whose action comes first here decides.
_PRECEDENCE: tuple[Action, ...] = ("rejected", "duplicate", "quarantined", "washed", "kept")


@dataclass(frozen=True)
class Finding:
    code: str
    action: Action
    reason: str
    related: str | None = None
    suggested: str | None = None


@dataclass
class Findings:
    """By position among the candidates."""

    by_image: dict[int, list[Finding]] = field(default_factory=lambda: defaultdict(list))

    def add(self, position: int, finding: Finding) -> None:
        found = self.by_image[position]
        if all(other.code != finding.code for other in found):
            found.append(finding)

    def add_all(self, mask: Tensor, finding: Finding) -> None:
        for position in mask.nonzero()[:, 0].tolist():
            self.add(position, finding)


def decided(found: list[Finding]) -> Action:
    return min((finding.action for finding in found), key=_PRECEDENCE.index, default="kept")


def verdict_table(
    batch: Candidates, findings: Findings, washed: Selection, suspicion: Tensor, scores: dict[str, Tensor]
) -> pa.Table:
    """Return a row for each input. `washed` has every candidate, in its washed form if it has one."""
    rows, judged_as = batch.rows, batch.judged_as
    found = _by_row(batch, findings)
    actions = [decided(each) for each in found]
    ids, partition, offset = (rows[name].to_pylist() for name in ("image_id", "partition", "offset"))
    for row, action in enumerate(actions):
        if action == "washed":
            i = judged_as[row]
            ids[row], partition[row], offset[row] = washed.ids[i], washed.partition[i], washed.offset[i]

    def by_row(values: Tensor, otherwise: float = np.nan) -> pa.Array:
        return pa.array(np.append(values.numpy(), np.float32(otherwise))[judged_as], from_pandas=True)

    given = rows["label"].to_pylist()
    columns = {
        **{name: rows[name] for name in ("row", "source", "sha256", "source_id")},
        "label": [known or text for known, text in zip(batch.row_labels, given, strict=True)],
        "action": actions,
        "reasons": [[finding.reason for finding in each] for each in found],
        "findings": [[finding.code for finding in each] for each in found],
        "suggested_label": [next((f.suggested for f in each if f.suggested), None) for each in found],
        "given_label": rows["label"],
        "related_sha256": [next((f.related for f in each if f.related), None) for each in found],
        "suspicion": by_row(suspicion, 1),
        "image_id": ids,
        "original_id": rows["image_id"],
        "partition": partition,
        "offset": offset,
    }
    table = pa.table(columns, VERDICT_SCHEMA)
    for name, values in scores.items():
        table = table.append_column(name, by_row(values))
    return table


def _by_row(batch: Candidates, findings: Findings) -> list[list[Finding]]:
    errors, given, hashes = (batch.rows[name].to_pylist() for name in ("error", "label", "sha256"))
    first_rows, unknown = batch.row.tolist(), dict[str | None, Finding]()
    found = []
    for row, position in enumerate(batch.judged_as.tolist()):
        if errors[row] is not None:
            found.append([Finding("unreadable", "rejected", errors[row])])
        elif position < 0:
            if given[row] not in unknown:
                unknown[given[row]] = _unknown_label(given[row], batch.classes)
            found.append([unknown[given[row]]])
        elif (first := first_rows[position]) != row:
            found.append(
                [Finding("duplicate", "duplicate", f"It is an exact copy of row {first}.", hashes[first])]
            )
        else:
            found.append(findings.by_image.get(position, []))
    return found


def _unknown_label(label: str | None, classes: tuple[str, ...]) -> Finding:
    if not label or not label.strip():
        return Finding("unknown-label", "quarantined", "It has no label.")
    nearest = nearest_class(label, classes)
    hint = f" The nearest name is {nearest!r}." if nearest else ""
    reason = f"The label {label!r} is not a class of this dataset.{hint} `sluice trust` adds a new class."
    return Finding("unknown-label", "quarantined", reason, suggested=nearest)
