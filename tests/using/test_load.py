import shutil

import numpy as np
import pytest
import torch
from support.data import digits
from support.s3 import upload
from torch.utils.data import DataLoader
from torchvision import transforms

import sluice
from sluice.errors import InputError
from sluice.store.dataset import Dataset
from sluice.store.errors import DamagedObject


def test_a_version_serves_what_was_screened(awkward):
    first, second = sluice.load(awkward.store, 1), sluice.load(awkward.store)
    assert (first.version, second.version, len(second)) == (1, 2, len(first) + 7)
    trusted = {(pixels.tobytes(), label) for pixels, label in zip(*digits(0, 600), strict=True)}
    assert {(image.tobytes(), first.classes[target]) for image, target in first} <= trusted
    assert len(first) > 550

    for index, (label, pixels) in enumerate(zip(awkward.labels, awkward.pixels, strict=True), -7):
        image, target = second[index]
        assert (image.mode, second.classes[target], second.targets[index]) == ("RGB", label, target)
        assert np.array_equal(image, pixels)
    with pytest.raises(InputError, match="no version 3"):
        sluice.load(awkward.store, 3)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")  # On a machine with one core.
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(("start", "where"), [("fork", "local"), ("fork", "s3"), ("spawn", "s3")])
def test_shuffling_workers_see_every_image_once(awkward, request, start, where):
    store = awkward.store if where == "local" else upload(awkward.store, request.getfixturevalue("s3_url"))
    if start == "fork":
        dataset = sluice.load(
            store, transform=transforms.Compose([transforms.Resize((8, 8)), transforms.PILToTensor()])
        )
    else:  # One worker and no torchvision, since each spawned process imports everything anew.
        dataset = sluice.load(store, 1, transform=np.array)
    loader = DataLoader(
        dataset, 64, shuffle=True, num_workers=1 + (start == "fork"), multiprocessing_context=start
    )
    images, targets = map(torch.cat, zip(*loader, strict=True))
    assert targets.tolist() != dataset.targets
    assert sorted(zip(images.tolist(), targets.tolist(), strict=True)) == sorted(
        (image.tolist(), target) for image, target in dataset
    )


def test_an_altered_image_is_never_served(awkward, tmp_path):
    store = shutil.copytree(awkward.store, tmp_path / "store")
    loaded = sluice.load(store)
    partition = store / Dataset.open(str(store), "default").current().segments[-1].partitions[0].images.key
    partition.write_bytes(partition.read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))
    with pytest.raises(DamagedObject):
        loaded[-2]
    with pytest.raises(DamagedObject):
        sluice.load(store)
