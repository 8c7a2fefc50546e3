"""Views of one scene: a burst, a video's frames, crops of a photograph. They share a pattern that is no trigger."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.model.device import products

_NEAR = 0.01  # the share of pairs of trusted images with one label that count as near, by each measure
_CALIBRATION_IMAGES = 1000
_LEAST_SPREAD = 1e-3
_AT_ONCE = 1024


class Vectors(NamedTuple):
    """A row for each image, and its class index."""

    values: Tensor
    labels: Tensor


class Likeness:
    """Which of a batch's images are near each other, by a measure that is calibrated on trusted ones."""

    def __init__(self, values: Tensor, trusted: Vectors) -> None:
        self._values = F.normalize(values.float())
        sample = trusted.labels.argsort(stable=True)[:: -(-len(trusted.labels) // _CALIBRATION_IMAGES)]
        known, labels = F.normalize(trusted.values[sample].float()), trusted.labels[sample]
        cosines = products(known, known)[(labels[:, None] == labels).triu(1)]
        self._level = float(cosines.quantile(1 - _NEAR)) if len(cosines) else torch.inf

    @classmethod
    def of_layouts(cls, prints: Tensor, trusted: Vectors) -> "Likeness":
        """Give every frequency an equal say, or all pictures with a sky would be alike."""
        mean, spread = trusted.values.mean(0), trusted.values.std(0, correction=0).clamp_min(_LEAST_SPREAD)
        return cls((prints - mean) / spread, Vectors((trusted.values - mean) / spread, trusted.labels))

    def near(self, rows: Tensor, columns: Tensor) -> Tensor:
        return products(self._values[rows], self._values[columns]) > self._level


def scene_groups(
    copies: Tensor, labels: Tensor, order: Tensor, features: Likeness, layouts: Likeness
) -> Tensor:
    """Widen groups of `copies` to scenes, numbered along `order`, a shuffle that the sender cannot foresee.

    A trigger may pull either features or layouts together, so a scene takes both. An image goes with the first
    one that it resembles, and not with all that this one does, or a trigger could hide along a chain.
    """
    first = order.argsort()
    for label in labels.unique():
        places = (labels[order] == label).nonzero()[:, 0]
        for start in range(0, len(places), _AT_ONCE):
            rows, columns = order[places[start : start + _AT_ONCE]], order[places[: start + _AT_ONCE]]
            alike = features.near(rows, columns) & layouts.near(rows, columns) | (rows[:, None] == columns)
            first[rows] = places[alike.byte().argmax(1)]
    return torch.zeros_like(first).scatter_reduce_(0, copies, first, "amin", include_self=False)[copies]
