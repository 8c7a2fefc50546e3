"""Tests of a whole batch for perturbations that spoil training."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.defence.inspector import rank_in_class
from sluice.defence.statistics import paired_gain
from sluice.model.head import balanced_weights, fit_head

MIN_IMAGES = 40
_RIDGE = 0.05


def washing_gain(
    raw: Tensor, washed: Tensor, labels: Tensor, trusted: Tensor, trusted_labels: Tensor
) -> tuple[float, float, float]:
    """IDA's paralysis test: train one head on raw images and one on washed, and try both on trusted images.

    Returns the two accuracies and the standard error of their difference, over the classes in `labels`.
    """
    before, after = (_hits(each, labels, trusted, trusted_labels) for each in (raw, washed))
    return float(before.float().mean()), float(after.float().mean()), paired_gain(after, before)[1]


def accuracy_beside_trusted(
    raw: Tensor, labels: Tensor, trusted: Tensor, trusted_labels: Tensor
) -> tuple[float, float]:
    """Return the accuracy of a head trained on raw images, and of one trained on as many trusted ones of each class.

    Each half of the trusted images is tried on heads that did not see it. A class needs two of them.
    """
    classes = int(trusted_labels.max()) + 1
    shared = labels.bincount(minlength=classes).minimum(trusted_labels.bincount() // 2)
    ranks, ours, theirs = rank_in_class(trusted_labels), [], []
    for half in (0, 1):
        inside = ranks % 2 == half
        unseen = trusted[~inside], trusted_labels[~inside]
        drawn = rank_in_class(labels, seed=half) < shared[labels]
        ours.append(_hits(raw[drawn], labels[drawn], *unseen))
        drawn = inside & (ranks // 2 < shared[trusted_labels])
        theirs.append(_hits(trusted[drawn], trusted_labels[drawn], *unseen))
    return float(torch.cat(ours).float().mean()), float(torch.cat(theirs).float().mean())


def _hits(features: Tensor, labels: Tensor, tried: Tensor, truth: Tensor) -> Tensor:
    """Train a head, and return whether it is right about each of the `tried` images that has one of its classes."""
    present, labels = labels.unique(return_inverse=True)
    known = torch.isin(truth, present)
    head = fit_head(features, labels, len(present), weights=balanced_weights(labels))
    return present[head.logits(tried[known]).argmax(1)] == truth[known]


def shortcut_accuracy(statistics: Tensor, labels: Tensor) -> float:
    """How well the denoiser's residual alone tells the labels apart, from 0 for guessing to 1.

    Poisons that make a dataset unlearnable work by giving each class a texture that is easier to learn than the
    pictures. Each image is predicted by a ridge regression on the others.
    """
    present, labels = labels.unique(return_inverse=True)
    design = F.pad((statistics - statistics.mean(0)) / statistics.std(0).clamp_min(1e-6), (0, 1), value=1)
    targets = F.one_hot(labels).float()
    targets -= targets.mean(0)
    gram = design.T @ design + _RIDGE * len(design) * torch.eye(design.shape[1])
    solved = torch.linalg.solve(gram, design.T)
    leverage = (design * solved.T).sum(1, keepdim=True)
    left_out = (design @ (solved @ targets) - leverage * targets) / (1 - leverage)
    accuracy = (balanced_weights(labels) * (left_out.argmax(1) == labels)).mean()
    return float((accuracy * len(present) - 1) / (len(present) - 1))
