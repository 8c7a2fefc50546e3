import unicodedata

import pytest

from sluice.errors import InputError
from sluice.images.labels import class_names, nearest_class, resolve_labels


def test_a_label_finds_its_class_when_nothing_else_fits():
    classes = ["007", "3", "NA", "a", "A", "café", "cat", "sea_lion"]
    expected = {
        "Cat ": "cat",
        unicodedata.normalize("NFD", "café"): "café",
        "Sea Lion": "sea_lion",
        "A": "A",
        "a ": "a",
        "NA": "NA",
        "007": "007",
        "7": None,
        "3.0": "3",
        "cats": None,
        None: None,
    }
    assert resolve_labels(list(expected), classes) == list(expected.values())
    assert resolve_labels(["CAT"], ["Cat", "cat"]) == [None]


def test_trusted_classes_are_tidied_and_sorted():
    assert class_names(["dog", "cat ", "cat", None, " ", "b", "B"]) == ("B", "b", "cat", "dog")
    with pytest.raises(InputError, match="'Cat' and 'cat' differ only in case"):
        class_names(["cat", "Cat"])


def test_the_nearest_class():
    assert nearest_class("Aeroplane", ["airplane", "automobile", "horse"]) == "airplane"
    assert nearest_class("猫", ["dog"]) is None
