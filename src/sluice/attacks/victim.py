"""What a white-box attacker knows: the backbone, and the trusted images that its head was fitted on."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sluice.attacks.cache import Cache, digest
from sluice.attacks.drill import Drill
from sluice.errors import InputError
from sluice.model.config import ModelConfig
from sluice.model.device import autocast, autocast_dtype, choose_device
from sluice.model.head import Head, fit_head
from sluice.progress import track

Transform = Callable[[Tensor], Tensor]
"""A differentiable function of (N, 3, H, W) floats in 0..1."""

CHUNK = 25


@dataclass(frozen=True, eq=False)
class Victim:
    """`load` returns the function from images to features. It is not called on a cache hit."""

    load: Callable[[], Transform]
    key: str
    trusted: Drill
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    cache: Cache = field(default_factory=Cache)
    transform: Transform | None = None
    transform_key: str = ""

    @classmethod
    def of_backbone(
        cls,
        name: str,
        image_size: int,
        trusted: Drill,
        *,
        weights: bytes | None = None,
        device: str = "auto",
        disk: Cache | None = None,
    ) -> "Victim":
        """Attack a timm backbone, with its pretrained weights unless a safetensors file's bytes are given."""
        if trusted.classes < 2:
            raise InputError("an optimised attack needs images of at least two classes")
        place = choose_device(device)

        @cache
        def load() -> Transform:
            from sluice.model.backbone import load_network

            return load_network(name, image_size, weights).to(place).embed

        own = digest(np.frombuffer(weights, np.uint8)) if weights else "pretrained"
        return cls(load, f"{name} {image_size} {own}", trusted, place, disk or Cache())

    @classmethod
    def of_settings(cls, config: ModelConfig, trusted: Drill, disk: Cache | None = None) -> "Victim":
        """Attack the backbone that `sluice init` would choose under these settings."""
        name, size, weights = config.backbone, config.image_size, None
        if config.weights:
            from sluice.model.backbone import pretrained_network

            weights = pretrained_network(name, size, Path(config.weights).expanduser()).weights()
        return cls.of_backbone(name, size, trusted, weights=weights, device=config.device, disk=disk)

    def through(self, transform: Transform, key: str) -> "Victim":
        """Return a victim who applies `transform` first, such as a washer. `key` names it in the cache."""
        return replace(self, transform=transform, transform_key=key)

    def embed(self, images: Sequence[Tensor], *, transformed: bool = True) -> Tensor:
        """(3, H, W) floats in 0..1, of any sizes -> (N, dim), differentiably."""
        by_shape = defaultdict(list)
        for position, image in enumerate(images):
            by_shape[image.shape].append(position)
        parts = []
        for positions in by_shape.values():
            stacked = torch.stack([images[position] for position in positions])
            if transformed and self.transform:
                stacked = self.transform(stacked)
            with autocast(self.device, autocast_dtype(self.device)):
                parts.append(self.load()(stacked).float())
        order = torch.tensor([position for positions in by_shape.values() for position in positions])
        return torch.cat(parts)[order.argsort()]

    def tensors(self, pixels: Sequence[np.ndarray]) -> list[Tensor]:
        return [torch.tensor(image, device=self.device).permute(2, 0, 1) / 255 for image in pixels]

    def features(self, pixels: Sequence[np.ndarray]) -> Tensor:
        """Return the features of untransformed images."""

        @torch.no_grad()
        def compute() -> list[np.ndarray]:
            parts = []
            with track("Embedding for the attack", len(pixels)) as advance:
                for start in range(0, len(pixels), CHUNK):
                    parts.append(self.embed(self.tensors(pixels[start : start + CHUNK]), transformed=False))
                    advance(len(parts[-1]))
            return [torch.cat(parts).cpu().numpy()]

        return torch.from_numpy(self.cache.arrays("features", (self.key, pixels), compute)[0]).to(self.device)

    @cached_property
    def trusted_features(self) -> Tensor:
        return self.features(self.trusted.pixels)

    @cached_property
    def head(self) -> Head:
        return fit_head(self.trusted_features, torch.tensor(self.trusted.labels), self.trusted.classes)

    @cached_property
    def centres(self) -> Tensor:
        """Each class's mean features."""
        labels = torch.tensor(self.trusted.labels, device=self.device)
        members = torch.nn.functional.one_hot(labels, self.trusted.classes).T.float()
        return members @ self.trusted_features / members.sum(dim=1, keepdim=True).clamp(min=1)

    def remember(
        self, name: str, key: object, compute: Callable[[], Sequence[np.ndarray]]
    ) -> list[np.ndarray]:
        """Cache an attack's result. `key` holds its inputs; the victim is added here."""
        known = (self.key, self.transform_key, self.trusted.pixels, self.trusted.labels)
        return self.cache.arrays(name, (known, key), compute)
