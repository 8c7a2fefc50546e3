"""References to backbones and models, and the result of an evaluation. Imports no torch."""

from sluice.records import ObjectRef, Record


class Int8Graph(Record):
    """The backbone as an OpenVINO graph, and how well that agreed with the network on trusted images."""

    topology: ObjectRef
    weights: ObjectRef
    similarity: float
    agreement: float


class BackboneRef(Record):
    """A pretrained timm network whose weights are in the store.

    Its features have `width` columns, of which classifiers use the first `dim`.
    """

    name: str
    image_size: int
    weights: ObjectRef
    dim: int
    width: int
    int8: Int8Graph | None = None
    note: str | None = None
    """For the user: why there is no `int8`, although this machine could have run it."""


class Model(Record):
    """A classifier: a head over `classes`, and any backbone weights that were tuned with it.

    `predictions` holds its class index for each holdout image, so that later models can be paired with it.
    """

    classes: tuple[str, ...]
    weights: ObjectRef
    predictions: ObjectRef
    accuracy: float


class Loss(Record):
    """One paired test of the candidate against an earlier model, overall (`label` is None) or in a class."""

    against_version: int
    label: str | None
    images: int
    loss: float
    p_value: float
    shown: bool


class Evaluation(Record):
    """Current and candidate model on the holdout. Confusion matrices are indexed [true][predicted]."""

    classes: tuple[str, ...]
    accuracy_before: float
    accuracy_after: float
    confusion_before: tuple[tuple[int, ...], ...]
    confusion_after: tuple[tuple[int, ...], ...]
    losses: tuple[Loss, ...]
