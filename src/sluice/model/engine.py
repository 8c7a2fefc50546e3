"""Engines turn images into features, as fast as the hardware allows."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sluice.errors import SluiceError
from sluice.model.device import autocast, in_batches
from sluice.model.records import BackboneRef
from sluice.model.resize import PREPROCESSING, squares

_CPU_BATCH = 16
_GPU_BATCH_PIXELS = 1024 * 112 * 112


class Engine(ABC):
    """A backbone in one runtime and precision. Nothing is loaded before `embed` or `prepare`.

    Features of engines with different keys must not be mixed, nor meet each other's cut-offs.
    """

    def __init__(self, backbone: BackboneRef, runtime: str, weights_sha256: str) -> None:
        self.dim, self.width, self.image_size = backbone.dim, backbone.width, backbone.image_size
        identity = f"{backbone.name} {backbone.image_size} {backbone.width} {weights_sha256} {PREPROCESSING}"
        self.key = f"{runtime}-{hashlib.sha256(identity.encode()).hexdigest()[:20]}"
        self._lock = threading.Lock()

    def embed(self, images: Sequence[np.ndarray]) -> Tensor:
        """(H, W, 3) uint8 arrays of any sizes -> (N, width) float32 on the CPU.

        Values are rounded to float16, in which they are cached, so a hit and a miss give the same numbers.
        """
        if len(images) == 0:
            return torch.empty(0, self.width)
        with self._lock:
            features = self._embed(images).half().float()
        if not features.isfinite().all():
            raise SluiceError(
                "The backbone gave non-finite features. Check its weights, or set precision to fp32."
            )
        return features

    def prepare(self) -> None:
        """Load now what `embed` needs."""
        with self._lock:
            _ = self._loaded

    @cached_property
    def _loaded(self) -> Any:
        return self._start()

    @abstractmethod
    def _start(self) -> Any: ...

    @abstractmethod
    def _embed(self, images: Sequence[np.ndarray]) -> Tensor: ...


class TorchEngine(Engine):
    """The network itself. `load` returns it; `weights_sha256` names its weights if they were fine-tuned."""

    def __init__(
        self,
        backbone: BackboneRef,
        load: Callable[[], nn.Module],
        device: torch.device,
        dtype: torch.dtype,
        weights_sha256: str | None = None,
    ) -> None:
        runtime = f"{device.type}-{str(dtype).removeprefix('torch.')}"
        super().__init__(backbone, runtime, weights_sha256 or backbone.weights.sha256)
        self._load, self._device, self._dtype = load, device, dtype

    def _start(self) -> nn.Module:
        return self._load().to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _embed(self, images: Sequence[np.ndarray]) -> Tensor:
        network, on_cpu = self._loaded, self._device.type == "cpu"

        def work(part: slice) -> Tensor:
            inputs = squares(images[part], self.image_size, self._device)
            count = len(inputs)
            if on_cpu and count < _CPU_BATCH:
                # Kernels are chosen by shape, and round differently: one shape gives one result an image.
                inputs = torch.cat([inputs, inputs.new_zeros(_CPU_BATCH - count, *inputs.shape[1:])])
            return network(inputs)[:count].float()

        size = _CPU_BATCH if on_cpu else max(1, _GPU_BATCH_PIXELS // self.image_size**2)
        with torch.no_grad(), autocast(self._device, self._dtype):
            # One copy back at the end: until then the host never waits for a GPU.
            return torch.cat(in_batches(work, len(images), size)).cpu()
