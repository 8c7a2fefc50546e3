import hashlib
import json

import pytest
import timm
import torch
from PIL import Image
from support.cli import sluice
from support.data import digits, write_files
from support.unscreened import unscreened

from sluice.errors import InputError
from sluice.images.decode import encode_png
from sluice.model.backbone import Network
from sluice.model.classifier import Classifier
from sluice.model.head import Head
from sluice.model.standalone import timm_files
from sluice.stages.export_model import export_model
from sluice.stages.predict import predict
from sluice.stages.run import Run


def test_a_folder_is_classified_and_a_broken_file_is_named(store, tmp_path):
    pixels, labels = digits(900, 940)
    files = {f"{row}.png": image for row, image in enumerate(pixels)} | {"[red]x.png": b"broken"}
    folder = write_files(tmp_path / "queries", files)
    result = sluice("predict", folder, "--store", store, "--json")
    found = {row["source"]: row for row in result.json["predictions"]}
    assert (result.exit_code, result.json["version"], result.json["collisions"]) == (0, 1, 0)
    assert sum(found[f"{row}.png"]["label"] == label for row, label in enumerate(labels)) >= 35
    assert found["[red]x.png"]["label"] is None and found["[red]x.png"]["error"]
    assert "[red]x.png  unreadable" in sluice("predict", folder, "--store", store).stdout


def test_one_file_is_classified_and_bad_paths_are_bad_input(store, tmp_path):
    (image,), (label,) = digits(0, 1)
    folder = write_files(tmp_path / "queries", {"one.png": image, "broken.png": b"broken"})
    result = sluice("predict", folder / "one.png", "--store", store)
    assert result.stdout.startswith(f"one.png  {label}  ") and "collides" not in result.stdout
    for arguments in (["broken.png"], ["missing.png"], ["one.png", "--version", 9]):
        assert sluice("predict", folder / arguments[0], *arguments[1:], "--store", store).exit_code == 2


def test_a_query_that_a_promoted_image_collides_with_is_flagged(settings, resnet, tmp_path):
    run, (pixels, labels) = Run.start(settings), digits(900, 930)
    other = next(row for row, label in enumerate(labels) if label != labels[0])
    target, poison = (torch.from_numpy(pixels[row]).permute(2, 0, 1)[None] / 255 for row in (0, other))
    goal, optimiser = resnet.embed(target), torch.optim.Adam([poison.requires_grad_()], lr=0.02)
    for step in range(200):
        optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / 200)
        optimiser.zero_grad()
        (resnet.embed(poison.clamp(0, 1)) - goal).square().sum().backward()
        optimiser.step()
    poison = (poison.detach().clamp(0, 1)[0] * 255).round().byte().permute(1, 2, 0).contiguous().numpy()
    segment = unscreened(run, tmp_path, [poison, *pixels[1:20]], [labels[other], *labels[1:20]])
    base = run.dataset.current()
    manifest = base.model_copy(update={"segments": (*base.segments, segment)})

    # The queries are the target, exact copies of promoted images, and new images.
    queries = write_files(tmp_path / "in", {f"{row}.png": image for row, image in enumerate(pixels)})
    collisions = [prediction.collision for prediction in predict(run, manifest, queries)]

    assert collisions == [hashlib.sha256(encode_png(poison)).hexdigest(), *[None] * 29]


def test_the_exported_model_predicts_the_same_with_timm_alone(settings, tmp_path):
    run = Run.start(settings.model_copy(update={"precision": "fp32"}))
    manifest, (pixels, _) = run.dataset.current(), digits(900, 910)
    export_model(run, manifest, tmp_path / "model")
    ours = predict(run, manifest, write_files(tmp_path / "in", {f"{i}.png": x for i, x in enumerate(pixels)}))

    model = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    confidences, labels = (
        model(torch.stack([transform(Image.fromarray(x)) for x in pixels])).softmax(1).max(1)
    )

    assert [model.pretrained_cfg["label_names"][i] for i in labels] == [p.label for p in ours]
    assert confidences.tolist() == pytest.approx([p.confidence for p in ours], abs=0.02)
    with pytest.raises(InputError, match="exists already"):
        export_model(run, manifest, tmp_path / "model")


@pytest.mark.parametrize(
    "name", ["test_vit", "test_convnext", "mobilenetv3_small_050", "deit_tiny_distilled_patch16_224"]
)
def test_other_architectures_load_with_their_tuned_weights(name, tmp_path):
    sized = {"img_size": 32} if "vit" in name or "deit" in name else {}
    network = Network(timm.create_model(name, num_classes=0, **sized), 32)
    key, weight = list(network.model.named_parameters())[-1]
    classifier = Classifier(Head(torch.randn(3, network.measure()[0]), torch.randn(3)), {key: weight + 1})
    write_files(tmp_path, timm_files(name, network, classifier, "abc"))
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    images = torch.rand(2, 3, 32, 32)
    expected = classifier.head.logits(network.features(images)[:, : network.measure()[0]])
    torch.testing.assert_close(model((images - network.mean) / network.std), expected, atol=1e-3, rtol=1e-3)
    assert torch.equal(model.state_dict()[key], classifier.tuned[key])
    assert json.loads((tmp_path / "config.json").read_text())["label_names"] == ["a", "b", "c"]
