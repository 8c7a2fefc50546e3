"""Evaluate: the candidate on the holdout, paired with the current and the best earlier model."""

from collections.abc import Sequence

import numpy as np
import safetensors.numpy

from sluice.model.paired import confusion, paired_losses
from sluice.model.records import Evaluation, Model
from sluice.records import Segment
from sluice.stages.run import Run
from sluice.store.manifest import Manifest
from sluice.store.segments import read_members


def segment_labels(run: Run, segments: Sequence[Segment], classes: Sequence[str]) -> np.ndarray:
    """Return the index in `classes` of each member's label, segment after segment."""
    index = {name: number for number, name in enumerate(classes)}
    labels = (read_members(run.dataset.store, segment)["label"].to_pylist() for segment in segments)
    return np.fromiter((index[label] for part in labels for label in part), np.int64)


def evaluate(run: Run, base: Manifest, candidate: Model) -> Evaluation:
    """Compare the predictions that are stored with the models: no image is read."""
    classes = base.guard.classes
    truth = segment_labels(run, base.guard.holdout, classes)
    before, after = (_predictions(run, model, classes) for model in (base.model, candidate))
    earlier = {base.version: before}
    if base.best_model.predictions != base.model.predictions:
        earlier[base.best_version] = _predictions(run, base.best_model, classes)
    losses = paired_losses(truth, after, earlier, classes)
    return Evaluation(
        classes=classes,
        accuracy_before=float((before == truth).mean()),
        accuracy_after=float((after == truth).mean()),
        confusion_before=confusion(truth, before, len(classes)),
        confusion_after=confusion(truth, after, len(classes)),
        losses=losses,
    )


def _predictions(run: Run, model: Model, classes: Sequence[str]) -> np.ndarray:
    stored = safetensors.numpy.load(run.dataset.store.read(model.predictions))["predictions"]
    return np.array([classes.index(name) for name in model.classes])[stored]
