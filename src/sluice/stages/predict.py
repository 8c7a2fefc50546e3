"""Classify new images, and look for training images that were made to collide with them."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sluice.errors import InputError
from sluice.images.sources import Item, read_images
from sluice.model.classifier import Classifier
from sluice.progress import track
from sluice.stages.features import open_engine
from sluice.stages.fine_tune import classifier_engine
from sluice.stages.run import Run
from sluice.stages.screening.collisions import colliding_queries
from sluice.store.manifest import Manifest

# Every group is one search through the training set, so groups are as large as memory allows.
_GROUP_IMAGES = 8192
_GROUP_BYTES = 2**28


class Prediction(NamedTuple):
    """An unreadable image has only `source` and `error`. `collision` is a training image's `sha256`."""

    source: str
    label: str | None = None
    confidence: float | None = None
    collision: str | None = None
    error: str | None = None


def predict(run: Run, manifest: Manifest, location: str | os.PathLike[str]) -> list[Prediction]:
    """Return a prediction for each image at `location`, in order. Queries are not kept in the store."""
    guard, model = manifest.guard, manifest.model
    classifier = Classifier.from_bytes(run.dataset.store.read(model.weights))
    frozen = open_engine(run, guard.backbone)
    engine = classifier_engine(run, guard.backbone, classifier, model.weights)
    config = run.settings.model_copy(update={"working_size": guard.working_size})
    predictions = []
    with track("Classifying") as advance:
        for group in _groups(read_images(location, config, labelled=False)):
            pixels = [item.pixels for item in group if item.pixels is not None]
            # Collisions are judged on the trusted backbone, even if the model has tuned its own.
            screened = frozen.embed(pixels)
            features = engine.embed(pixels) if classifier.tuned else screened
            confidences, labels = classifier.head.logits(features[:, : engine.dim]).softmax(dim=1).max(dim=1)
            collisions = colliding_queries(run, manifest, screened, pixels) if pixels else []
            found = zip(
                [model.classes[i] for i in labels.tolist()], confidences.tolist(), collisions, strict=True
            )
            predictions += [
                Prediction(item.source, error=item.error)
                if item.pixels is None
                else Prediction(item.source, *next(found))
                for item in group
            ]
            advance(len(group))
    if all(prediction.label is None for prediction in predictions):
        cause = f" {predictions[0].source}: {predictions[0].error}." if predictions else ""
        raise InputError(f"There is no readable image to classify.{cause}")
    return predictions


def _groups(items: Iterable[Item]) -> Iterator[list[Item]]:
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item._replace(data=b""))
        size += 0 if item.pixels is None else item.pixels.nbytes
        if len(group) == _GROUP_IMAGES or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
