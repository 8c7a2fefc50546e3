"""Wash: Data Washing of the images that `detect` chose."""

from functools import partial

import numpy as np

from sluice.defence.records import Detection, Guard, Washing
from sluice.defence.washing import Strength
from sluice.progress import track
from sluice.records import Partition
from sluice.stages.detect import Scores
from sluice.stages.measure import Gauge, two_at_a_time
from sluice.stages.run import Mapper, Run
from sluice.stages.screening.candidates import Candidates
from sluice.stages.selection import Selection
from sluice.store.partitions import PartitionReader, replace_images, write_partition


def wash(candidates: Candidates, detection: Detection, *, mapper: Mapper = two_at_a_time) -> Washing:
    run, guard = candidates.run, candidates.base.guard
    chosen = candidates.images[Scores.read(run, detection).wash.nonzero()[:, 0]]
    work = partial(_wash_partition, run, guard, candidates.calibration.levels.strength)
    partitions = []
    with track("Washing", len(chosen)) as advance:
        for partition in mapper(work, (part for _, part in chosen.by_partition())):
            partitions.append(partition)
            advance(partition.rows)
    return Washing(partitions=tuple(partitions))


def _wash_partition(run: Run, guard: Guard, strength: Strength, images: Selection) -> Partition:
    gauge = Gauge(run, guard.backbone, guard.pixels)
    reader, offsets = gauge.reader(images.partitions[0]), images.offset.tolist()
    pixels = gauge.washer.wash(reader.pixels(offsets), strength)
    rows = replace_images(reader.table.take(offsets), pixels)
    partition = write_partition(run.dataset, rows)
    washed = Selection((partition,), images.partition, np.arange(len(offsets)), rows["image_id"].to_pylist())
    reader = PartitionReader.just_written(gauge.store, partition, rows, dict(enumerate(pixels)))
    Gauge(run, guard.backbone, guard.pixels, reader).measure(washed)
    return partition
