"""IDA's collision table: the nearest target of each image, in the features that a head is trained on."""

import torch
from torch import Tensor


def nearest_targets(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the L2 distance to the nearest target, and its position."""
    nearest = [torch.cdist(chunk.float(), targets).min(1) for chunk in features.split(1024)]
    return torch.cat([each.values for each in nearest]), torch.cat([each.indices for each in nearest])
