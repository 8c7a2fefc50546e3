import numpy as np
import pytest
from scipy.stats import binomtest

from sluice.model.paired import confusion, mcnemar, paired_losses

CLASSES = [str(c) for c in range(10)]
TRUTH = np.arange(2000) % 10


def wrong_at(rows):
    predictions = TRUTH.copy()
    predictions[rows] = (TRUTH[rows] + 1) % 10
    return predictions


def shown(candidate, earlier):
    return {
        (x.against_version, x.label) for x in paired_losses(TRUTH, candidate, earlier, CLASSES) if x.shown
    }


@pytest.mark.parametrize(("lost", "gained"), [(1, 0), (0, 4), (12, 3), (700, 640), (2600, 2500)])
def test_the_p_value_is_the_exact_one(lost, gained):
    assert mcnemar(lost, gained) == pytest.approx(
        binomtest(lost, lost + gained, alternative="greater").pvalue
    )


def test_equally_good_models_are_blocked_at_most_once_in_a_hundred():
    rng = np.random.default_rng(0)
    blocked = 0
    for _ in range(1000):
        candidate, current, best = (wrong_at(rng.random(2000) < 0.1) for _ in range(3))
        blocked += bool(shown(candidate, {1: best, 2: current}))
    assert blocked <= 10


def test_a_damaged_class_is_shown_although_the_total_is_unchanged():
    assert shown(wrong_at(np.arange(3, 200, 10)), {1: wrong_at(np.arange(1000, 1020))}) == {(1, "3")}


def test_a_certain_loss_within_the_margin_is_not_shown():
    assert shown(wrong_at(np.arange(20)), {1: TRUTH}) == set()
    assert shown(wrong_at(np.arange(21)), {1: TRUTH}) == {(1, None)}


def test_small_losses_add_up_against_the_best_model():
    assert shown(wrong_at(np.arange(30)), {1: TRUTH, 3: wrong_at(np.arange(15))}) == {(1, None)}


def test_an_empty_or_mismatched_holdout_is_an_error():
    for truth, candidate in ((TRUTH[:0], TRUTH[:0]), (TRUTH, TRUTH[:1])):
        with pytest.raises(ValueError, match="holdout"):
            paired_losses(truth, candidate, {1: truth}, CLASSES)


def test_confusion_is_indexed_by_truth_first():
    assert confusion(np.array([0, 0, 1]), np.array([1, 1, 1]), 2) == ((0, 2), (0, 1))
