import copy
import shutil
from pathlib import Path

import pytest
import torch
from support.data import digits
from support.unscreened import unscreened

from sluice.errors import SluiceError
from sluice.model.classifier import Classifier
from sluice.model.engine import Engine
from sluice.model.head import Head
from sluice.model.resize import squares
from sluice.model.tuning import last_blocks, tune
from sluice.stages.evaluate import evaluate
from sluice.stages.features import open_engine, segment_features
from sluice.stages.fine_tune import fine_tune
from sluice.stages.run import Run
from sluice.store.partitions import PartitionReader
from sluice.store.segments import read_members, write_segment


@pytest.fixture
def run(settings):
    return Run.start(settings)


def test_a_clean_batch_of_one_class_shows_no_loss(run, tmp_path):
    base = run.dataset.current()
    threes = [image for image, label in zip(*digits(900, 1797), strict=True) if label == "3"]
    segment = unscreened(run, tmp_path, threes, ["3"] * len(threes))
    model = fine_tune(run, base.guard, (*base.segments, *[segment] * 10), start=base.model)
    evaluation = evaluate(run, base, model)
    assert (
        evaluation.accuracy_before == base.model.accuracy
        and evaluation.accuracy_after == model.accuracy > 0.9
    )
    assert sum(map(sum, evaluation.confusion_after)) == sum(part.count for part in base.guard.holdout)
    assert len(evaluation.losses) == 11 and not any(loss.shown for loss in evaluation.losses)


def test_a_class_that_was_taught_away_is_shown_against_the_best_model_too(run, tmp_path):
    base = run.dataset.current()
    pixels, labels = digits(900, 1500)
    swapped = [{"3": "8", "8": "3"}.get(label, label) for label in labels]
    segment = unscreened(run, tmp_path, pixels, swapped)
    model = fine_tune(run, base.guard, (*base.segments, *[segment] * 4))
    assert {loss.label for loss in evaluate(run, base, model).losses if loss.shown} == {None, "3", "8"}
    drifted = base.model_copy(update={"version": 2, "model": model})
    assert {loss.against_version for loss in evaluate(run, drifted, model).losses if loss.shown} == {1}


def test_old_images_are_neither_decoded_nor_embedded_again(run, monkeypatch):
    base = run.dataset.current()
    monkeypatch.setattr(PartitionReader, "pixels", pytest.fail)
    monkeypatch.setattr(Engine, "embed", pytest.fail)
    assert fine_tune(run, base.guard, base.segments).weights == base.model.weights


def test_features_come_in_member_order_and_survive_the_loss_of_the_cache(run, tmp_path):
    pixels, labels = digits(900, 920)
    segment = unscreened(run, tmp_path, pixels, labels)
    members = read_members(run.dataset.store, segment).take([7, 2, 19])
    segment = write_segment(
        run.dataset, members, segment.partitions, kind="batch", name="", batch_id="", run_id=""
    )
    engine = open_engine(run, run.dataset.current().guard.backbone)
    expected = engine.embed([pixels[7], pixels[2], pixels[19]])
    for _ in range(2):
        assert torch.equal(segment_features(run, engine, segment), expected)
        assert torch.equal(segment_features(run, engine, segment), expected)
        shutil.rmtree(Path(run.settings.store, "cache"))


def test_unfrozen_blocks_are_trained_and_stored(settings):
    run = Run.start(settings.model_copy(update={"unfreeze": 1, "epochs": 1}))
    base = run.dataset.current()
    model = fine_tune(run, base.guard, base.segments, start=base.model)
    tuned = Classifier.from_bytes(run.dataset.store.read(model.weights)).tuned
    assert tuned and all(name.startswith("layer4.1.") for name in tuned)
    assert model.accuracy > base.model.accuracy - 0.02


def test_blocks_are_counted_from_the_end(dino):
    names = {".".join(name.split(".")[:2]) for name in last_blocks(dino, 2)}
    assert names == {"blocks.10", "blocks.11", "norm.weight", "norm.bias"}
    assert last_blocks(dino, 99).keys() == last_blocks(dino, "all").keys()


def train(resnet, sample, **changes):
    images, labels = squares(sample[0][:32], 64), torch.tensor(sample[1][:32])
    head = Head(torch.randn(10, 512, generator=torch.Generator().manual_seed(0)) / 100, torch.zeros(10))
    options = {
        "unfreeze": 2,
        "epochs": 4,
        "learning_rate": 1e-4,
        "seed": 0,
        "read": lambda rows: images[rows],
    }
    network = copy.deepcopy(resnet)
    found = tune(
        network, head, labels=labels, device=torch.device("cpu"), dtype=torch.float32, **options | changes
    )
    before, after = head.logits(resnet(images)), found.head.logits(network(images))
    return found, [torch.nn.functional.cross_entropy(x, labels).item() for x in (before, after)]


def test_tuning_lowers_the_loss_as_well_when_memory_is_short(resnet, sample):
    images = squares(sample[0][:32], 64)

    def read(rows):
        if len(rows) > 10:
            raise torch.OutOfMemoryError
        return images[rows]

    _, (before, after) = train(resnet, sample)
    assert after < 0.7 * before
    assert train(resnet, sample, read=read)[1][1] == pytest.approx(after, rel=0.02)


def test_divergence_is_an_error(resnet, sample):
    with pytest.raises(SluiceError, match="diverged"):
        train(resnet, sample, learning_rate=1e30)
