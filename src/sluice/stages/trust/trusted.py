"""Taking in trusted, holdout and watchlist images."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from sluice.defence.records import Guard
from sluice.errors import InputError
from sluice.images.labels import class_names, nearest_class, resolve_labels
from sluice.records import Batch, Segment
from sluice.stages.ingest import ingest
from sluice.stages.run import Run
from sluice.store.partitions import read_rows
from sluice.store.segments import MEMBER_SCHEMA, read_members, write_segment

Kind = Literal["trusted", "holdout", "watchlist"]
Row = dict[str, Any]


@dataclass
class Admitted:
    """A guard's images. `left_out` has a row, with its `set`, `finding` and `detail`, for each that is unused."""

    working_size: int
    classes: tuple[str, ...] = ()
    trusted: tuple[Segment, ...] = ()
    holdout: tuple[Segment, ...] = ()
    watchlist: tuple[Segment, ...] = ()
    left_out: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def admit(run: Run, guard: Guard | None, **sources: str | os.PathLike[str] | None) -> Admitted:
    """Ingest the `trusted`, `holdout` and `watchlist` sources. No image is held twice, or in two of the sets."""
    admitted = Admitted(run.settings.working_size)
    if guard:
        admitted = Admitted(guard.working_size, guard.classes, guard.trusted, guard.holdout, guard.watchlist)
    held: dict[str, tuple[str, str]] = {
        row["image_id"]: (segment.kind, row["label"])
        for segment in admitted.trusted + admitted.holdout
        for row in read_members(run.dataset.store, segment).select(["image_id", "label"]).to_pylist()
    }
    kinds: tuple[Kind, ...] = ("trusted", "holdout", "watchlist")
    for kind in kinds:
        if (source := sources[kind]) is None:
            continue
        batch = ingest(run, source, working_size=admitted.working_size, labelled=kind != "watchlist")
        admitted.notes += batch.notes
        rows = _usable(admitted, kind, read_rows(run.dataset.store, batch.partitions).to_pylist(), held)
        if kind == "watchlist":
            watched = (read_members(run.dataset.store, segment)["image_id"] for segment in admitted.watchlist)
            known = {image for column in watched for image in column.to_pylist()}
            rows = [row for row in rows if row["image_id"] not in known]
        if kind == "trusted" and sources["holdout"] is None:
            rows, set_aside = _set_aside(rows, run.settings.holdout_share, run.settings.seed)
            _add(run, admitted, "holdout", batch, set_aside)
        _add(run, admitted, kind, batch, rows)
    return admitted


def _usable(admitted: Admitted, kind: Kind, rows: list[Row], held: dict[str, tuple[str, str]]) -> list[Row]:
    given = [row["label"] for row in rows]
    if kind == "trusted":
        pairs = zip(rows, resolve_labels(given, admitted.classes), strict=True)
        new = [row["label"] for row, known in pairs if known is None and row["error"] is None]
        admitted.classes = class_names([*admitted.classes, *new])
    usable = []
    for row, label in zip(rows, resolve_labels(given, admitted.classes), strict=True):
        problem = None
        if row["error"] is not None:
            problem = "unreadable", row["error"]
        elif kind == "watchlist":
            pass
        elif label is None and (row["label"] or "").strip():
            nearest = nearest_class(row["label"], admitted.classes)
            raise InputError(
                f"The holdout has the label {row['label']!r}, which no trusted image has. "
                f"Add trusted images of it, or correct it{f' (to {nearest!r}?)' if nearest else ''}."
            )
        elif label is None:
            problem = "unlabelled", "It has no label."
        elif row["image_id"] in held:
            where, first = held[row["image_id"]]
            finding = (
                "holdout-overlap"
                if where != kind
                else "duplicate"
                if first == label
                else "conflicting-copies"
            )
            problem = finding, f"It is a copy of a {where} image labelled {first!r}."
        else:
            held[row["image_id"]] = kind, label
        if problem:
            admitted.left_out.append(row | {"set": kind, "finding": problem[0], "detail": problem[1]})
        else:
            usable.append(row | {"label": label, "original_id": row["image_id"]})
    return usable


def _set_aside(rows: list[Row], share: float, seed: int) -> tuple[list[Row], list[Row]]:
    """Split each class by the images' hashes, so that the order and names of files make no difference."""
    by_class = defaultdict(list)
    for row in rows:
        by_class[row["label"]].append(row["image_id"])
    aside = set()
    for ids in by_class.values():
        count = min(max(1, round(share * len(ids))), max(0, len(ids) - 2))
        aside.update(sorted(ids, key=lambda image: int(image[:15], 16) * (2 * seed + 1) % 2**60)[:count])
    return [row for row in rows if row["image_id"] not in aside], [
        row for row in rows if row["image_id"] in aside
    ]


def _add(run: Run, admitted: Admitted, kind: Kind, batch: Batch, rows: list[Row]) -> None:
    if rows:
        members = pa.Table.from_pylist(rows, MEMBER_SCHEMA)
        segment = write_segment(
            run.dataset,
            members,
            batch.partitions,
            kind=kind,
            name=batch.name,
            batch_id=batch.id,
            run_id=run.id,
        )
        setattr(admitted, kind, (*getattr(admitted, kind), segment))
