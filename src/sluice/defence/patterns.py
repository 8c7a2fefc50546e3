"""Estimating a pattern from images that may share one, and matching it against others.

Whitened with the trusted images' spectrum, natural images are nearly orthogonal, and images that share a pattern
are not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.defence.tensors import dct_matrix, opponent_colours
from sluice.model.device import products

_NEIGHBOURS = 3
_DRIFT = 0.005  # squared length of the mean of unit vectors, beyond what chance gives
_DRIFT_IN_ONE = 0.1  # in standard deviations


class FixedPatterns:
    """A view in which a trigger stays in its place. `sample` are the batch's images that stand for it."""

    least_spread = 1e-3

    def __init__(self, marks: Tensor, trusted: Tensor, sample: Tensor) -> None:
        self._marks, self._basis = marks, dct_matrix(marks.shape[-1])
        self._rows = torch.kron(opponent_colours(), self._basis)
        reference = self._spectra(trusted)
        # The floor is a byte's rounding error: frequencies that trusted images lack must not be blown up.
        mean, self._spread = reference.mean(0), reference.std(0, correction=0).clamp_min(0.5)
        # The mean's own sampling error would be a pattern that the whole batch shares and trusted images lack.
        self._mean = mean * (mean.abs() > 4 * self._spread / len(reference) ** 0.5)
        self.trusted = self._whitened(reference)
        self.sample = self.images(sample)

    def images(self, positions: Tensor) -> Tensor:
        """Return some of the batch's images, whitened. They take four times the memory of their marks."""
        return torch.cat([self._whitened(self._spectra(self._marks[part])) for part in positions.split(256)])

    def _whitened(self, spectra: Tensor) -> Tensor:
        return F.normalize(spectra.sub_(self._mean).div_(self._spread), out=spectra)

    def _spectra(self, marks: Tensor) -> Tensor:
        return (self._rows @ (marks.float() @ self._basis.T).flatten(1, 2)).flatten(1)

    def drift(self, other: Tensor, trusted_other: Tensor) -> Tensor | None:
        """Return the direction in which the sample's images with other labels differ from trusted ones, if any."""
        if not other.any():
            return None
        shared = other / other.sum() @ self.sample - trusted_other / trusted_other.sum() @ self.trusted
        chance = float(1 / other.sum() + 1 / trusted_other.sum())
        everywhere = shared.square().sum() > 1.5 * chance + _DRIFT
        in_one_frequency = shared.abs().max() * len(shared) ** 0.5 > 6 * chance**0.5 + _DRIFT_IN_ONE
        return F.normalize(shared, dim=0) if everywhere or in_one_frequency else None

    def candidates(self, images: Tensor, scenes: Tensor, drift: Tensor | None) -> Tensor:
        """Return the patterns that a few of the images share, that many do, and that all do."""
        if drift is not None:
            images = images.addr(images @ drift, drift, alpha=-1)
        similar = products(images, images).masked_fill_(scenes[:, None] == scenes, 0)
        nearest = similar.topk(min(_NEIGHBOURS, len(images) - 1))
        seed = nearest.values.mean(1).argmax()
        few = torch.zeros(len(images)).index_fill_(0, nearest.indices[seed, :2], 1)
        few[seed] = 1
        groups = [_grown(similar, start) @ images for start in (few, torch.ones(len(images)))]
        mean = images.mean(0)
        wave = mean * (mean.abs() >= 0.5 * mean.abs().max())  # a few frequencies; the rest is noise
        patterns = torch.stack([*groups, mean, wave])
        return F.normalize(patterns if drift is None else patterns.addr(patterns @ drift, drift, alpha=-1))

    def match(self, images: Tensor, patterns: Tensor) -> Tensor:
        return images @ patterns.T

    def picture(self, members: Tensor) -> Tensor:
        side = len(self._basis)
        pattern = self._rows.T @ self.images(members).mean(0).reshape(-1, side) @ self._basis
        return pattern.reshape(3, side, side) / (2 * pattern.abs().max().clamp_min(1e-9)) + 0.5


def _grown(similar: Tensor, members: Tensor) -> Tensor:
    """Move a group toward the images that match its mean at least half as well as its members do."""
    for _ in range(3):
        match = similar @ members / (members.sum() - members).clamp_min(1)
        grown = (match > 0.5 * match[members > 0].mean().clamp_min(0)).float()
        if grown.sum() < 2:
            break
        members = grown
    return members


class MovingPatches:
    """The view in which a patch may be anywhere. It is matched by 3 x 3 of its pixels, a pixel either way."""

    least_spread = 0.5  # natural details repeat too, but not with the contrast of a patch

    def __init__(self, marks: Tensor, trusted: Tensor, sample: Tensor) -> None:
        self._batch, self.trusted = (
            F.unfold(each.float(), 3).transpose(1, 2).contiguous() for each in (marks, trusted)
        )
        self.sample = self.images(sample)

    def images(self, positions: Tensor) -> Tensor:
        return self._batch[positions]

    def drift(self, other: Tensor, trusted_other: Tensor) -> None:
        """A patch is matched by its pixels, which drift does not bring together."""

    def candidates(self, images: Tensor, scenes: Tensor, drift: Tensor | None) -> Tensor:
        centres = images[:, images.shape[1] // 2]
        matches = self.match(images, centres).masked_fill_(scenes[:, None] == scenes, 0)
        return centres[matches.topk(min(_NEIGHBOURS, len(images) - 1), dim=0).values.mean(0).argmax()][None]

    def match(self, images: Tensor, patterns: Tensor) -> Tensor:
        """The pattern's contrast over its distance from the image. A few grey levels count as no distance."""
        contrast = patterns.reshape(-1, 3, 3, 3).diff(dim=2).diff(dim=3).flatten(1).norm(dim=1)
        distance = torch.cdist(images.flatten(0, 1), patterns).unflatten(0, images.shape[:2]).amin(1)
        return contrast / (distance + 20)

    def picture(self, members: Tensor) -> Tensor:
        return self.candidates(self.images(members), members, None).reshape(3, 3, 3) / 255
