import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from sluice.model.head import balanced_weights, fit_head


def blobs(labels, seed=0):
    noise = torch.randn(len(labels), 16, generator=torch.Generator().manual_seed(seed))
    return (2 * torch.eye(16)[labels] + noise) * torch.linspace(3, 0.1, 16) + 5


def test_it_finds_the_optimum_that_scikit_learn_finds():
    labels = torch.arange(3000) % 4
    features, weights = blobs(labels), torch.rand(3000, generator=torch.Generator().manual_seed(1))
    head = fit_head(features, labels, 4, weights=weights, strength=5)
    reference = LogisticRegression(C=1 / (5 * float(features.var(dim=0).mean())), tol=1e-8, max_iter=5000)
    reference.fit(features.double().numpy(), labels.numpy(), sample_weight=weights.numpy())
    expected = reference.predict_proba(features.numpy())
    np.testing.assert_allclose(head.logits(features).softmax(dim=1), expected, atol=0.01)


def test_scale_start_and_half_precision_change_nothing():
    labels = torch.arange(600) % 3
    features = blobs(labels)
    expected = fit_head(features, labels, 3).logits(features).softmax(dim=1)
    misleading = fit_head(features, (labels + 1) % 3, 3)
    for scale, start, dtype in (
        (100, None, torch.float32),
        (1, misleading, torch.float32),
        (1, None, torch.half),
    ):
        head = fit_head((scale * features).to(dtype), labels, 3, start=start)
        torch.testing.assert_close(head.logits(scale * features).softmax(dim=1), expected, atol=0.01, rtol=0)


def test_balanced_weights_keep_a_flood_of_one_class_from_tilting_the_head():
    labels = torch.cat([torch.arange(900) % 3, torch.zeros(9000, dtype=torch.long)])
    truth = torch.arange(3000) % 3

    def worst_recall(labels, weights):
        right = fit_head(blobs(labels), labels, 3, weights=weights).logits(blobs(truth, 1)).argmax(1) == truth
        return min(right[truth == c].float().mean() for c in range(3))

    before = worst_recall(labels[:900], None)
    assert worst_recall(labels, balanced_weights(labels)) > before - 0.03
    assert worst_recall(labels, None) < before - 0.2


@pytest.mark.parametrize("labels", [[0], [1, 1, 1], [0, 2, 0, 2]])
def test_absent_classes_and_tiny_sets_stay_finite(labels):
    labels = torch.tensor(labels)
    logits = fit_head(blobs(labels), labels, 3).logits(blobs(labels))
    assert logits.isfinite().all() and set(logits.argmax(dim=1).tolist()) <= set(labels.tolist())


@pytest.mark.parametrize("row", [0, 1])
def test_a_nan_is_an_error_even_outside_the_sampled_rows(row):
    labels = torch.arange(9000) % 2
    features = blobs(labels)
    features[row, 0] = torch.nan
    with pytest.raises(ValueError, match="finite"):
        fit_head(features, labels, 2)
