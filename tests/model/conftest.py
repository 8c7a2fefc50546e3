import pytest
from support.data import digits

from sluice.model.backbone import pretrained_network
from sluice.model.records import BackboneRef
from sluice.records import ObjectRef


@pytest.fixture(scope="session")
def resnet():
    return pretrained_network("resnet18.tv_in1k", 64)


@pytest.fixture(scope="session")
def dino():
    return pretrained_network("vit_small_patch14_dinov2.lvd142m", 56)


@pytest.fixture(scope="session")
def resnet_ref():
    weights = ObjectRef(key="unused", sha256="0" * 64, size=0)
    return BackboneRef(name="resnet18.tv_in1k", image_size=64, weights=weights, dim=512, width=512)


@pytest.fixture(scope="session")
def sample():
    pixels, labels = digits(0, 96)
    return pixels, [int(label) for label in labels]
