"""`sluice.load`: a version of a dataset as a torch Dataset."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch.utils.data

from sluice.images.decode import to_image
from sluice.images.threads import ordered_map
from sluice.records import ObjectRef
from sluice.settings import load_settings
from sluice.store.dataset import Dataset
from sluice.store.errors import DamagedObject, MissingObject
from sluice.store.local import LocalStore
from sluice.store.manifest import Manifest
from sluice.store.objects import Store
from sluice.store.partitions import READ_THREADS, image_spans
from sluice.store.segments import read_members

# One array, not Python objects: forked workers would copy those as they count references to them.
_INDEX = np.dtype([("file", "i4"), ("start", "i8"), ("size", "i4"), ("digest", "V16")])


class _PartitionFile(NamedTuple):
    key: str
    path: str


class Images(torch.utils.data.Dataset[tuple[Any, int]]):
    """The training images of one version, as (RGB PIL image, class index), exactly as they were screened.

    Attributes:
        classes: The class names, by index.
        class_to_idx: The index of each name.
        targets: The class index of each image.
        version: The version's number.
    """

    def __init__(self, store: Store, manifest: Manifest, transform: Callable[[Any], Any] | None) -> None:
        self.version, self.transform = manifest.version, transform
        self.classes = list(manifest.guard.classes)
        self.class_to_idx = {name: index for index, name in enumerate(self.classes)}
        self.targets: list[int] = []
        self._files: list[_PartitionFile] = []
        self._index = np.zeros(manifest.images, _INDEX)

        # Partition -> the positions in this dataset, and the offsets in it, of the images that it holds.
        wanted: dict[ObjectRef, list[tuple[np.ndarray, np.ndarray]]] = {}
        for segment in manifest.segments:
            members = read_members(store, segment)
            partitions, offsets = (np.array(members[name].to_pylist()) for name in ("partition", "offset"))
            for number in np.unique(partitions):
                rows = np.flatnonzero(partitions == number)
                places = (rows + len(self.targets), offsets[rows])
                wanted.setdefault(segment.partitions[number].images, []).append(places)
            self.targets += [self.class_to_idx[label] for label in members["label"].to_pylist()]

        for ref, (path, index) in zip(
            wanted, ordered_map(lambda ref: _index_partition(store, ref), wanted, READ_THREADS), strict=True
        ):
            index["file"] = len(self._files)
            self._files.append(_PartitionFile(ref.key, path))
            for positions, offsets in wanted[ref]:
                self._index[positions] = index[offsets]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        number, start, size, digest = self._index[int(index)].item()
        key, path = self._files[number]
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs a tenth of a small image)
                file.seek(start)
                data = file.read(size)
        except FileNotFoundError:
            raise MissingObject(key) from None
        if _digest(data) != digest:
            raise DamagedObject(key)
        image = to_image(data)
        return image if self.transform is None else self.transform(image), self.targets[index]

    def __repr__(self) -> str:
        return f"Images(version={self.version}, images={len(self)}, classes={len(self.classes)})"


def _digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def _index_partition(store: Store, ref: ObjectRef) -> tuple[str, np.ndarray]:
    """Check a partition's hash; return a local file that holds it, and where each image lies in that."""
    data = store.read(ref)
    if isinstance(store, LocalStore):
        path = store.url(ref.key)
    else:
        path = str(_downloads(os.getpid()) / ref.sha256)
        with tempfile.NamedTemporaryFile(dir=Path(path).parent, delete=False) as draft:
            draft.write(data)
        Path(draft.name).replace(path)  # An earlier `load` may be reading it.
    view = memoryview(data)
    rows = [(0, start, end - start, _digest(view[start:end])) for start, end in image_spans(data)]
    return path, np.array(rows, _INDEX)


@cache
def _downloads(owner: int) -> Path:
    """Return a folder that lasts as long as this process. A forked child leaves it alone."""
    folder = tempfile.mkdtemp(prefix="sluice-load-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def load(
    store: str | os.PathLike[str] | None = None,
    version: int | None = None,
    *,
    dataset: str | None = None,
    transform: Callable[[Any], Any] | None = None,
) -> Images:
    """Return a version's training images, without the holdout, as a torch Dataset.

    Every image is checked against the version's hashes now, and again each time it is read. Images on S3
    are downloaded now, to a temporary folder.

    Args:
        store: A folder or `s3://bucket/prefix`; by default `SLUICE_STORE`, `sluice.toml` or `./sluice-store`.
        version: By default the current one. Later promotions do not change what has been loaded.
        dataset: The dataset's name in the store.
        transform: Applied to each PIL image.
    """
    settings = load_settings(store=store, dataset=dataset)
    source = Dataset.open(settings.store, settings.dataset)
    return Images(source.store, source.current() if version is None else source.version(version), transform)
