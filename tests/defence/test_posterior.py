"""The posterior and its calibration, on Gaussian classes whose true likelihoods are known."""

import pytest
import torch

from sluice.defence.inspector import fit_inspector, rank_in_class
from sluice.defence.posterior import calibrate_floor, label_posterior, tempered
from sluice.defence.stacking import fit_stack
from sluice.defence.statistics import calibrate_cutoff, excess_p_value
from sluice.errors import SluiceError

CLASSES, APART, FLOOR = 10, 3.2, 0.01


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def draw(count, classes=CLASSES):
    truth = torch.randint(classes, (count,))
    points = APART * torch.eye(classes)[truth] + torch.randn(count, classes)
    return truth, points, (APART * points).log_softmax(1)


def flipped(truth, wrong, classes=CLASSES):
    return truth.where(~wrong, (truth + torch.randint(1, classes, truth.shape)) % classes)


def errors(likelihoods, labels, wrong, **options):
    return int((label_posterior(likelihoods, labels, floor=FLOOR, **options).removed != wrong).sum())


@pytest.mark.parametrize("classes", [2, 10, 100])
@pytest.mark.parametrize("share", [0, 0.05, 0.2, 0.45, 1])
def test_the_share_of_wrong_labels_is_estimated(share, classes):
    truth, _, likelihoods = draw(3000, classes)
    wrong = torch.rand(3000) < share
    flipped_labels = flipped(truth, wrong, classes)
    posterior = label_posterior(likelihoods, flipped_labels, floor=FLOOR)
    assert float(posterior.wrong.mean()) == pytest.approx(float(wrong.float().mean()), abs=0.02)
    assert (posterior.likeliest != flipped_labels).all()


def test_a_run_of_wrong_labels_is_found_better_than_the_same_labels_shuffled():
    truth, _, likelihoods = draw(3000)
    wrong = (torch.arange(3000) - 1003).abs() < 300
    labels, order = flipped(truth, wrong), torch.randperm(3000)
    assert errors(likelihoods, labels, wrong) < errors(likelihoods[order], labels[order], wrong[order]) / 3


def test_a_bad_source_is_evidence():
    truth, _, likelihoods = draw(3000)
    sources = torch.randint(10, (3000,))
    wrong = (sources < 2) & (torch.rand(3000) < 0.9)
    labels = flipped(truth, wrong)
    assert errors(likelihoods, labels, wrong, sources=sources) < 0.6 * errors(likelihoods, labels, wrong)


def test_a_clean_stretch_from_a_good_source_buys_no_pass():
    truth, _, likelihoods = draw(3000)
    decoy, hidden = torch.arange(3000) < 600, torch.arange(3000) % 100 == 99
    hidden &= ~decoy
    labels = flipped(truth, hidden | decoy)
    covered = label_posterior(likelihoods, labels, floor=FLOOR, sources=decoy.long()).removed
    alone = label_posterior(likelihoods, labels.where(hidden, truth), floor=FLOOR).removed
    assert covered[hidden].sum() >= alone[hidden].sum() >= 0.7 * hidden.sum()


def test_a_batch_of_one_class_is_not_taken_for_mislabelled():
    truth, _, likelihoods = draw(5000)
    assert (
        label_posterior(likelihoods[truth == 3], truth[truth == 3], floor=FLOOR).removed.float().mean() < 0.01
    )


def test_the_floor_keeps_to_its_false_alarms():
    floor = calibrate_floor(draw(5000)[2], false_alarms=0.002)
    truth, _, likelihoods = draw(20000)
    assert 0.0005 < label_posterior(likelihoods, truth, floor=floor).removed.float().mean() < 0.003


def test_only_a_weak_inspector_is_softened_much():
    truth, _, likelihoods = draw(3000)
    labels = flipped(truth, torch.rand(3000) < 0.2)
    assert tempered(1.3 * likelihoods, labels, 0.3).allclose(likelihoods, rtol=0.1, atol=0.1)
    assert tempered(1.3 * likelihoods, labels, 0.97).allclose(
        (1.3 * likelihoods).log_softmax(1), rtol=0.02, atol=0.02
    )


def test_a_nan_fails_closed():
    truth, _, likelihoods = draw(50)
    likelihoods[7, 0] = torch.nan
    with pytest.raises(SluiceError, match="not a number"):
        label_posterior(likelihoods, truth, floor=FLOOR)


@pytest.mark.parametrize("share", [0, 0.02])
def test_the_temperature_is_recovered_despite_wrong_trusted_labels(share):
    truth, points, _ = draw(4000)
    stack = fit_stack(points[..., None], flipped(truth, torch.rand(4000) < share))
    assert float(stack.weights) == pytest.approx(APART, rel=0.1)


def test_a_refit_learns_from_the_batch_but_no_image_vouches_for_itself():
    def widened(points):
        return torch.cat([points, torch.randn(len(points), 60)], dim=1)

    few, (truth, points, _) = draw(100), draw(2000)
    inspector, features = fit_inspector(widened(few[1]), few[0], CLASSES).inspector, widened(points)
    scores, wrong = inspector.members.scores(features), torch.arange(2000) < 100
    labels = flipped(truth, wrong)
    after = inspector.refitted(features, scores, labels, torch.zeros(2000), torch.arange(2000)).argmax(1)
    before = inspector.stack.log_likelihoods(scores).argmax(1)
    assert (after == truth).float().mean() > (before == truth).float().mean() + 0.05
    assert (after == labels)[wrong].float().mean() < 0.06


def test_ranks_number_each_class_from_zero():
    labels = torch.randint(5, (200,))
    ranks = rank_in_class(labels)
    assert all(sorted(ranks[labels == c].tolist()) == list(range((labels == c).sum())) for c in range(5))


@pytest.mark.parametrize("count", [100, 5000])
def test_cut_offs_keep_to_their_rate_with_few_scores_or_many(count):
    cutoffs = torch.tensor([calibrate_cutoff(torch.randn(count), false_alarms=0.004) for _ in range(200)])
    assert 0.001 < (1 - torch.special.ndtr(cutoffs)).mean() < 0.008


def test_the_exact_test_agrees_with_scipy():
    from scipy.stats import fisher_exact

    expected = fisher_exact([[12, 238], [3, 497]], alternative="greater").pvalue
    assert excess_p_value(12, 250, 3, 500) == pytest.approx(expected)
