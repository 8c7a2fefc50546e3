"""Fine-tune: a classifier on a dataset's images, and its predictions on the holdout."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import safetensors.torch
import torch
from torch import Tensor

from sluice.defence.records import Guard
from sluice.errors import SluiceError
from sluice.model.classifier import Classifier
from sluice.model.engine import Engine, TorchEngine
from sluice.model.head import Head, balanced_weights, fit_head
from sluice.model.records import BackboneRef, Model
from sluice.model.resize import squares
from sluice.progress import track
from sluice.records import ObjectRef, Segment
from sluice.stages.evaluate import segment_labels
from sluice.stages.features import iter_segment_features, open_engine, open_network, torch_precision
from sluice.stages.run import Run
from sluice.store.segments import iter_pixels


def fine_tune(run: Run, guard: Guard, segments: Sequence[Segment], *, start: Model | None = None) -> Model:
    """Train on all of `segments`, with every class weighed the same.

    The result depends on the images alone, not on earlier models: the head's problem has one optimum, which
    `start` only helps to find, and unfrozen blocks begin at the pretrained weights.
    """
    dataset = run.dataset
    classifier = Classifier(_frozen_head(run, guard, segments, start))
    if run.settings.unfreeze:
        classifier = _tune(run, guard, segments, classifier.head)
    weights = dataset.store.write(dataset.objects, classifier.to_bytes(), ".safetensors")

    engine = classifier_engine(run, guard.backbone, classifier, weights)
    logits = classifier.head.logits(_pooled_features(run, engine, guard.holdout, "Reading the holdout"))
    if not logits.isfinite().all():
        raise SluiceError("The fine-tuned model gives non-finite scores. Lower learning_rate.")
    predictions = logits.argmax(dim=1)
    stored = safetensors.torch.save({"predictions": predictions.int()})
    return Model(
        classes=guard.classes,
        weights=weights,
        predictions=dataset.store.write(dataset.objects, stored, ".safetensors"),
        accuracy=float((predictions.numpy() == segment_labels(run, guard.holdout, guard.classes)).mean()),
    )


def classifier_engine(run: Run, backbone: BackboneRef, classifier: Classifier, weights: ObjectRef) -> Engine:
    """Return the engine whose features the classifier's head takes. `weights` is where it is stored."""
    if not classifier.tuned:
        return open_engine(run, backbone)

    def load() -> torch.nn.Module:
        network = open_network(run, backbone)
        network.model.load_state_dict(classifier.tuned, strict=False)
        return network

    return TorchEngine(backbone, load, *torch_precision(run), weights_sha256=weights.sha256)


def _pooled_features(run: Run, engine: Engine, segments: Sequence[Segment], description: str) -> Tensor:
    """Only the columns that a head uses, in float16: 200,000 images of the default backbone take 150 MB."""
    counts = [segment.count for segment in segments]
    features = torch.empty(sum(counts), engine.dim, dtype=torch.float16)
    with track(description, len(features)) as advance:
        for segment, rows in zip(segments, features.split(counts), strict=True):
            for positions, part in iter_segment_features(run, engine, segment):
                rows[positions] = part[:, : engine.dim].half()
                advance(len(positions))
    return features


def _frozen_head(run: Run, guard: Guard, segments: Sequence[Segment], start: Model | None) -> Head:
    device, _ = torch_precision(run)
    features = _pooled_features(run, open_engine(run, guard.backbone), segments, "Reading features")
    labels = torch.from_numpy(segment_labels(run, segments, guard.classes))
    known = None
    if start is not None and start.classes == guard.classes:
        known = Classifier.from_bytes(run.dataset.store.read(start.weights)).head
    head = fit_head(
        features.to(device), labels, len(guard.classes), weights=balanced_weights(labels), start=known
    )
    return Head(head.weight.cpu(), head.bias.cpu())


def _tune(run: Run, guard: Guard, segments: Sequence[Segment], head: Head) -> Classifier:
    from sluice.model.tuning import tune

    settings = run.settings
    device, dtype = torch_precision(run)
    with _spooled(run, guard, segments) as (read, labels):
        return tune(
            open_network(run, guard.backbone),
            head,
            read,
            labels,
            unfreeze=settings.unfreeze,
            epochs=settings.epochs,
            learning_rate=settings.learning_rate,
            device=device,
            dtype=dtype,
            seed=settings.seed,
        )


@contextmanager
def _spooled(
    run: Run, guard: Guard, segments: Sequence[Segment]
) -> Iterator[tuple[Callable[[list[int]], Tensor], Tensor]]:
    """Resize every image once into a temporary file, and yield a reader of it and the labels.

    Partitions are often sorted by class, so a shuffle buffer would not do: training needs random access.
    """
    size = guard.backbone.image_size
    index = {name: number for number, name in enumerate(guard.classes)}
    labels: list[int] = []
    with tempfile.TemporaryFile() as file:
        with track("Resizing", sum(segment.count for segment in segments)) as advance:
            for segment in segments:
                for members, pixels in iter_pixels(run.dataset.store, segment):
                    file.write(squares(pixels, size).numpy().data)
                    labels += [index[label] for label in members["label"].to_pylist()]
                    advance(len(pixels))

        def read(positions: list[int]) -> Tensor:
            images = torch.empty(len(positions), size, size, 3, dtype=torch.uint8)
            for image, position in zip(images.numpy(), positions, strict=True):
                file.seek(position * image.nbytes)
                file.readinto(image.data)
            return images

        yield read, torch.tensor(labels)
