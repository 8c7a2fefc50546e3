"""All that screening needs from an image's pixels, computed once and cached in the store."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sluice.defence.calibration import PixelModels
from sluice.defence.copies import fingerprints
from sluice.defence.marks import cut_marks
from sluice.defence.perturbation import speckles
from sluice.defence.statistics import require_finite
from sluice.defence.tensors import map_stacks
from sluice.defence.washing import Strength, Washer
from sluice.images.decode import image_id
from sluice.images.threads import ordered_map
from sluice.model.device import autocast_dtype, choose_device
from sluice.model.int8 import BATCH
from sluice.model.records import BackboneRef
from sluice.records import ObjectRef, Partition
from sluice.stages.features import embed_cached, open_engine
from sluice.stages.run import Run
from sluice.stages.selection import Selection
from sluice.store.cache import Arrays, cached_arrays
from sluice.store.objects import Store
from sluice.store.partitions import PartitionReader

# Part of the cache keys: raise it when a change to any of the measures changes its numbers.
_VERSION = 6
_GROUP_IMAGES = 256
_GROUP_BYTES = 2**24
# Marks take hundreds of brief operations, and after each a thread waits for the interpreter lock.
_MARKED_PIXELS = 2**20


class Gauge:
    """Measures images with a guard's backbone and pixel models. Holds one partition's pixels at a time."""

    def __init__(
        self, run: Run, backbone: BackboneRef, pixels: ObjectRef, reader: PartitionReader | None = None
    ) -> None:
        self.run, self.store = run, run.dataset.store
        self.device = choose_device(run.settings.device)
        self.engine = open_engine(run, backbone)
        self.models = _pixel_models(self.store, pixels, self.device)
        self.washer = Washer(self.models.denoiser, backbone.image_size, pixels.sha256, self.device)
        self._denoiser_key = f"{pixels.sha256[:20]}-{str(autocast_dtype(self.device)).removeprefix('torch.')}"
        self._reader = reader

    def reader(self, partition: Partition) -> PartitionReader:
        if self._reader is None or self._reader.partition != partition:
            self._reader = PartitionReader(self.store, partition)
        return self._reader

    def pixels(self, images: Selection) -> Iterator[tuple[Tensor, list[np.ndarray]]]:
        """Yield positions in `images` with their pixels, in groups of a size that keeps the backbone busy."""
        places: list[int] = []
        group: list[np.ndarray] = []
        size = 0
        for positions, part in images.by_partition():
            decoded = self._decoded(part, range(len(part)))
            for position, image in zip(positions.tolist(), decoded, strict=True):
                places.append(position)
                group.append(image)
                size += image.nbytes
                room = 2 * _GROUP_BYTES if len(group) % BATCH else _GROUP_BYTES  # to fill the last batch
                if len(group) == _GROUP_IMAGES or size >= room:
                    yield torch.tensor(places), group
                    places, group, size = [], [], 0
        if group:
            yield torch.tensor(places), group

    def measure(self, images: Selection) -> None:
        """Fill the caches with all that is asked of every image. The backbone may still be loading, so it is last."""
        for measure in (self.errors, self.speckles, self.fingerprints, self.features):
            measure(images)

    def features(self, images: Selection) -> Tensor:
        features = torch.empty(len(images), self.engine.width)
        for positions, part in images.by_partition():
            features[positions] = embed_cached(
                self.run, self.engine, part.ids, functools.partial(self._decoded, part)
            )
        return features

    def embed(self, pixels: Sequence[np.ndarray]) -> Tensor:
        """Return the features of images that are in no partition."""
        ids = [image_id(image) for image in pixels]
        return embed_cached(self.run, self.engine, ids, lambda missing: [pixels[i] for i in missing])

    def previews(self, images: Selection, strength: Strength) -> Tensor:
        """Return the features that the images would have if they were washed."""
        return self._changed(images, lambda pixels: self.washer.preview(pixels, strength), 1)[0]

    def features_after(self, images: Selection, *changes: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        """Return (changes, images, width) features."""

        def changed(pixels: list[np.ndarray]) -> list[np.ndarray]:
            return [change(image).copy() for change in changes for image in pixels]

        if not changes:
            return torch.empty(0, len(images), self.engine.width)
        return self._changed(images, changed, len(changes))

    def _changed(
        self, images: Selection, change: Callable[[list[np.ndarray]], list[np.ndarray]], forms: int
    ) -> Tensor:
        features = torch.empty(forms, len(images), self.engine.width)
        embedded = two_at_a_time(lambda group: (group[0], self.embed(change(group[1]))), self.pixels(images))
        for positions, part in embedded:
            features[:, positions] = part.reshape(forms, len(positions), self.engine.width)
        return features

    def errors(self, images: Selection) -> Tensor:
        errors = self._of_pixels("errors", images, self.washer.reconstruction_errors)
        return require_finite("reconstruction error", errors)

    def speckles(self, images: Selection) -> Tensor:
        return self._of_pixels("speckles", images, speckles)

    def residuals(self, images: Selection) -> Tensor:
        statistics = self._of_pixels("residuals", images, self.washer.residual_statistics)
        return require_finite("denoiser's residual", statistics)

    def marks(self, images: Selection) -> dict[str, Tensor]:
        large = self.models.large
        space = f"marks/{_VERSION}-{'large' if large else 'small'}"
        return self._cached(
            space, images, self._from_pixels(lambda pixels: marks_of(pixels, large, self.device))
        )

    def fingerprints(self, images: Selection) -> Tensor:
        """They are cached apart from the marks, because a whole dataset's are read for every batch."""
        if not len(images):
            return torch.empty(0, 0)

        def compute(part: Selection) -> dict[str, Tensor]:
            return {"values": fingerprints(self.marks(part)["thumbnail"]).half()}

        return self._cached(f"fingerprints/{_VERSION}", images, compute)["values"]

    def _decoded(self, part: Selection, positions: Sequence[int]) -> list[np.ndarray]:
        return self.reader(part.partitions[0]).pixels(part.offset[list(positions)].tolist())

    def _from_pixels(
        self, measure: Callable[[list[np.ndarray]], dict[str, Tensor]]
    ) -> Callable[[Selection], dict[str, Tensor]]:
        return lambda part: measure(self._decoded(part, range(len(part))))

    def _of_pixels(
        self, name: str, images: Selection, measure: Callable[[list[np.ndarray]], Tensor]
    ) -> Tensor:
        if not len(images):
            return torch.empty(0)
        compute = self._from_pixels(lambda pixels: {"values": measure(pixels)})
        return self._cached(f"{name}/{_VERSION}-{self._denoiser_key}", images, compute)["values"]

    def _cached(
        self, space: str, images: Selection, compute: Callable[[Selection], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        def missing(positions: list[int]) -> Arrays:
            parts = ((places, compute(part)) for places, part in images[positions].by_partition())
            return {name: values.numpy() for name, values in _gathered(parts, len(positions)).items()}

        arrays = cached_arrays(self.store, space, images.ids, missing)
        return {name: torch.from_numpy(array) for name, array in sorted(arrays.items())}


def marks_of(pixels: Sequence[np.ndarray], large: bool, device: torch.device) -> dict[str, Tensor]:
    stacks = map_stacks(functools.partial(cut_marks, large=large), pixels, device, _MARKED_PIXELS)
    return _gathered(stacks, len(pixels))


def two_at_a_time(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """A mapper for one machine: while one partition is in the backbone, the next is decoded and measured."""
    return ordered_map(work, items, 2, ahead=2)


def measure_partition(run: Run, backbone: BackboneRef, pixels: ObjectRef, images: Selection) -> int:
    """Fill the caches for one partition's images, wherever this runs, and return how many they are."""
    Gauge(run, backbone, pixels).measure(images)
    return len(images)


def _gathered(
    parts: Iterator[tuple[Sequence[int] | Tensor, dict[str, Tensor]]], count: int
) -> dict[str, Tensor]:
    whole: dict[str, Tensor] = {}
    for positions, part in parts:
        for name, values in part.items():
            if name not in whole:
                whole[name] = torch.empty(count, *values.shape[1:], dtype=values.dtype)
            # torch would wake its threads for this copy, and they would spin on the cores that measure.
            whole[name].numpy()[np.asarray(positions)] = values.cpu().numpy()
    return whole


@functools.lru_cache(maxsize=2)
def _pixel_models(store: Store, ref: ObjectRef, device: torch.device) -> PixelModels:
    models = PixelModels.from_bytes(store.read(ref))
    models.denoiser.to(device)
    return models
