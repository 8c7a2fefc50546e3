"""References to backbones and models, and the result of an evaluation. Imports no torch."""

from sluice.records import ObjectRef, Record


class BackboneRef(Record):
    """A pretrained timm network whose weights are in the store."""

    name: str
    image_size: int
    weights: ObjectRef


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
