"""A batch as screening sees it: which rows are judged, and with what."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sluice.defence.copies import copy_groups, fingerprints
from sluice.defence.scenes import Likeness, Vectors, scene_groups
from sluice.images.labels import resolve_labels
from sluice.records import Batch
from sluice.stages.measure import Gauge
from sluice.stages.run import Run
from sluice.stages.selection import Labelled, Selection
from sluice.stages.trust.calibrate import open_calibration
from sluice.store.manifest import Manifest
from sluice.store.partitions import read_rows

# Steps that compare images with each other take about this many at a time: time is linear and memory flat.
_WINDOW = 12_000


class Candidates:
    """The rows that are readable and have a known label, without repeats of an earlier one.

    `rows` has every input, and `judged_as` its candidate, or -1. All else has an entry for each candidate.
    """

    def __init__(self, run: Run, base: Manifest, batch: Batch) -> None:
        self.run, self.base, self.batch, self.classes = run, base, batch, base.guard.classes
        self.gauge = Gauge(run, base.guard.backbone, base.guard.pixels)
        self.calibration = open_calibration(self.gauge, base.guard)
        self.rows = read_rows(self.gauge.store, batch.partitions)
        self.row_labels = resolve_labels(self.rows["label"].to_pylist(), self.classes)
        every = Selection.of_rows(batch.partitions, self.rows)
        seen: dict[tuple[str, str], int] = {}
        keys = zip(every.ids, self.row_labels, strict=True)
        self.judged_as = np.array([seen.setdefault((i, y), len(seen)) if i and y else -1 for i, y in keys])
        numbers, first = np.unique(self.judged_as, return_index=True)
        self.row = torch.from_numpy(first[numbers >= 0])
        self.images = every[self.row]
        index = {name: number for number, name in enumerate(self.classes)}
        self.labels = torch.tensor([index[label] for _, label in seen], dtype=torch.long)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def sources(self) -> tuple[list[str | None], Tensor]:
        """The `source_id`s, and each candidate's position among them."""
        given, index = self.rows["source_id"].to_pylist(), dict[str | None, int]()
        numbers = [index.setdefault(given[row], len(index)) for row in self.row.tolist()]
        return list(index), torch.tensor(numbers, dtype=torch.long)

    @property
    def source_groups(self) -> Tensor | None:
        names, numbers = self.sources
        return numbers if len(names) > 1 else None

    @cached_property
    def targets(self) -> Labelled:
        """The holdout, then the watchlist."""
        guard = self.base.guard
        return Labelled.of_segments(self.gauge.store, guard.holdout + guard.watchlist, self.classes)

    def windows(self) -> Iterator[Tensor]:
        """Yield the candidates in groups, each of partitions from all along the batch."""
        count = -(-len(self) // _WINDOW)
        partition = torch.from_numpy(self.images.partition).unique(return_inverse=True)[1]
        for window in range(count):
            if len(positions := (partition % count == window).nonzero()[:, 0]):
                yield positions

    def shuffled(self, images: Selection) -> Tensor:
        """Order images by their pixels and the guard: the same under any labels, unknown to a sender."""
        salt = int(self.base.guard.pixels.sha256[:15], 16) | 1
        return torch.tensor([int(image[:15], 16) * salt % 2**60 for image in images.ids]).argsort(stable=True)

    def scenes(self, images: Selection, labels: Tensor, order: Tensor) -> Tensor:
        """Give each image the place in `order` at which its scene first comes."""
        if not len(images):
            return order
        gauge, calibration, reference = self.gauge, self.calibration, self.gauge.models.reference
        features, prints = gauge.features(images)[:, : gauge.engine.dim], gauge.fingerprints(images)
        return scene_groups(
            copy_groups(prints, gauge.models.copy_radius),
            labels,
            order,
            Likeness(features, Vectors(calibration.features, calibration.inspector.labels)),
            Likeness.of_layouts(
                prints, Vectors(fingerprints(reference.marks["thumbnail"]), reference.labels)
            ),
        )
