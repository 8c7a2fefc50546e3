"""What `init` learns from trusted images, and its form in the store."""

from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from sluice.defence.denoiser import Denoiser
from sluice.defence.inspector import Inspector, Members
from sluice.defence.stacking import Stack
from sluice.defence.triggers import Marked
from sluice.defence.washing import Strength
from sluice.model.head import Head
from sluice.records import Record

# Each detector's share of the false alarms on a clean batch: 0.5% quarantined and 1% washed in all.
# The shares leave room, because a cut-off that is read off a thousand images is itself uncertain.
LABEL_FALSE_ALARMS = 0.002
RECONSTRUCTION_FALSE_ALARMS = 0.002
GAIN_FALSE_ALARMS = 0.002
TAMPERING_FALSE_ALARMS = 0.003
COLLISION_FALSE_ALARMS = 0.01  # of candidates: a collision must then be confirmed by washing
_SPECKLED = 0.03  # count as speckled, which is only ever one sign of two
REWASH_FALSE_ALARMS = 0.0001


@dataclass(frozen=True)
class PixelModels:
    """The part that holds on any hardware. `errors` are of images that the denoiser was not trained on."""

    denoiser: Denoiser
    reference: Marked
    errors: Tensor
    copy_radius: float

    @property
    def large(self) -> bool:
        return "grain" in self.reference.marks

    def to_bytes(self) -> bytes:
        tensors = {f"denoiser.{name}": value for name, value in self.denoiser.state_dict().items()}
        tensors |= {f"marks.{name}": value for name, value in self.reference.marks.items()}
        radius = torch.tensor(self.copy_radius)
        return _save(tensors | {"labels": self.reference.labels, "errors": self.errors, "radius": radius})

    @classmethod
    def from_bytes(cls, data: bytes) -> "PixelModels":
        tensors = safetensors.torch.load(data)
        denoiser = Denoiser().eval().requires_grad_(False)
        denoiser.load_state_dict(_under(tensors, "denoiser"))
        reference = Marked(_under(tensors, "marks"), tensors["labels"])
        return cls(denoiser, reference, tensors["errors"], float(tensors["radius"]))


class Levels(Record):
    """The washing strength, and what clean images score."""

    strength: Strength
    washing_cost: float
    """The accuracy that a head loses by training on washed trusted images."""
    head_accuracy: float
    """Of the papers' inspector, on trusted images that it did not see."""
    looks: tuple[str, ...]
    floor: float
    """The rate of wrong labels that is assumed of even the cleanest batch."""
    apparent_wrong: float
    """The share of trusted labels that the posterior takes for wrong."""
    repaired_by_chance: float
    """The share of wrong labels that the inspector rejects, yet accepts after washing."""
    paralysis_spread: float
    """The standard deviation of the paralysis test on a clean sample, times the root of its size."""
    washed_error_cutoff: float


@dataclass(frozen=True)
class Calibration:
    """The part that holds for one engine's features and one washing mode. Scores are of unseen images."""

    levels: Levels
    inspector: Inspector
    washed_stack: Stack
    features: Tensor
    """Of the inspector's support, as a head is trained on them."""
    residuals: Tensor
    residual_labels: Tensor
    doubts: Tensor
    gains: Tensor
    changes: Tensor
    """What washing adds to the label's margin, for the images whose `speckles` follow."""
    speckles: Tensor
    nearness: Tensor

    @property
    def speckle_cutoff(self) -> Tensor:
        return self.speckles.quantile(1 - _SPECKLED)

    def to_bytes(self) -> bytes:
        inspector, members = self.inspector, self.inspector.members
        parts = {"head": members.head, "stack": inspector.stack, "washed": self.washed_stack}
        tensors = {
            f"{prefix}.{name}": value
            for prefix, part in (parts | {"members": members, "inspector": inspector, "own": self}).items()
            for name, value in vars(part).items()
            if isinstance(value, Tensor)
        }
        levels = torch.frombuffer(bytearray(self.levels.model_dump_json().encode()), dtype=torch.uint8)
        return _save(tensors | {"levels": levels})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Calibration":
        tensors = safetensors.torch.load(data)
        members = Members(head=Head(**_under(tensors, "head")), **_under(tensors, "members"))
        inspector = Inspector(
            members, stack=Stack(**_under(tensors, "stack")), **_under(tensors, "inspector")
        )
        levels = Levels.model_validate_json(tensors["levels"].numpy().tobytes())
        return cls(levels, inspector, Stack(**_under(tensors, "washed")), **_under(tensors, "own"))


def _save(tensors: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: value.cpu().contiguous().clone() for name, value in tensors.items()})


def _under(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {
        name.removeprefix(f"{prefix}."): v for name, v in tensors.items() if name.startswith(f"{prefix}.")
    }
