"""The backbone of a store: putting it there, choosing its engine, and caching its features."""

import importlib.util
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sluice.model.device import autocast_dtype, choose_device
from sluice.model.engine import Engine, TorchEngine
from sluice.model.int8 import Graph, Int8Engine, can_run_int8
from sluice.model.records import BackboneRef, Int8Graph
from sluice.model.resize import squares
from sluice.progress import track
from sluice.records import Partition, Segment
from sluice.stages.run import Run
from sluice.store.cache import cached_arrays
from sluice.store.partitions import PartitionReader
from sluice.store.segments import read_members

if TYPE_CHECKING:
    from sluice.model.backbone import Network

_FEWEST_IMAGES = 32
_CALIBRATION_IMAGES = 64
_CHECKED_IMAGES = 160

_KEPT_ENGINES = 2
_engines: dict[tuple[str, ...], Engine] = {}
_lock = threading.Lock()


def prepare_backbone(run: Run, sample: Sequence[np.ndarray], labels: Sequence[int]) -> BackboneRef:
    """Put the configured backbone into the store. `sample` holds trusted images of all classes."""
    from sluice.model.backbone import pretrained_network

    settings, dataset = run.settings, run.dataset
    file = Path(settings.weights).expanduser() if settings.weights else None
    network = pretrained_network(settings.backbone, settings.image_size, file)
    dim, width = network.measure()
    weights = dataset.store.write(dataset.objects, network.weights(), ".safetensors")
    backbone = BackboneRef(
        name=settings.backbone, image_size=settings.image_size, weights=weights, dim=dim, width=width
    )
    if settings.precision != "auto" or not can_run_int8() or not importlib.util.find_spec("nncf"):
        return backbone
    with track("Quantising the backbone"):
        return _with_int8(run, backbone, network, sample, labels)


def _with_int8(
    run: Run, backbone: BackboneRef, network: "Network", sample: Sequence[np.ndarray], labels: Sequence[int]
) -> BackboneRef:
    """Add the int8 graph if it agrees with the fp32 network on images that it was not calibrated on."""
    from sluice.model.quantise import fidelity, quantise

    def without(cause: str) -> BackboneRef:
        note = f"{backbone.name} runs without the int8 fast path, so scans on a CPU are slower: {cause}."
        return backbone.model_copy(update={"note": note})

    if len(sample) < _FEWEST_IMAGES:
        return without(f"checking it takes {_FEWEST_IMAGES} trusted images")
    order = np.random.default_rng(run.settings.seed).permutation(len(sample))
    calibration, check = np.split(order, [min(_CALIBRATION_IMAGES, len(sample) // 2)])
    check = check[:_CHECKED_IMAGES]
    images = [sample[i] for i in check]
    try:
        graph = quantise(network, squares([sample[i] for i in calibration], backbone.image_size))
        features = Int8Engine(backbone, lambda: graph, "").embed(images)
    except Exception as error:  # the tracer, OpenVINO and NNCF share no error type
        return without(f"it could not be converted ({type(error).__name__})")
    reference = TorchEngine(backbone, lambda: network, choose_device(run.settings.device), torch.float32)
    found = fidelity(
        reference.embed(images), features, torch.as_tensor(np.asarray(labels)[check]), backbone.dim
    )
    if not found.sufficient:
        return without(
            f"on the trusted images its features were not close enough to the exact ones "
            f"(similarity {found.similarity:.3f}, agreement {found.agreement:.3f})"
        )
    store, folder = run.dataset.store, run.dataset.objects
    int8 = Int8Graph(
        topology=store.write(folder, graph.topology, ".xml"),
        weights=store.write(folder, graph.weights, ".bin"),
        similarity=found.similarity,
        agreement=found.agreement,
    )
    return backbone.model_copy(update={"int8": int8})


def open_network(run: Run, backbone: BackboneRef) -> "Network":
    """Load a new copy of the network from the store, on the CPU."""
    from sluice.model.backbone import load_network

    return load_network(backbone.name, backbone.image_size, run.dataset.store.read(backbone.weights))


def torch_precision(run: Run) -> tuple[torch.device, torch.dtype]:
    """Return where and in which format torch computes under this run's settings."""
    device = choose_device(run.settings.device)
    return device, torch.float32 if run.settings.precision == "fp32" else autocast_dtype(device)


def open_engine(run: Run, backbone: BackboneRef) -> Engine:
    """Return the fastest engine that the hardware and the settings allow. Runs in one process share it."""
    device, dtype = torch_precision(run)
    store, int8 = run.dataset.store, backbone.int8
    engine: Engine
    if int8 and device.type == "cpu" and run.settings.precision == "auto" and can_run_int8():
        engine = Int8Engine(
            backbone,
            lambda: Graph(store.read(int8.topology), store.read(int8.weights)),
            int8.topology.sha256 + int8.weights.sha256,
        )
    else:
        engine = TorchEngine(backbone, partial(open_network, run, backbone), device, dtype)
    identity = (store.url(backbone.weights.key), str(device), engine.key)
    with _lock:
        engine = _engines[identity] = _engines.pop(identity, engine)
        for oldest in list(_engines)[:-_KEPT_ENGINES]:
            del _engines[oldest]
    return engine


def embed_cached(
    run: Run, engine: Engine, ids: Sequence[str], pixels: Callable[[list[int]], Sequence[np.ndarray]]
) -> Tensor:
    """Return (N, width) features by image id. `pixels` is asked for the positions that the cache lacks."""
    if len(ids) == 0:
        return engine.embed([])

    def compute(positions: list[int]) -> dict[str, np.ndarray]:
        return {"features": engine.embed(pixels(positions)).half().numpy()}

    arrays = cached_arrays(run.dataset.store, f"features/{engine.key}", ids, compute)
    return torch.from_numpy(arrays["features"]).float()


def iter_segment_features(run: Run, engine: Engine, segment: Segment) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield positions among the segment's members, and their features, a partition at a time."""
    store = run.dataset.store
    members = read_members(store, segment)
    partitions, offsets = members["partition"].to_numpy(), members["offset"].to_numpy()

    def decode(partition: Partition, wanted: np.ndarray, missing: list[int]) -> list[np.ndarray]:
        return PartitionReader(store, partition).pixels(wanted[missing].tolist())

    for number in np.unique(partitions):
        positions = np.flatnonzero(partitions == number)
        ids = members["image_id"].take(positions).to_pylist()
        pixels = partial(decode, segment.partitions[number], offsets[positions])
        yield torch.from_numpy(positions), embed_cached(run, engine, ids, pixels)


def segment_features(run: Run, engine: Engine, segment: Segment) -> Tensor:
    """Return (members, width) features in member order. Only what the cache lacks is decoded."""
    features = torch.empty(segment.count, engine.width)
    for positions, part in iter_segment_features(run, engine, segment):
        features[positions] = part
    return features
