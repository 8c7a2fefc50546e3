"""The expectations that decide a batch, and the tables that they look at.

Data Docs do not escape what they show, so these tables hold numbers, hashes and Sluice's own words. A label
appears as its index in the dataset's classes, and a file name not at all. Many expectations pass on an empty
or all-NaN column, so every rule on values comes with a row count and a not-null check.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import great_expectations.expectations as gxe
import pandas as pd
import pyarrow as pa
from great_expectations.expectations.expectation import Expectation

from sluice.defence.records import Action, Alarm, Screening
from sluice.defence.verdicts import VERDICT_SCHEMA
from sluice.gate.waivers import Waiver
from sluice.images.labels import resolve_labels
from sluice.model.records import Evaluation, Loss
from sluice.records import Batch
from sluice.report.text import listed, plural

MOST = 0.5
"""A batch is blocked when more than this share of it is unreadable, or estimated to be poisoned."""

_NO_CLASS = -1
_SHA256 = r"^[0-9a-f]{64}$"


@dataclass(frozen=True)
class Rule:
    """Expectations that pass or fail together, and what to tell the user either way."""

    name: str
    expectations: Sequence[Expectation]
    passed: str
    failed: str

    @property
    def waivable(self) -> bool:
        return self.name in tuple(Waiver)


@dataclass(frozen=True)
class Suite:
    name: str
    table: pd.DataFrame
    rules: Sequence[Rule]


def ingested(batch: Batch, rows: pa.Table, classes: Sequence[str]) -> Suite:
    """What must hold of a batch's partitions."""
    table = rows.select(["row", "sha256", "width", "height"]).to_pandas()
    table["readable"] = rows["error"].is_null().to_numpy().astype(int)
    table["class_index"] = _indices(resolve_labels(rows["label"].to_pylist(), classes), classes)
    table.loc[table["readable"] == 0, "class_index"] = _NO_CLASS
    known = int((table["class_index"] != _NO_CLASS).sum())
    unreadable = f"{batch.rejected:,} of {batch.rows:,} files cannot be read."
    return Suite(
        "images",
        table,
        [
            Rule(
                "schema",
                [
                    gxe.ExpectColumnValuesToNotBeNull(column="sha256"),
                    gxe.ExpectColumnValuesToMatchRegex(column="sha256", regex=_SHA256),
                    gxe.ExpectColumnMaxToBeBetween(column="width", min_value=1),
                    gxe.ExpectColumnMaxToBeBetween(column="height", min_value=1),
                ],
                "Every input has a content hash, and the images have a size.",
                "The batch's partitions lack hashes or image sizes.",
            ),
            Rule(
                "counts",
                _one_row_each(batch),
                f"Each of the {batch.rows:,} inputs is stored once.",
                f"The partitions do not hold each of the {batch.rows:,} inputs once.",
            ),
            Rule(
                "unreadable",
                [gxe.ExpectColumnMeanToBeBetween(column="readable", min_value=1 - MOST)],
                unreadable,
                f"More than half of the batch is unreadable: {unreadable}",
            ),
            Rule(
                "labels",
                [gxe.ExpectColumnMaxToBeBetween(column="class_index", min_value=0)],
                f"{known:,} of {batch.rows - batch.rejected:,} images have a class of the dataset.",
                "No image is labelled with a class of the dataset. Check the labels, or add the classes with "
                "`sluice trust`.",
            ),
        ],
    )


def judged(batch: Batch, verdicts: pa.Table) -> Suite:
    """What must hold of the verdict table."""
    table = verdicts.select(["row", "action"]).to_pandas()
    table["reasons"] = [len(reasons or ()) for reasons in verdicts["reasons"].to_pylist()]
    table["explained"] = (table["action"].isin(["kept", "washed"]) | (table["reasons"] > 0)).astype(int)
    table["complete"] = int(set(VERDICT_SCHEMA.names) <= set(verdicts.column_names))
    return Suite(
        "verdicts",
        table,
        [
            Rule(
                "verdicts",
                [
                    *_one_row_each(batch),
                    gxe.ExpectColumnValuesToNotBeNull(column="action"),
                    gxe.ExpectColumnValuesToBeInSet(column="action", value_set=list(get_args(Action))),
                    gxe.ExpectColumnMinToBeBetween(column="explained", min_value=1),
                    gxe.ExpectColumnMinToBeBetween(column="complete", min_value=1),
                ],
                "Every input has one verdict, and every removal a reason.",
                "The verdict table does not account for every input.",
            )
        ],
    )


def surviving(screening: Screening, members: pa.Table, classes: Sequence[str]) -> Suite:
    """What must hold of the images that would join the dataset. There is at least one."""
    table = members.select(["row", "image_id"]).to_pandas()
    table["class_index"] = _indices(members["label"].to_pylist(), classes)
    count = screening.survivors.count
    return Suite(
        "survivors",
        table,
        [
            Rule(
                "survivors",
                [
                    gxe.ExpectTableRowCountToEqual(value=count),
                    gxe.ExpectColumnValuesToBeUnique(column="row"),
                    gxe.ExpectColumnValuesToNotBeNull(column="image_id"),
                    gxe.ExpectColumnMinToBeBetween(column="class_index", min_value=0),
                ],
                f"The {count:,} images that would be added each have a class of the dataset.",
                "The images that would be added are miscounted, or one has no class of the dataset.",
            )
        ],
    )


def findings(screening: Screening) -> Suite:
    """The rules on the batch as a whole."""
    standing = {
        kind: [alarm for alarm in screening.alarms if alarm.kind == kind] for kind in ("trigger", "collision")
    }
    share = screening.poisoned_share
    table = pd.DataFrame(
        [{"poisoned_share": share} | {f"{kind}_alarms": len(found) for kind, found in standing.items()}]
    )
    estimate = f"An estimated {share:.0%} of the batch is poisoned after washing"
    return Suite(
        "findings",
        table,
        [
            *(
                Rule(
                    kind,
                    [gxe.ExpectColumnMaxToBeBetween(column=f"{kind}_alarms", max_value=0)],
                    f"No {kind} alarm stands.",
                    f"A {kind} alarm stands on {_concerned(found)}, so a person must look.",
                )
                for kind, found in standing.items()
            ),
            Rule(
                "estimate",
                _numbers("poisoned_share", 0, 1),
                "The poisoned share could be estimated.",
                "The poisoned share could not be estimated.",
            ),
            Rule(
                "poisoned",
                [gxe.ExpectColumnValuesToBeBetween(column="poisoned_share", max_value=MOST)],
                f"{estimate}.",
                f"{estimate}: more than half.",
            ),
        ],
    )


def holdout(evaluation: Evaluation) -> Suite:
    """The rules on the candidate model: a row for each paired test."""
    losses = evaluation.losses
    table = pd.DataFrame(
        {
            "against_version": [loss.against_version for loss in losses],
            "class_index": _indices([loss.label for loss in losses], evaluation.classes),
            "loss": [loss.loss for loss in losses],
            "p_value": [loss.p_value for loss in losses],
            "shown": [int(loss.shown) for loss in losses],
            "accuracy": [evaluation.accuracy_after] * len(losses),
        }
    )
    shown = sorted((loss for loss in losses if loss.shown), key=lambda loss: -loss.loss)
    return Suite(
        "holdout",
        table,
        [
            Rule(
                "evaluation",
                [
                    gxe.ExpectTableRowCountToBeBetween(min_value=1),
                    *_numbers("loss", -1, 1),
                    *_numbers("p_value", 0, 1),
                    *_numbers("accuracy", 0, 1),
                ],
                f"The candidate was compared with earlier models in {len(losses):,} paired tests.",
                "The candidate could not be compared with the current model.",
            ),
            Rule(
                "loss",
                [gxe.ExpectColumnValuesToBeInSet(column="shown", value_set=[0])],
                "The holdout shows no loss, overall or in a class.",
                f"The holdout shows a loss: {'; '.join(map(_describe, shown[:3]))}.",
            ),
        ],
    )


def _concerned(alarms: Sequence[Alarm]) -> str:
    classes = list(dict.fromkeys(name for alarm in alarms for name in alarm.classes))
    labels = f" labelled {listed([repr(name) for name in classes])}" if classes else ""
    return plural(sum(alarm.images for alarm in alarms), "image") + labels


def _describe(loss: Loss) -> str:
    where = "overall" if loss.label is None else f"in class {loss.label!r}"
    return f"{100 * loss.loss:.1f} points {where} against version {loss.against_version}"


def _indices(labels: Sequence[str | None], classes: Sequence[str]) -> list[int]:
    index: dict[str | None, int] = {name: position for position, name in enumerate(classes)}
    return [index.get(label, _NO_CLASS) for label in labels]


def _numbers(column: str, low: float, high: float) -> list[Expectation]:
    return [
        gxe.ExpectColumnValuesToNotBeNull(column=column),
        gxe.ExpectColumnValuesToBeBetween(column=column, min_value=low, max_value=high),
    ]


def _one_row_each(batch: Batch) -> list[Expectation]:
    return [
        gxe.ExpectTableRowCountToBeBetween(min_value=max(batch.rows, 1), max_value=max(batch.rows, 1)),
        gxe.ExpectColumnValuesToBeUnique(column="row"),
        *_numbers("row", 0, max(batch.rows - 1, 0)),
    ]
