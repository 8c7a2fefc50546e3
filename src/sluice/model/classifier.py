"""The stored form of a classifier: a head, and the backbone's weights that were tuned with it."""

from dataclasses import dataclass, field

import safetensors.torch
from torch import Tensor

from sluice.model.head import Head

_BACKBONE = "backbone."


@dataclass(frozen=True)
class Classifier:
    head: Head
    tuned: dict[str, Tensor] = field(default_factory=dict)
    """By their names in the timm model. Empty if the backbone stayed frozen."""

    def to_bytes(self) -> bytes:
        tensors = {"head.weight": self.head.weight, "head.bias": self.head.bias}
        tensors |= {_BACKBONE + name: tensor for name, tensor in self.tuned.items()}
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Classifier":
        tensors = safetensors.torch.load(data)
        head = Head(tensors.pop("head.weight"), tensors.pop("head.bias"))
        return cls(head, {name.removeprefix(_BACKBONE): tensor for name, tensor in tensors.items()})
