"""The probability that each label is wrong.

This is the papers' idea, that an image is judged with its neighbours, with the evidence weighed. The inspector says
what each image looks like. The batch says how often labels are wrong, in which stretch of its order, from which
source and under which label, and what such images really show. Each image is left out of those estimates when it is
judged itself, so that a doubt cannot confirm itself.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.defence.statistics import require_finite

# Keeping a wrong label counts twice as much as removing a good image.
REMOVE_ABOVE = 1 / 3

_OFFSETS = torch.tensor(
    [-8, -6, -4, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 6, 8]
)  # to the log-odds of a wrong label
_NO_OFFSET = (_OFFSETS == 0).float()
_RATES = torch.linspace(-9, 6, 61)
_BLOCK = 10  # images in a row that share a state
_SWITCH = 0.002
_SWEEPS = 4
_MOST_SOFTENING = 0.4  # for each unit of the inspector's error rate
_LOWEST_RATE, _HIGHEST_FLOOR = 1e-4, 0.02


@dataclass(frozen=True)
class Posterior:
    wrong: Tensor
    """(N,) the probability of a wrong label, by the batch's own evidence."""
    doubt: Tensor
    """(N,) the same, but never lower than in a clean batch: a good neighbourhood buys no pass."""
    likeliest: Tensor
    """(N,) the class that each image shows if its label is wrong."""

    @property
    def removed(self) -> Tensor:
        return self.doubt > REMOVE_ABOVE


def label_posterior(
    log_likelihoods: Tensor, labels: Tensor, *, floor: float, sources: Tensor | None = None
) -> Posterior:
    """Weigh (N, classes) `log_likelihoods` against the given `labels`, which are in batch order."""
    if not len(labels):
        return Posterior(torch.empty(0), torch.empty(0), labels)
    likelihoods = require_finite("inspector's prediction", log_likelihoods).clamp_min(-30).exp()
    own = likelihoods.gather(1, labels[:, None])[:, 0]
    others = likelihoods.scatter_(1, labels[:, None], 0)
    blind = (others.sum(1) / (others.shape[1] - 1) / own).log()
    groupings = [labels] if sources is None else [sources, labels]
    evidence, shown = blind, F.normalize(others, p=1)
    offsets = torch.zeros(len(groupings) + 1, len(labels))
    for _ in range(_SWEEPS):
        overall = _overall_rate(evidence, offsets.sum(0))
        offsets[0] = _by_order(evidence, overall + offsets[1:].sum(0))
        for index, groups in enumerate(groupings, start=1):
            offsets[index] = _by_group(evidence, overall + offsets.sum(0) - offsets[index], groups)
        prior = overall + offsets.sum(0)
        mixed = others * _confusions(
            shown * (prior + evidence).sigmoid()[:, None], labels, others, own, prior
        )
        evidence, shown = (mixed.sum(1) / own).log().clamp_min(-60), F.normalize(mixed, p=1, eps=1e-30)
    wrong = require_finite("label posterior", (prior + evidence).sigmoid())
    doubt = wrong.maximum((blind + torch.tensor(floor).logit()).sigmoid())
    return Posterior(wrong, doubt, shown.scatter_(1, labels[:, None], -1).argmax(1))


def tempered(log_likelihoods: Tensor, labels: Tensor, accuracy: float) -> Tensor:
    """Soften a weak inspector's likelihoods if that explains the labels better than more wrong ones would.

    A strong inspector is hardly softened, or labels that are wrong but plausible would excuse themselves.
    """
    if not len(labels):
        return log_likelihoods
    rates = _RATES.sigmoid()[:, None]

    def explained(factor: float) -> float:
        own = (log_likelihoods * factor).softmax(1).gather(1, labels[:, None])[:, 0]
        other = (1 - own) / (log_likelihoods.shape[1] - 1)
        return max(float(own.lerp(other, rate).add_(1e-30).log_().sum()) for rate in rates[::2])

    factors = np.linspace(1, 1 - _MOST_SOFTENING * (1 - accuracy), 4).tolist()
    return (log_likelihoods * max(factors, key=explained)).log_softmax(1)


def calibrate_floor(log_likelihoods: Tensor, *, false_alarms: float) -> float:
    """Return the highest assumed rate of wrong labels at which at most `false_alarms` of good images would go.

    The share is what the calibrated probabilities expect, so wrong labels among the trusted images do not count.
    """
    p = log_likelihoods.exp()
    odds = (1 - p) / (p.shape[1] - 1) / p.clamp_min(1e-30)
    for floor in np.geomspace(_HIGHEST_FLOOR, _LOWEST_RATE, 24):
        if (p * (odds * floor / (1 - floor) > REMOVE_ABOVE / (1 - REMOVE_ABOVE))).sum(
            1
        ).mean() <= false_alarms:
            break
    return float(floor)


def _fit(evidence: Tensor, prior: Tensor) -> Tensor:
    """The log-likelihood of an image under prior log-odds of a wrong label, up to a constant."""
    return F.softplus(prior + evidence) - F.softplus(prior)


def _overall_rate(evidence: Tensor, offsets: Tensor) -> Tensor:
    # The prior leans to a clean batch, by the weight of a few images.
    fits = torch.stack([_fit(evidence, offsets + rate).sum() for rate in _RATES])
    return (fits + 0.3 * F.logsigmoid(_RATES) + 2 * F.logsigmoid(-_RATES)).softmax(0) @ _RATES


def _expected_offset(log_weights: Tensor, prior: Tensor) -> Tensor:
    rate = (log_weights.softmax(1) * (prior[:, None] + _OFFSETS).sigmoid()).sum(1)
    return rate.logit(1e-5) - prior


def _pooled(evidence: Tensor, prior: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return how well each offset fits each image, and each group."""
    fits = _fit(evidence[:, None], prior[:, None] + _OFFSETS)
    return fits, torch.zeros(int(groups.max()) + 1, len(_OFFSETS)).index_add_(0, groups, fits)


def _by_group(evidence: Tensor, prior: Tensor, groups: Tensor) -> Tensor:
    """Give each group an offset, from a distribution of offsets that is learnt from all groups."""
    groups = groups.unique(return_inverse=True)[1]
    fits, totals = _pooled(evidence, prior, groups)
    assumed = 3 * _NO_OFFSET + 0.02
    common = assumed
    for _ in range(10):
        common = (totals + common.log()).softmax(1).sum(0) + assumed
    return _expected_offset((totals + common.log())[groups] - fits, prior)


def _by_order(evidence: Tensor, prior: Tensor) -> Tensor:
    """A hidden Markov model over offsets: SPIA, with the parts' borders found from the data."""
    blocks = torch.arange(len(evidence)) // _BLOCK
    fits, totals = _pooled(evidence, prior, blocks)
    emissions = totals.double().softmax(1).numpy() + 1e-300
    fresh = F.normalize(_NO_OFFSET + 0.05, p=1, dim=0).double().numpy()
    before, after = np.empty_like(emissions), np.empty_like(emissions)
    state, rest = fresh, np.ones_like(fresh)
    for forward, backward in zip(range(len(emissions)), reversed(range(len(emissions))), strict=True):
        before[forward], after[backward] = state, rest
        state, rest = state * emissions[forward], rest * emissions[backward]
        state = state * ((1 - _SWITCH) / state.sum()) + _SWITCH * fresh
        rest = rest * ((1 - _SWITCH) / (rest @ fresh)) + _SWITCH
    around = torch.from_numpy(np.log(before * after)).float()
    return _expected_offset((around + totals)[blocks] - fits, prior)


def _confusions(wrongly: Tensor, labels: Tensor, others: Tensor, own: Tensor, prior: Tensor) -> Tensor:
    """Return, for each image, what the other wrongly labelled images under its label show.

    The counts are shrunk toward those under all labels, by as much as predicts the batch best.
    """
    classes = wrongly.shape[1]
    counts = torch.zeros(classes, classes).index_add_(0, labels, wrongly)
    common = F.normalize((counts.sum(0) + 5).repeat(classes, 1).fill_diagonal_(0), p=1)[labels]
    counts = (counts[labels] - wrongly).clamp_min_(0)
    seen, expected, total = (counts * others).sum(1), (common * others).sum(1), counts.sum(1)
    weight = max(
        (3.0, 10.0, 30.0, 100.0, 1000.0),
        key=lambda w: float(_fit(((seen + w * expected) / (total + w) / own).log(), prior).sum()),
    )
    return counts.add_(common, alpha=weight).div_((total + weight)[:, None])
