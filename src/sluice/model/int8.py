"""The fast path on x86: a quantised graph, run by OpenVINO. It needs neither timm nor NNCF."""

import importlib.util
import os
import platform
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sluice.model.device import cpu_has_bf16, cpu_has_vnni
from sluice.model.engine import Engine
from sluice.model.lanes import alone
from sluice.model.records import BackboneRef
from sluice.model.resize import squares

# Large enough to keep the multipliers busy, small enough for a block's activations to stay in the cache.
BATCH = 8
_RESIZED_AT_ONCE = 32 * BATCH


class Graph(NamedTuple):
    """OpenVINO's two files. The graph maps (BATCH, size, size, 3) uint8 to (BATCH, width)."""

    topology: bytes
    weights: bytes


def can_run_int8() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and bool(importlib.util.find_spec("openvino"))


def import_openvino() -> Any:
    """The only way in which Sluice imports OpenVINO.

    `import openvino` and NNCF report their use through openvino-telemetry. With this variable, which it reads
    on start and before each message, it sends nothing and writes no file.
    """
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return openvino


class Int8Engine(Engine):
    """Runs one single-threaded stream for each of torch's threads, so cores never wait for each other."""

    def __init__(self, backbone: BackboneRef, load: Callable[[], Graph], graph_sha256: str) -> None:
        self._load, self._vnni = load, cpu_has_vnni()
        self._floats = "bf16" if cpu_has_bf16() else "f32"
        super().__init__(backbone, f"{'int8' if self._vnni else 'int7'}-{self._floats}", graph_sha256)

    def _start(self) -> Any:
        ov = import_openvino()
        core, graph, threads = ov.Core(), self._load(), torch.get_num_threads()
        model = core.read_model(graph.topology, graph.weights)
        if not self._vnni:
            _halve_weights(model)
            _matmuls_to_convolutions(model)
        options = {
            "NUM_STREAMS": threads,
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": self._floats,
            "ENABLE_HYPER_THREADING": True,
            # Pinned streams of two processes would share a core while another is idle.
            "ENABLE_CPU_PINNING": False,
        }
        # Spare requests keep the streams busy while the next images are resized.
        queue = ov.AsyncInferQueue(core.compile_model(model, "CPU", options), 3 * threads)
        queue.set_callback(lambda request, rows: np.copyto(rows, request.get_output_tensor().data))
        return queue

    def _embed(self, images: Sequence[np.ndarray]) -> Tensor:
        queue = self._loaded
        features = np.full((len(images) + -len(images) % BATCH, self.width), np.nan, np.float32)
        try:
            for start in range(0, len(images), _RESIZED_AT_ONCE):
                with alone():  # The streams have the other cores.
                    inputs = squares(images[start : start + _RESIZED_AT_ONCE], self.image_size).numpy()
                if len(inputs) % BATCH:
                    inputs = np.concatenate([inputs, inputs[[0] * (-len(inputs) % BATCH)]])
                for offset in range(0, len(inputs), BATCH):
                    queue.start_async(inputs[offset : offset + BATCH], features[start + offset :][:BATCH])
        finally:
            queue.wait_all()
        return torch.from_numpy(features[: len(images)])


def _halve_weights(model: Any) -> None:
    """Without VNNI, pairs of products are summed in 16 bits. With 7-bit weights the sums cannot overflow."""
    ov = import_openvino()
    for node in model.get_ops():
        if node.get_type_name() != "Convert" or node.get_input_element_type(0) != ov.Type.i8:
            continue
        weights = node.input_value(0).get_node()
        scalings = [target.get_node() for target in node.output(0).get_target_inputs()]
        if weights.get_type_name() != "Constant" or any(s.get_type_name() != "Multiply" for s in scalings):
            continue
        node.set_argument(0, ov.opset13.constant(np.rint(weights.data / 2).astype(np.int8)).output(0))
        for scaling in scalings:
            scaling.set_argument(1, ov.opset13.constant(2 * scaling.input_value(1).get_node().data).output(0))


def _matmuls_to_convolutions(model: Any) -> None:
    """With AVX2 alone, OpenVINO's int8 matrix product is slower than fp32, but its 1x1 convolution is not."""
    ov = import_openvino()
    op = ov.opset13
    for node in model.get_ordered_ops():
        if node.get_type_name() != "MatMul" or not node.get_attributes()["transpose_b"]:
            continue
        tokens, weights = node.input_values()
        if len(tokens.shape) != 3 or len(weights.shape) != 2 or node.get_attributes()["transpose_a"]:
            continue
        planes = op.transpose(op.reshape(tokens, [0, 0, 1, -1], True), [0, 3, 1, 2])
        kernel = op.reshape(weights, [*weights.shape, 1, 1], False)
        result = op.convolution(planes, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
        ov.utils.replace_node(node, op.reshape(op.transpose(result, [0, 2, 3, 1]), [*node.shape], False))
