import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sluice.defence.partition import rpia, spia


def as_published(agrees, parts, threshold):
    """Algorithm 1, line by line."""
    size, larger = divmod(len(agrees), parts)
    removed, index = [], 0
    for part in range(parts):
        chunk = agrees[index : index + size + (part < larger)]
        index += len(chunk)
        removed += [sum(chunk) / len(chunk) < threshold for _ in chunk]
    return removed


@settings(derandomize=True, deadline=None)
@given(st.lists(st.booleans(), max_size=60), st.integers(1, 80), st.sampled_from([0.25, 0.5, 0.75]))
def test_spia_is_the_published_algorithm(agrees, parts, threshold):
    removed = spia(torch.tensor(agrees, dtype=torch.bool), parts=parts, accuracy=threshold + 0.2, delta=0.2)
    assert removed.tolist() == as_published(agrees, parts, threshold)


def test_a_part_exactly_on_the_threshold_stays():
    agrees = torch.tensor([True] * 3 + [False] * 2)
    assert not spia(agrees, parts=1, accuracy=0.8, delta=0.2).any()


@pytest.mark.parametrize("parts", [1000, 5000])
def test_rpia_with_a_part_for_each_image_removes_exactly_the_disagreements(parts):
    generator = torch.Generator().manual_seed(0)
    agrees = torch.rand(1000, generator=generator) < 0.7
    removed = rpia(agrees, parts=parts, rounds=3, accuracy=0.8, delta=0.2, generator=generator)
    assert removed.equal(~agrees)


def test_further_rounds_of_rpia_remove_more():
    agrees = torch.rand(1000, generator=torch.Generator().manual_seed(0)) < 0.7

    def removed(rounds):
        generator = torch.Generator().manual_seed(1)
        return rpia(agrees, parts=200, rounds=rounds, accuracy=0.85, delta=0.2, generator=generator)

    once, often = removed(1), removed(100)
    assert often[once].all()
    assert often[~agrees].float().mean() > 0.95 > once[~agrees].float().mean()
