"""Drills from and to files."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sluice.attacks.drill import Drill
from sluice.errors import InputError
from sluice.images.config import InputConfig
from sluice.images.decode import encode_png
from sluice.images.labels import class_names, resolve_labels
from sluice.images.sources import read_images


def read_drill(
    location: str | os.PathLike[str], config: InputConfig | None = None, classes: Sequence[str] | None = None
) -> tuple[Drill, tuple[str, ...]]:
    """Return a labelled set, as Sluice would screen it, and its classes.

    Images that cannot be read, or have none of the classes, are left out. `origins` still counts them.
    """
    items = list(read_images(location, config))
    given = [None if item.pixels is None else item.label for item in items]
    names = tuple(classes or class_names(given))
    number = {name: index for index, name in enumerate(names)}
    usable = [
        (row, item.pixels, number[label])
        for row, (item, label) in enumerate(zip(items, resolve_labels(given, names), strict=True))
        if label is not None and item.pixels is not None
    ]
    if not usable:
        raise InputError(f"{location} holds no readable image with a known label.")
    rows, pixels, labels = zip(*usable, strict=True)
    sources = np.array([items[row].source_id for row in rows], dtype=object)
    drill = Drill.clean(pixels, labels, len(names))
    return replace(drill, origins=np.array(rows), source_ids=sources if any(sources) else None), names


def write_batch(drill: Drill, classes: Sequence[str], path: Path) -> pa.Table:
    """Write a Parquet batch that says nothing of the attack, and return the truth about its rows.

    The images are PNG, because a lossy format would wash them.
    """
    files = [encode_png(image) for image in drill.pixels]
    names = [f"{row:06d}.png" for row in range(len(drill))]
    labels = [classes[label] for label in drill.labels]
    batch = {"image": [{"bytes": data, "path": name} for data, name in zip(files, names, strict=True)]}
    sources = {} if drill.source_ids is None else {"source_id": drill.source_ids.tolist()}
    pq.write_table(pa.table({**batch, "label": labels, **sources}), path, row_group_size=1024)
    return pa.table(
        {
            "row": range(len(drill)),
            "source": names,
            "sha256": [hashlib.sha256(data).hexdigest() for data in files],
            "label": labels,
            "true_label": [classes[label] for label in drill.true_labels],
            "poisoned": drill.poisoned,
            "attack": pa.array([name or None for name in drill.attacks], pa.string()),
            "original_row": drill.origins,
        }
    )
