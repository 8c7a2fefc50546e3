"""Some images of a batch or a dataset, by their places in its partitions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sluice.records import Partition, Segment
from sluice.store.objects import Store
from sluice.store.segments import read_members


@dataclass(frozen=True)
class Selection:
    partitions: tuple[Partition, ...]
    partition: np.ndarray
    offset: np.ndarray
    ids: list[str]

    @classmethod
    def of_rows(cls, partitions: Sequence[Partition], rows: pa.Table) -> "Selection":
        """From a table with `partition`, `offset` and `image_id`."""
        partition, offset = (np.array(rows[name].to_pylist(), np.int64) for name in ("partition", "offset"))
        return cls(tuple(partitions), partition, offset, rows["image_id"].to_pylist())

    @classmethod
    def joined(cls, selections: Sequence["Selection"]) -> "Selection":
        starts = np.cumsum([0, *(len(each.partitions) for each in selections)])
        none = np.empty(0, np.int64)
        return cls(
            tuple(partition for each in selections for partition in each.partitions),
            np.concatenate(
                [none, *(each.partition + start for each, start in zip(selections, starts, strict=False))]
            ),
            np.concatenate([none, *(each.offset for each in selections)]),
            [image for each in selections for image in each.ids],
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, positions: Tensor | np.ndarray | Sequence[int]) -> "Selection":
        chosen = np.asarray(positions, np.int64)
        ids = [self.ids[position] for position in chosen.tolist()]
        return Selection(self.partitions, self.partition[chosen], self.offset[chosen], ids)

    def by_partition(self) -> Iterator[tuple[Tensor, "Selection"]]:
        """Yield the positions in each partition, and a selection that refers to that partition alone."""
        for index in np.unique(self.partition):
            positions = np.flatnonzero(self.partition == index)
            part = self[positions]
            yield (
                torch.from_numpy(positions),
                Selection((self.partitions[index],), part.partition * 0, part.offset, part.ids),
            )


@dataclass(frozen=True)
class Labelled:
    """The members of segments. An image whose label is not a class, as on a watchlist, has -1."""

    images: Selection
    labels: Tensor
    sha256: list[str]
    original_ids: list[str]

    @classmethod
    def of_segments(cls, store: Store, segments: Sequence[Segment], classes: Sequence[str]) -> "Labelled":
        tables = [read_members(store, segment) for segment in segments]
        index = {name: number for number, name in enumerate(classes)}

        def column(name: str) -> list[str]:
            return [value for table in tables for value in table[name].to_pylist()]

        images = [
            Selection.of_rows(segment.partitions, table)
            for segment, table in zip(segments, tables, strict=True)
        ]
        labels = torch.tensor([index.get(label, -1) for label in column("label")], dtype=torch.long)
        return cls(Selection.joined(images), labels, column("sha256"), column("original_id"))
