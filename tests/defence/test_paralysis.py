"""The comparison with trusted images that spares a sound batch the washing of a sample."""

import pytest
import torch

from sluice.defence.paralysis import accuracy_beside_trusted


def drawn(counts, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.repeat_interleave(torch.tensor(counts))
    return 2.5 * torch.eye(16)[labels] + torch.randn(len(labels), 16, generator=generator), labels


@pytest.mark.parametrize("counts", [(100, 100, 100, 100), (370, 0, 25, 5), (0, 200, 200)])
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_classes_is_compared_with_the_same_mix(counts, seed):
    ours, theirs = accuracy_beside_trusted(*drawn(counts, seed), *drawn((400,) * 4, 99))
    assert ours > 0.8
    assert ours == pytest.approx(theirs, abs=0.04)


@pytest.mark.parametrize("trusted", [20, 400])
@pytest.mark.parametrize("seed", range(3))
def test_a_shortcut_in_the_features_shows_as_a_loss(trusted, seed):
    features, labels = drawn((100,) * 4, seed)
    spoilt = features + 6 * torch.eye(16)[8 + labels]
    ours, theirs = accuracy_beside_trusted(spoilt, labels, *drawn((trusted,) * 4, 99))
    assert ours < theirs - 0.1


def test_two_trusted_images_a_class_are_enough():
    trusted, labels = 9 * torch.eye(16)[:3].repeat(2, 1), torch.arange(3).repeat(2)
    assert accuracy_beside_trusted(trusted.repeat(20, 1), labels.repeat(20), trusted, labels) == (1, 1)
