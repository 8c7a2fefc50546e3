import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

from sluice.errors import InputError
from sluice.model.backbone import load_network, pretrained_network
from sluice.model.lean import lean
from sluice.model.resize import squares

DINO = "vit_small_patch14_dinov2.lvd142m"


def test_resizing_matches_pillow_for_mixed_shapes_and_keeps_the_order():
    rng = np.random.default_rng(0)
    shapes = [(32, 32), (200, 90), (32, 32), (32, 32), (1, 1), (56, 56), (200, 90), (3, 400)]
    images = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    for image, square in zip(images, squares(images, 56).numpy(), strict=True):
        expected = np.asarray(Image.fromarray(image).resize((56, 56), Image.Resampling.BICUBIC))
        assert np.abs(square.astype(int) - expected).max() <= 4


def test_no_edge_of_a_wide_image_is_cropped():
    image = np.zeros((40, 400, 3), np.uint8)
    image[:, -1] = 255
    assert squares([image], 32)[0, :, -1].min() > 0


def test_the_first_columns_are_timms_output_and_gradients_reach_the_pixels(dino):
    images = torch.rand(2, 3, 40, 30, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert dino.measure() == (384, 768)
    torch.testing.assert_close(dino.features(images)[:, :384], dino.embed(images))
    dino.embed(images)[:, 0].sum().backward()
    assert images.grad.abs().sum() > 0


def test_the_lean_vit_computes_the_same_features(dino, sample):
    inputs = squares(sample[0][:4], 56)
    rewritten = lean(dino)
    assert rewritten is not dino
    torch.testing.assert_close(rewritten(inputs), dino(inputs), atol=1e-3, rtol=1e-3)


def test_stored_weights_load_to_the_same_network_and_leave_the_random_state_alone(dino, sample):
    inputs, state = squares(sample[0][:2], 56), torch.get_rng_state()
    assert torch.equal(load_network(DINO, 56, dino.weights())(inputs), dino(inputs))
    assert torch.equal(state, torch.get_rng_state())


def test_weights_come_from_a_local_file(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    safetensors.torch.save_file(state, tmp_path / "own.safetensors")
    network = pretrained_network("test_resnet", 32, tmp_path / "own.safetensors")
    assert torch.equal(network.model.conv1[0].weight, state["conv1.0.weight"])


def test_a_vits_file_is_adapted_to_the_size_and_another_depth_is_refused(tmp_path):
    for depth in (5, 6, 7):
        torch.save(timm.create_model("test_vit", depth=depth).state_dict(), tmp_path / f"{depth}.pth")
    assert pretrained_network("test_vit", 32, tmp_path / "6.pth").model.pos_embed.shape[1] == 5
    for depth, message in ((5, "lacks blocks.5"), (7, "also has blocks.6")):
        with pytest.raises(InputError, match=message):
            pretrained_network("test_vit", 32, tmp_path / f"{depth}.pth")


@pytest.mark.parametrize(
    "content", [None, b"", b"not weights", safetensors.torch.save({"other": torch.zeros(1)})], ids=range(4)
)
@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_a_wrong_weights_file_is_bad_input(tmp_path, content, suffix):
    file = tmp_path / f"weights{suffix}"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(InputError, match=file.name):
        pretrained_network("test_resnet", 32, file)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("resnet18.tv_in1", 64, "Did you mean resnet18.tv_in1k"),
        ("hf-hub:someone/model", 64, "not a timm backbone"),
        ("", 64, "not a timm backbone"),
        ("test_vit", 40, "cannot take images of 40 px"),
        ("convit_tiny", 40, "multiple of 16, such as 48"),
        ("inception_v3", 32, "cannot take images of 32 px"),
    ],
)
def test_a_wrong_name_or_size_is_bad_input(name, size, message):
    with pytest.raises(InputError, match=message):
        pretrained_network(name, size)
