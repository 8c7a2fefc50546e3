"""An image's history: the runs that judged it, and the versions that hold it."""

import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sluice.errors import InputError
from sluice.images.config import InputConfig
from sluice.images.decode import image_id
from sluice.images.entries import Entry
from sluice.images.files import LocalFile, printable
from sluice.images.serve import strict_decoding
from sluice.images.sources import decode_chunk
from sluice.records import Record, Segment
from sluice.stages.run import Outcome
from sluice.store.dataset import OUTCOME, Dataset
from sluice.store.errors import MissingObject
from sluice.store.segments import read_members
from sluice.store.tables import read_table

_HASH_PREFIX = re.compile(r"[0-9a-f]{8,64}(?=(~\d+)?(\.\w+)?$)", re.IGNORECASE)


class Verdict(Record):
    """What one run made of an image. `cutoffs` go with the `scores` of the same name."""

    run_id: str
    decision: str
    batch: str
    row: int
    source: str
    source_id: str | None
    label: str | None
    action: str
    reasons: tuple[str, ...]
    scores: dict[str, float]
    cutoffs: dict[str, float]


class Membership(Record):
    """The versions in which an image has one role. `kind` is that of its segment."""

    kind: str
    batch: str
    run_id: str
    row: int
    source: str
    label: str | None
    washed: bool
    versions: tuple[int, ...]


class History(Record):
    sha256: str
    verdicts: tuple[Verdict, ...]
    memberships: tuple[Membership, ...]

    @property
    def versions(self) -> list[int]:
        """The versions that train on the image."""
        trained = [each for each in self.memberships if each.kind not in ("holdout", "watchlist")]
        return sorted({version for each in trained for version in each.versions})


class _Query(NamedTuple):
    """Rows match by the hash of what arrived, by their pixels, or by their path in their batch."""

    prefix: str | None = None
    pixels: str | None = None
    source: str | None = None

    def rows(self, table: pa.Table) -> list[dict[str, Any]]:
        masks = [pc.starts_with(table["sha256"], self.prefix)] if self.prefix else []
        if self.pixels:
            masks += [pc.starts_with(table[column], self.pixels) for column in ("image_id", "original_id")]
        if self.source:
            masks.append(pc.equal(table["source"], self.source))
        mask = masks[0]
        for other in masks[1:]:
            mask = pc.or_kleene(mask, other)
        return table.filter(mask).to_pylist()


def trace(dataset: Dataset, image: str, config: InputConfig) -> list[History]:
    """Return the history of each input that matches a file, the start of a hash, or a path in a batch."""
    query = _query(image, config.model_copy(update={"working_size": dataset.current().guard.working_size}))
    verdicts, memberships = defaultdict(list), defaultdict(list)
    for sha256, verdict in _verdicts(dataset, query):
        verdicts[sha256].append(verdict)
    for sha256, membership in _memberships(dataset, query):
        memberships[sha256].append(membership)
    if not verdicts and not memberships:
        raise InputError(
            f"No run or version of {dataset.name!r} knows {printable(image)}. "
            "Give an image file, at least 8 digits of its sha256, or its path within its batch."
        )
    return [
        History(sha256=sha256, verdicts=tuple(verdicts[sha256]), memberships=tuple(memberships[sha256]))
        for sha256 in {**memberships, **verdicts}
    ]


def _query(image: str, config: InputConfig) -> _Query:
    if not os.path.isfile(image):  # noqa: PTH113 (`Path.is_file` raises for an over-long name)
        prefix = _HASH_PREFIX.match(image)
        return _Query(prefix=prefix[0].lower() if prefix else None, source=printable(image) or "/")
    path = Path(image).resolve()
    entry = Entry(path.name, None, LocalFile(str(path.parent), path.name, path.stat().st_size))
    with strict_decoding():
        (decoded,) = decode_chunk([entry], config)
    if not decoded.data:
        raise InputError(f"Cannot trace {printable(image)}: {decoded.error}.")
    pixels = image_id(decoded.served.pixels) if decoded.served else None
    return _Query(prefix=hashlib.sha256(decoded.data).hexdigest(), pixels=pixels)


def _verdicts(dataset: Dataset, query: _Query) -> Iterator[tuple[str, Verdict]]:
    for run_id in dataset.runs():
        with suppress(MissingObject):  # The run is unfinished, or `gc` is removing it.
            outcome = dataset.store.read_record(dataset.run_key(run_id, OUTCOME), Outcome)
            if outcome.screening is None:
                continue
            cutoffs = {each.column: each.cutoff for each in outcome.screening.detectors}
            for row in query.rows(read_table(dataset.store, outcome.screening.verdicts)):
                scores = [name for name in row if name == "suspicion" or name.startswith("score_")]
                yield (
                    row["sha256"],
                    Verdict(
                        run_id=run_id,
                        decision=outcome.decision,
                        batch=outcome.batch.name,
                        scores=_finite({name: row[name] for name in scores}),
                        cutoffs=_finite(cutoffs),
                        **{
                            name: row[name]
                            for name in ("row", "source", "source_id", "label", "action", "reasons")
                        },
                    ),
                )


def _finite(values: dict[str, Any]) -> dict[str, float]:
    return {
        name.removeprefix("score_"): value
        for name, value in values.items()
        if value is not None and math.isfinite(value)
    }


def _memberships(dataset: Dataset, query: _Query) -> Iterator[tuple[str, Membership]]:
    versions: dict[Segment, list[int]] = defaultdict(list)
    for manifest in dataset.walk():
        for segment in (*manifest.segments, *manifest.guard.holdout, *manifest.guard.watchlist):
            versions[segment].append(manifest.version)
    for segment, numbers in sorted(versions.items(), key=lambda item: min(item[1])):
        with suppress(MissingObject):  # `gc` has removed what only expired versions held.
            for row in query.rows(read_members(dataset.store, segment)):
                yield (
                    row["sha256"],
                    Membership(
                        kind=segment.kind,
                        batch=segment.name,
                        run_id=segment.run_id,
                        washed=row["image_id"] != row["original_id"],
                        versions=tuple(sorted(numbers)),
                        **{name: row[name] for name in ("row", "source", "label")},
                    ),
                )
