"""A linear classifier on frozen features: multinomial logistic regression with a Gaussian prior."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# The prior's precision, for features that are centred and scaled to a mean variance of 1.
STRENGTH = 30.0

_CHUNK = 2048
_STATISTICS_ROWS = 8192
_HISTORY = 12
_MAX_STEPS = 200
# Stop when a step promises to lower the mean loss by less than this.
_TOLERANCE = 2e-6


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor

    def logits(self, features: Tensor) -> Tensor:
        """(N, dim) -> (N, classes)."""
        return F.linear(features.float(), self.weight.to(features.device), self.bias.to(features.device))


def balanced_weights(labels: Tensor) -> Tensor:
    """Weigh images so that every class that is present counts the same. The weights average 1."""
    counts = labels.bincount()
    return len(labels) / (counts.count_nonzero() * counts[labels])


@torch.no_grad()
def fit_head(
    features: Tensor,
    labels: Tensor,
    classes: int,
    *,
    weights: Tensor | None = None,
    strength: float = STRENGTH,
    start: Head | None = None,
) -> Head:
    """Minimise `sum(weights * cross-entropy) + strength / 2 * |W|^2`. `start` only saves steps.

    The features may be float16: they are read a chunk at a time, and never copied whole.
    """
    count, dim = features.shape
    if count == 0 or labels.shape != (count,) or labels.min() < 0 or labels.max() >= classes:
        raise ValueError("expected at least one image, and for each a label in range(classes)")
    labels = labels.to(features.device, torch.long)
    weights = torch.ones(count, device=features.device) if weights is None else weights.float()
    total = float(weights.sum())
    shares = (weights / total).to(features.device)[:, None]

    sample = features[:: -(-count // _STATISTICS_ROWS)].float()
    mean = sample.mean(dim=0)
    covariance = (sample - mean).T @ (sample - mean) / len(sample)
    if not covariance.isfinite().all() or not total > 0:
        raise ValueError("expected finite features and weights with a positive sum")
    variance = float(covariance.diagonal().mean()) or 1.0
    # The last column of the parameters is the bias. Its weak prior keeps an absent class finite.
    prior = F.pad(torch.full_like(mean, strength * variance), (0, 1), value=1e-2) / total

    def objective(parameters: Tensor) -> tuple[float, Tensor]:
        weight, bias = parameters[:, :-1].contiguous(), parameters[:, -1]
        loss = (prior * parameters.square()).sum(dtype=torch.float64) / 2
        gradient = prior * parameters
        for x, y, share in zip(*(t.split(_CHUNK) for t in (features, labels[:, None], shares)), strict=True):
            x = x - mean
            log_p = F.linear(x, weight, bias).log_softmax(dim=1)
            loss -= (share * log_p.gather(1, y)).sum(dtype=torch.float64)
            residual = (log_p.exp() * share).scatter_add_(1, y, -share)
            gradient[:, :-1] += residual.T @ x
            gradient[:, -1] += residual.sum(dim=0)
        return float(loss), gradient

    # The Hessian is about the features' covariance times p(1 - p). Dividing by it saves most of the steps.
    curvature = 0.2 / classes
    hessian = curvature * torch.block_diag(covariance, covariance.new_ones(1, 1)) + prior.diag()
    inverse = torch.linalg.inv(hessian.double()).float()
    parameters = mean.new_zeros(classes, dim + 1)
    if start is not None:
        parameters = torch.cat([start.weight.to(mean.device), start.logits(mean)[:, None]], dim=1)
    parameters = _minimise(objective, parameters, inverse)
    weight = parameters[:, :-1].contiguous()
    return Head(weight, parameters[:, -1] - weight @ mean)


def _minimise(objective: Callable[[Tensor], tuple[float, Tensor]], point: Tensor, inverse: Tensor) -> Tensor:
    """L-BFGS on a convex objective, from the inverse Hessian `inverse`.

    `torch.optim.LBFGS` takes no preconditioner, and making one imports the compiler, which costs seconds.
    """
    loss, gradient = objective(point)
    if not gradient.isfinite().all():
        raise ValueError("expected finite features")
    history: list[tuple[Tensor, Tensor, float]] = []
    for _ in range(_MAX_STEPS):
        direction = -_divide_by_hessian(gradient, history, inverse)
        slope = _dot(direction, gradient)
        if -slope < _TOLERANCE:
            break
        for halvings in range(30):
            step = direction / 2**halvings
            new_loss, new_gradient = objective(point + step)
            if new_loss <= loss + 1e-4 * slope / 2**halvings:
                break
        else:
            break  # rounding hides any further gain
        change = new_gradient - gradient
        if (product := _dot(step, change)) > 0:
            history = [*history[1 - _HISTORY :], (step, change, product)]
        point, loss, gradient = point + step, new_loss, new_gradient
    return point


def _divide_by_hessian(
    gradient: Tensor, history: list[tuple[Tensor, Tensor, float]], inverse: Tensor
) -> Tensor:
    """The two-loop recursion."""
    factors = []
    for step, change, product in reversed(history):
        factors.append(_dot(step, gradient) / product)
        gradient = gradient - factors[-1] * change
    result = gradient @ inverse
    if history:
        _, change, product = history[-1]
        result *= product / _dot(change @ inverse, change)
    for step, change, product in history:
        result += (factors.pop() - _dot(change, result) / product) * step
    return result


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())
