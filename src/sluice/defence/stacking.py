"""Combining classifiers into calibrated likelihoods."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.model.head import balanced_weights

_MAX_WRONG = 0.04
_BIAS_PRECISION = 4.0
_STEPS = 15


@dataclass(frozen=True)
class Stack:
    weights: Tensor
    bias: Tensor

    def log_likelihoods(self, scores: Tensor) -> Tensor:
        """(N, classes, members) -> (N, classes): log-probabilities as if all classes were equally common."""
        return (scores @ self.weights + self.bias).log_softmax(1)


def fit_stack(scores: Tensor, labels: Tensor) -> Stack:
    """Fit a temperature for each member and a bias for each class, on scores of images that the members did not see."""
    scores = scores - scores.mean(1, keepdim=True)
    members = scores.shape[2]
    alone = torch.cat(
        [
            _fit(member, labels, 1 / member.std().clamp_min(1e-6).reshape(1), precision=0.01).weights
            for member in scores.split(1, dim=2)
        ]
    )
    # The members mostly agree, so few images tell them apart: stay near their plain average.
    return _fit(scores, labels, alone.clamp_min(1e-6) / members, precision=4.0)


def _fit(scores: Tensor, labels: Tensor, start: Tensor, *, precision: float) -> Stack:
    """Newton steps, between which the share of labels that are simply wrong is estimated and set aside.

    Without that, a few wrong labels among the trusted images would flatten every probability.
    """
    count, classes, members = scores.shape
    scores = scores * start
    # As in Platt scaling: a small set without a single error does not prove that there are none.
    targets = F.one_hot(labels, classes) * (1 - 1 / (count + 2)) + 1 / (count + 2) / classes
    # A weak classifier cannot tell wrong labels from its own errors, and would be made overconfident.
    most_wrong = _MAX_WRONG * float((scores.sum(2).argmax(1) == labels).float().mean()) ** 2 + 1e-6
    balance, wrong = balanced_weights(labels), most_wrong / 4
    stack = Stack(torch.ones(members), torch.zeros(classes))
    for _ in range(_STEPS):
        p = stack.log_likelihoods(scores).exp()
        right = (1 - wrong) * p.gather(1, labels[:, None])
        right = right / (right + wrong / classes)
        wrong = min(most_wrong, float((1 - right).mean()) + 1e-6)
        weight = balance[:, None] * right
        centred = scores - (p[..., None] * scores).sum(1, keepdim=True)
        gradient = torch.einsum("nc,ncm->m", weight * targets, centred) - precision * (stack.weights - 1)
        hessian = ((weight * p)[..., None] * centred).flatten(0, 1).T @ centred.flatten(0, 1)
        step = torch.linalg.solve(hessian + precision * torch.eye(members), gradient)
        pull = (weight * (targets - p)).sum(0) - _BIAS_PRECISION * stack.bias
        shift = 0.5 * pull / ((weight * p * (1 - p)).sum(0) + _BIAS_PRECISION)
        stack = Stack(
            stack.weights + step / max(1.0, float(step.abs().max())), stack.bias + shift.clamp(-1, 1)
        )
    return Stack(stack.weights * start, stack.bias)
