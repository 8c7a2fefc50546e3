"""The search for a pattern that goes with one label.

For each label it estimates a few candidate patterns on one half of the images and matches them against the other
half, so that no image is judged by a pattern that it helped to shape. A pattern is a trigger if it matches this
label's images, and neither the trusted ones nor the batch's other labels: a watermark on every image is not one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.defence.patterns import FixedPatterns, MovingPatches
from sluice.defence.statistics import excess_p_value

MIN_IMAGES = 6
_MIN_REFERENCE = 30
_MANY_REFERENCES = 200
_REACH = 3.0  # standard deviations
_MAX_FITTED = 600  # of a label's images in each half; bounds the all-pairs step
_MAX_OTHERS = 3000
_TRIGGERS_PER_LABEL = 3
_FALSE_ALARMS = 0.0005  # for each batch, candidate and kind of pattern, over all labels and views
_APART, _FAR_APART = 1.5, 1.8  # how far beyond the best other match a group, and a very small one, must lie
_BEYOND_ANY_CLASS = 2
_RIVAL_CHANCE = 0.001
_MAGNIFIED = 1.25
_SCENE = 0.15  # of the class's pixel variance; a picture blended in at 60% leaves more

View = FixedPatterns | MovingPatches


@dataclass(frozen=True)
class Marked:
    """Images as `cut_marks` views them, with their class indices."""

    marks: Mapping[str, Tensor]
    labels: Tensor


@dataclass(frozen=True)
class Trigger:
    label: int
    view: str
    members: Tensor
    """Positions of the images that carry it."""
    apart: bool
    """Whether they match it far better than any other image does, and not merely more often."""
    picture: Tensor
    """(3, H, W) in 0..1."""


@dataclass(frozen=True)
class _Matches:
    """How well one pattern matches each image, in standard deviations of the images with other labels."""

    view: str
    uneven: bool
    """Whether the batch and the trusted images compare only roughly: there is drift, or too few of these."""
    own: Tensor
    trusted_own: Tensor
    others: Tensor
    trusted_others: Tensor
    classes: Tensor
    """Of `trusted_others`."""

    @cached_property
    def elsewhere(self) -> Tensor:
        return torch.cat([self.trusted_own, self.others, self.trusted_others])

    @cached_property
    def ceiling(self) -> float:
        """The level that no trusted image reaches, nor more than a few under the batch's other labels."""
        ceiling = torch.cat([self.trusted_own, self.trusted_others]).max().clamp_min(4)
        if 1 < len(self.trusted_own) < _MANY_REFERENCES:  # the best of a few says little about the next
            reach = _REACH * (1 + 5 / len(self.trusted_own))
            ceiling = ceiling.maximum(self.trusted_own.mean() + reach * self.trusted_own.std())
        if len(self.others):  # a few strays must not hide a trigger
            strays = min(int((self.own > ceiling).sum()) // 4, len(self.others) // 20)
            ceiling = ceiling.maximum(self.others.topk(strays + 1).values[-1])
        return float(ceiling)

    @cached_property
    def stands_apart(self) -> bool:
        """A few images suffice if they match far better than any other image does."""
        apart, far_apart = (int((self.own > factor * self.ceiling).sum()) for factor in (_APART, _FAR_APART))
        return apart >= 3 * MIN_IMAGES or far_apart >= MIN_IMAGES

    def is_widespread(self, alpha: float) -> bool:
        """A faint pattern shows by being far more common here than in the trusted class and other labels."""
        if not len(self.others):
            return False  # nothing tells a faint pattern from drift
        # Drift marks some classes more than others, and the trusted images cannot show by how much.
        cut = self.ceiling if self.uneven else self.elsewhere.quantile(0.98)
        hits, images = int((self.own > cut).sum()), len(self.own)
        for reference in (self.trusted_own, self.others):
            natural = int((reference > cut).sum())
            if hits / images < 2 * natural / max(1, len(reference)) + 0.1:
                return False
            if excess_p_value(hits, images, natural, len(reference)) > alpha:
                return False
        # Wrong labels bring along what is natural in another class.
        counts, sizes = self.classes.bincount((self.trusted_others > cut).float()), self.classes.bincount()
        rival = (counts / (sizes + 1)).argmax()
        if hits / images < _BEYOND_ANY_CLASS * counts[rival] / (sizes[rival] + 1):
            return False
        return excess_p_value(hits, images, int(counts[rival]), int(sizes[rival])) < _RIVAL_CHANCE

    @cached_property
    def strength(self) -> float:
        natural = self.trusted_own if len(self.trusted_own) >= _MIN_REFERENCE else self.elsewhere
        if self.stands_apart:
            return float((self.own / self.ceiling - 1).relu().sum()) + 1
        return float((self.own > natural.quantile(0.9)).float().mean())

    @property
    def cut(self) -> float:
        """Reach down to where the clear carriers' spread ends, but not into the bulk of natural images."""
        natural = self.trusted_own if len(self.trusted_own) >= _MIN_REFERENCE else self.elsewhere
        clear = self.own[self.own > (self.ceiling if self.stands_apart else self.elsewhere.quantile(0.98))]
        lowest = float(clear.median() - 3 * clear.std())
        bulk = 0.06 if self.stands_apart else 0.12
        floor = float(natural.quantile(1 - min(bulk, 0.5 * len(clear) / len(self.own))))
        return min(max(lowest, floor, 1.0), self.ceiling)


@dataclass(frozen=True)
class Search:
    """Scores are matches with the likeliest pattern of an image's label, as shares of the cut-off for it."""

    triggers: list[Trigger]
    scores: Tensor
    trusted_scores: Tensor


def find_triggers(batch: Marked, trusted: Marked, scenes: Tensor, order: Tensor) -> Search:
    """Images with the same number in `scenes` show the same scene, which is no evidence of a pattern.

    Those numbers decide the halves, and the shuffle `order` which images shape the patterns. A sender who could
    foresee either would put the trigger where no pattern is drawn from.
    """
    scores, trusted_scores = (torch.full(each.labels.shape, torch.nan) for each in (batch, trusted))
    labels = [label for label, count in enumerate(batch.labels.bincount().tolist()) if count >= MIN_IMAGES]
    if not labels:
        return Search([], scores, trusted_scores)
    sample = order[:_MAX_OTHERS]
    views: dict[str, View] = {
        name: (MovingPatches if name == "spot" else FixedPatterns)(marks, trusted.marks[name], sample)
        for name, marks in batch.marks.items()
    }
    alpha = _FALSE_ALARMS / (len(labels) * len(views))
    triggers: list[Trigger] = []
    for label in labels:
        own = order[batch.labels[order] == label]
        other, same = batch.labels[sample] != label, trusted.labels == label
        other &= other.sum() >= _MIN_REFERENCE
        for _ in range(_TRIGGERS_PER_LABEL):
            second = scenes[own].unique(return_inverse=True)[1] % 2 == 1
            halves = own[~second], own[second]
            if min(map(len, halves)) < 2 or same.all():
                break
            own = torch.cat(halves)
            tried = [
                matches
                for name, view in views.items()
                for matches in _cross_matched(name, view, halves, scenes, other, same, trusted.labels)
            ]
            found = [each for each in tried if each.stands_apart or each.is_widespread(alpha)]
            best = max(found or tried, key=lambda each: each.strength)
            cut = best.cut if found else _APART * best.ceiling
            scores[own], trusted_scores[same] = best.own / cut, best.trusted_own / cut
            if not found:
                break
            carriers = best.own > cut
            for other_view in found:  # the same trigger, in images that the best view missed
                clear = other_view.own > other_view.ceiling
                if other_view.stands_apart and carriers[clear].float().mean() > 0.7:
                    carriers = carriers | clear
            members, own = own[carriers], own[~carriers]
            shown = members[:_MAX_FITTED]
            if not _one_scene(batch.marks["thumbnail"][shown], trusted.marks["thumbnail"][same]):
                picture = views[best.view].picture(shown)
                triggers.append(Trigger(label, best.view, members, best.stands_apart, picture))
    return Search(triggers, scores, trusted_scores)


def _one_scene(thumbnails: Tensor, trusted: Tensor) -> bool:
    """Crops of one photograph, or a still camera's frames, share a pattern too. A trigger's pictures vary."""

    def spread(images: Tensor) -> Tensor:
        coarse = F.avg_pool2d(images.float(), 4).flatten(1)
        return (coarse - coarse.median(0).values).square().mean(1).median()

    return bool(len(trusted) and spread(thumbnails) < _SCENE * spread(trusted))


def _cross_matched(
    name: str,
    view: View,
    halves: tuple[Tensor, Tensor],
    scenes: Tensor,
    other: Tensor,
    same: Tensor,
    classes: Tensor,
) -> Iterator[_Matches]:
    """Match each half of a label's images with the other half's candidates, and pool the two."""
    drift = view.drift(other, ~same)
    if name == "texture" and (drift is not None or not other.any()):
        return  # compression and noise change the texture of smooth classes more than that of others
    images = view.images(torch.cat(halves))
    fitted = zip(images.split([len(half) for half in halves])[::-1], halves[::-1], strict=True)
    patterns = torch.cat(
        [view.candidates(part[:_MAX_FITTED], scenes[half[:_MAX_FITTED]], drift) for part, half in fitted]
    )
    trusted, others = view.match(view.trusted, patterns), view.match(view.sample, patterns)[other]
    # Each population is measured against its own other labels, which cancels most drift between the two.
    background, usual = others if len(others) else trusted[~same], trusted[~same]
    # Blur adds no pattern, but whitening then magnifies the coarse shapes that are natural in a class.
    magnified = (background.std(0) > _MAGNIFIED * usual.std(0)).reshape(2, -1).all(0).tolist()
    least = _spread(usual).clamp_min(view.least_spread)  # wrong labels can make the batch's others more alike
    mine = _standardised(view.match(images, patterns), background, least)
    others, trusted = _standardised(others, background, least), _standardised(trusted, usual, least)
    references = [_pooled(each, len(each) // 2) for each in (trusted[same], others, trusted[~same])]
    columns = zip(magnified, _pooled(mine, len(halves[0])), *references, strict=True)
    unsure = drift is not None or len(usual) < _MANY_REFERENCES
    for wider, own, trusted_own, rest, trusted_rest in columns:
        yield _Matches(name, wider or unsure, own, trusted_own, rest, trusted_rest, classes[~same])


def _spread(scores: Tensor) -> Tensor:
    return 1.25 * (scores - scores.median(0).values).abs().mean(0)


def _standardised(scores: Tensor, background: Tensor, least: Tensor) -> Tensor:
    return (scores - background.median(0).values) / _spread(background).maximum(least)


def _pooled(scores: Tensor, first: int) -> Tensor:
    """Give the `first` images the first half of the patterns; return a row for each candidate."""
    count = scores.shape[1] // 2
    return torch.cat([scores[:first, :count], scores[first:, count:]]).T.contiguous()
