"""The inspector: which class an image shows, judged from trusted images.

It joins a linear head, which is the papers' inspector, with kernel ridge regression, which follows the classes'
shapes more closely. For one batch it can add a third member that also learns from the batch itself.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.defence.stacking import Stack, fit_stack
from sluice.model.device import products
from sluice.model.head import Head, balanced_weights, fit_head

FOLDS = 5
_MAX_SUPPORT = 5000
_LANDMARKS = 1024
_RIDGE = 0.1
_WORTH_A_REFIT = 0.1  # of the trusted images; a smaller batch has little to teach
_FEWEST_FOR_DRIFT = 20
_DRIFT = 0.003  # of the features' variance; less changes no verdict


@dataclass(frozen=True)
class Members:
    """The head and the kernel machine, which is a weighted sum over its `support` of trusted images."""

    mean: Tensor
    scale: Tensor
    head: Head
    support: Tensor
    coefficients: Tensor

    def normalised(self, features: Tensor) -> Tensor:
        return F.normalize((features - self.mean) / self.scale)

    def scores(self, features: Tensor) -> Tensor:
        """(N, width) -> (N, classes, 2)."""
        kernel = [
            _kernel(self.normalised(part), self.support) @ self.coefficients for part in features.split(512)
        ]
        return torch.stack([self.head.logits(features), torch.cat(kernel)], dim=2)


@dataclass(frozen=True)
class Inspector:
    """`labels` and `unseen`, the scores from folds that did not see an image, go with the support's first rows."""

    members: Members
    labels: Tensor
    unseen: Tensor
    stack: Stack
    centres: Tensor

    def drift(self, features: Tensor, likelihoods: Tensor) -> Tensor | None:
        """Return the shift from the trusted features that all classes share, if any. Labels play no part in it.

        It is estimated from two sets of classes, and counts as far as they agree.
        """
        seen = likelihoods.argmax(1)
        ranks = seen.bincount().argsort(descending=True, stable=True).argsort()
        halves = ranks[seen] % 2 == 0, ranks[seen] % 2 == 1
        if min(int(half.sum()) for half in halves) < _FEWEST_FOR_DRIFT:
            return None
        residuals = features - likelihoods.exp() @ self.centres
        first, second = (residuals[half].mean(0) / self.members.scale for half in halves)
        shared, shift = (first * second).mean(), (first + second) / 2
        return shift * (shared / shift.square().mean()) * self.members.scale if shared > _DRIFT else None

    def refitted(
        self, features: Tensor, scores: Tensor, labels: Tensor, wrong: Tensor, order: Tensor
    ) -> Tensor:
        """Return log-likelihoods that also draw on the other images given, as far as their labels are not `wrong`.

        Each image is left out of its own judgement, and the result is calibrated on trusted images alone.
        Landmarks come first in the shuffle `order`, so one image more or fewer does not draw them all anew.
        """
        known = len(self.labels)
        if len(features) < _WORTH_A_REFIT * known:
            return self.stack.log_likelihoods(scores)
        points = torch.cat([self.members.support[:known], self.members.normalised(features)])
        # A doubted label teaches nothing. Putting our own guess in its place would only make us surer of it.
        classes = scores.shape[1]
        targets = F.one_hot(torch.cat([self.labels, labels]), classes).float()
        targets[known:].lerp_(torch.tensor(1 / classes), wrong[:, None])
        trusted = min(known, _LANDMARKS * known // len(points))
        landmarks = torch.cat([torch.arange(trusted), known + order[: _LANDMARKS - trusted]])
        third = _left_out(points, targets, points[landmarks])[..., None]
        stack = fit_stack(torch.cat([self.unseen, third[:known]], dim=2), self.labels)
        return stack.log_likelihoods(torch.cat([scores, third[known:]], dim=2))


def spread_over_classes(labels: Tensor, limit: int, seed: int = 0) -> Tensor:
    """Return the positions of up to `limit` images at random, with as even a share for each class as there is."""
    return rank_in_class(labels, seed).argsort(stable=True)[:limit]


def rank_in_class(labels: Tensor, seed: int = 0) -> Tensor:
    """Number the images of each class from 0, at random."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    order = order[labels[order].argsort(stable=True)]
    ranks = torch.arange(len(labels)) - torch.searchsorted(labels[order], labels[order])
    return torch.empty_like(ranks).scatter_(0, order, ranks)


@dataclass(frozen=True)
class CrossValidated:
    """An inspector, with what is needed to judge any version of a trusted image as one that it has not seen."""

    inspector: Inspector
    support: Tensor
    unseen: Tensor
    fold: Tensor
    without_fold: list[Members]

    def scores(self, positions: Tensor, features: Tensor) -> Tensor:
        return _unseen_scores(self.without_fold, self.fold[positions], features)


def fit_inspector(
    features: Tensor, labels: Tensor, classes: int, worn: tuple[Tensor, Tensor] | None = None
) -> CrossValidated:
    """`worn` holds positions of trusted images, and the features of degraded copies, for the kernel machine."""
    mean, scale = features.mean(0), features.std(0)
    scale = scale + 0.1 * scale.mean() + 1e-6  # a feature that hardly varies is not made to count
    support, fold = spread_over_classes(labels, _MAX_SUPPORT), rank_in_class(labels) % FOLDS
    copied, copies = worn or (support[:0], features[:0])
    origin = torch.cat([support, copied])
    points = F.normalize((torch.cat([features[support], copies]) - mean) / scale)
    gram = _kernel(points, points)

    def fit(seen: Tensor, start: Head | None) -> Members:
        weights = balanced_weights(labels[seen])
        head = fit_head(features[seen], labels[seen], classes, weights=weights, start=start)
        used = seen[origin].nonzero()[:, 0]
        system, own = gram[used[:, None], used], labels[origin[used]]
        system.diagonal().add_(_RIDGE / balanced_weights(own))
        solved = torch.cholesky_solve(F.one_hot(own, classes) - 1 / classes, torch.linalg.cholesky(system))
        return Members(mean, scale, head, points[used], solved)

    members = fit(torch.ones_like(labels, dtype=torch.bool), None)
    without_fold = [fit(fold != left_out, members.head) for left_out in range(FOLDS)]
    unseen = _unseen_scores(without_fold, fold, features)
    centres = (
        torch.zeros(classes, features.shape[1]).index_add_(0, labels, features) / labels.bincount()[:, None]
    )
    inspector = Inspector(members, labels[support], unseen[support], fit_stack(unseen, labels), centres)
    return CrossValidated(inspector, support, unseen, fold, without_fold)


def _unseen_scores(without_fold: list[Members], fold: Tensor, features: Tensor) -> Tensor:
    scores = torch.empty(len(features), len(without_fold[0].head.bias), 2)
    for left_out, members in enumerate(without_fold):
        scores[fold == left_out] = members.scores(features[fold == left_out])
    return scores


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    return products(a, b).sub_(1).exp_()


def _left_out(points: Tensor, targets: Tensor, landmarks: Tensor) -> Tensor:
    """Return each point's prediction by kernel ridge regression on all others, through a few landmarks."""
    values, vectors = torch.linalg.eigh(_kernel(landmarks, landmarks))
    basis = (vectors / values.clamp_min(1e-3).sqrt()).T.contiguous()
    weights = (targets @ (targets.sum(0) + 1).rsqrt())[:, None]
    roots = (weights / weights.mean()).sqrt()
    design = torch.cat([products(_kernel(part, landmarks), basis) for part in points.split(2048)]).mul_(roots)
    targets = (targets - 1 / targets.shape[1]) * roots
    factor = torch.linalg.cholesky(design.T @ design + _RIDGE * torch.eye(len(landmarks)))
    solution = torch.cholesky_solve(design.T @ targets, factor)
    leverage = torch.cat(
        [
            torch.linalg.solve_triangular(factor, part.T, upper=False).square_().sum(0)
            for part in design.split(2048)
        ]
    )[:, None]
    return (design @ solution - leverage * targets) / ((1 - leverage).clamp_min(1e-3) * roots)
