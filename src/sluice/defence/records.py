"""What screening is given and what it finds. Imports no torch."""

from typing import Literal

from sluice.model.records import BackboneRef
from sluice.records import ObjectRef, Partition, Record, Segment

Action = Literal["kept", "washed", "duplicate", "quarantined", "rejected"]
AlarmKind = Literal["paralysis", "wrong-labels", "trigger", "collision", "perturbation"]


class Guard(Record):
    """Everything that was fitted on trusted data, and that data. Only `init` and `trust` make one."""

    classes: tuple[str, ...]
    working_size: int
    backbone: BackboneRef
    trusted: tuple[Segment, ...]
    holdout: tuple[Segment, ...]
    watchlist: tuple[Segment, ...]
    pixels: ObjectRef
    """The denoiser and the trusted images' pixel statistics."""
    engine: str
    calibration: ObjectRef
    """The inspector and the cut-offs, which hold for features from `engine` alone."""
    review: ObjectRef
    """A Parquet table of doubtful labels, duplicates and holdout overlap in the trusted images."""
    notes: tuple[str, ...] = ()


class Picture(Record):
    caption: str
    png: ObjectRef


class Alarm(Record):
    """A sign of an attack. `rows` are the most suspicious of the `images` that it concerns, worst first."""

    kind: AlarmKind
    message: str
    classes: tuple[str, ...] = ()
    images: int = 0
    rows: tuple[int, ...] = ()
    pictures: tuple[Picture, ...] = ()

    @property
    def blocks(self) -> bool:
        """The holdout cannot show what these attacks leave behind, so a person must look."""
        return self.kind in ("trigger", "collision")


class Detector(Record):
    """A per-image score: its verdict column, its cut-off, and its percentiles 0..100 on trusted images."""

    name: str
    column: str
    cutoff: float | None
    trusted: tuple[float, ...] = ()


class BatchTest(Record):
    """A test of the batch as a whole."""

    name: str
    result: Literal["passed", "alarm", "not applicable"]
    detail: str


class Screening(Record):
    """The verdicts on a batch. Their `partition` and `offset` point into `survivors.partitions`."""

    base_version: int
    verdicts: ObjectRef
    counts: dict[Action, int]
    alarms: tuple[Alarm, ...]
    notes: tuple[str, ...]
    tests: tuple[BatchTest, ...]
    detectors: tuple[Detector, ...]
    poisoned_share: float
    """The share of the readable images that is estimated to be poisoned after washing."""
    survivors: Segment


class Detection(Record):
    """Scores from `detect`, and the rows that `wash` should take."""

    scores: ObjectRef
    alarms: tuple[Alarm, ...]
    tests: tuple[BatchTest, ...]
    detectors: tuple[Detector, ...]


class Washing(Record):
    """Washed images, in partitions of their own. Each keeps its `row` and the `sha256` that arrived."""

    partitions: tuple[Partition, ...]
