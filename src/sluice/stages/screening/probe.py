"""Washing a sample, and the images that the inspector doubts, to see whether that brings it round."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sluice.defence.perturbation import (
    gain_cutoff,
    label_margins,
    tampering,
    washing_gains,
    without_shared_noise,
)
from sluice.defence.posterior import label_posterior
from sluice.defence.records import BatchTest
from sluice.defence.statistics import is_above
from sluice.stages.screening.candidates import Candidates
from sluice.stages.screening.paralysis import paralysis_test, pass_unwashed, shortcut_test

_SAMPLE = 400
_REJECTED_SAMPLE = 200


@dataclass(frozen=True)
class Probe:
    gain: Tensor
    """NaN where washing was not tried."""
    repairable: Tensor
    tampering: Tensor
    """NaN where washing was not tried, and for images that go anyway for their label."""
    tests: tuple[BatchTest, ...]

    @property
    def paralysed(self) -> bool:
        return any(test.result == "alarm" for test in self.tests)


def try_washing(batch: Candidates, scores: Tensor, also: Tensor) -> Probe:
    """`scores` are the inspector's. The images in `also` are tried whatever it thinks of them."""
    calibration, labels, levels = batch.calibration, batch.labels, batch.calibration.levels
    gain, after = torch.full((len(batch),), torch.nan), torch.zeros(len(batch))
    likelihoods = calibration.inspector.stack.log_likelihoods(scores)
    before, cutoff = label_margins(likelihoods, labels), gain_cutoff(calibration.gains)
    rejected = label_posterior(likelihoods, labels, floor=levels.floor, sources=batch.source_groups).removed

    def probe(positions: Tensor) -> Tensor:
        features = batch.gauge.previews(batch.images[positions], levels.strength)
        washed = calibration.washed_stack.log_likelihoods(calibration.inspector.members.scores(features))
        after[positions] = label_margins(washed, labels[positions])
        gain[positions] = washing_gains(before[positions], after[positions])
        return features

    def probe_all(wanted: Tensor) -> None:
        for window in batch.windows():
            probe(window[(wanted & gain.isnan())[window]])

    def usable(positions: Tensor) -> Tensor:
        """A label that is wrong either way says nothing about washing, and makes the heads noisy."""
        return ~(rejected[positions] & (after[positions] < 0)) | (rejected.float().mean() > 0.5)

    order = batch.shuffled(batch.images)
    sample, doubted = order[:_SAMPLE], order[rejected[order]]
    tried = torch.zeros_like(rejected).index_fill_(0, doubted[:_REJECTED_SAMPLE], True)
    shortcut, paralysis = shortcut_test(batch, order), None
    # A small batch is cheap to wash, and all its images then get the tests that need that.
    if len(batch) > _SAMPLE and shortcut.result != "alarm":
        probe_all(tried)
        paralysis = pass_unwashed(batch, sample[usable(sample)])
    if paralysis is None:
        washed = probe(sample)
        paralysis = paralysis_test(batch, sample, washed, usable(sample))
    tests = paralysis, shortcut

    speckles = without_shared_noise(batch.gauge.speckles(batch.images), calibration.speckles)
    speckled = speckles > calibration.speckle_cutoff
    probe_all(tried | also | ((speckled | (before < 0)) & ~rejected))
    signs = tampering(speckles, after - before, calibration).where(~gain.isnan() & ~rejected, torch.nan)
    # Washing brings the inspector round to a few wrong labels too. Rejected images get a second chance only
    # if it does so more often than that.
    if is_above(int((gain[tried] > cutoff).sum()), int(tried.sum()), min(0.5, levels.repaired_by_chance)):
        probe_all(rejected)
        return Probe(gain, gain > cutoff, signs, tests)
    return Probe(gain, (gain > cutoff) & ~rejected, signs, tests)
