import numpy as np
import pytest
import torch
from support.batches import picture, png, read
from support.data import write_folder
from torch.utils.data import IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from sluice.errors import InputError


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path, [png(0), png(1), png(2)], ["cat", "cat", "dog"])


def contents(dataset):
    return [(item.label, item.pixels.tolist()) for item in read(dataset)]


@pytest.mark.parametrize("transform", [None, transforms.ToTensor(), transforms.PILToTensor(), np.array])
def test_a_dataset_is_the_twin_of_its_folder(folder, transform):
    dataset = ImageFolder(folder, transform)
    assert contents(dataset) == contents(folder)
    assert contents(Subset(dataset, [2, 0])) == contents(folder)[::-2]


def test_a_stream_of_records(folder):
    class Stream(IterableDataset):
        def __iter__(self):
            for seed, label in enumerate(["cat", "cat", "dog"]):
                yield {"image": picture(seed), "label": label, "annotator": seed}

    assert contents(Stream()) == contents(folder)
    assert [item.source_id for item in read(Stream())] == ["0", "1", "2"]


def test_grey_tensors_with_numbers_for_labels():
    items = read(TensorDataset(torch.ones(2, 1, 5, 7), torch.tensor([3, 10])))
    assert [(item.label, item.pixels.shape, item.pixels.min()) for item in items] == [
        ("3", (5, 7, 3), 255),
        ("10", (5, 7, 3), 255),
    ]


def test_a_file_that_the_dataset_cannot_load_is_rejected(folder):
    (folder / "cat/1.png").write_bytes(b"oops")
    assert [item.error is None for item in read(ImageFolder(folder))] == [True, False, True]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([(torch.full((3, 8, 8), -2.0), 0)], "without Normalize"),
        ([(torch.zeros(2, 3, 8, 8), 0)], "must be PIL images"),
        ([picture()], r"must be \(image, label\)"),
        (7, "not int"),
    ],
)
def test_what_is_no_dataset_of_images_is_named(dataset, message):
    with pytest.raises(InputError, match=message):
        read(dataset)
