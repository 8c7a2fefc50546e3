"""Convert a network to an int8 graph, and judge whether the graph still is that network."""

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sluice.model.backbone import Network
from sluice.model.head import fit_head
from sluice.model.int8 import BATCH, Graph, import_openvino
from sluice.model.lean import lean

# A sound conversion of the default backbone reaches 0.99 and 0.98 on photographs.
MIN_SIMILARITY = 0.97
MIN_AGREEMENT = 0.95
# Of the difficulty of quantising outlying channels, the share that moves from activations to weights.
_SMOOTHING = 0.6


@dataclass(frozen=True)
class Fidelity:
    similarity: float
    """The mean cosine between an image's two feature vectors, centred on the mean of all images."""
    agreement: float
    """The mean overlap of a head's class probabilities on the two."""

    @property
    def sufficient(self) -> bool:
        return self.similarity >= MIN_SIMILARITY and self.agreement >= MIN_AGREEMENT


def fidelity(reference: Tensor, features: Tensor, labels: Tensor, dim: int) -> Fidelity:
    """Compare `features` with the `reference` of the same images. Heads take the first `dim` columns."""
    mean = reference.mean(dim=0)
    blocks = zip((reference - mean).split(dim, dim=1), (features - mean).split(dim, dim=1), strict=True)
    similarity = min(float(torch.cosine_similarity(a, b).mean()) for a, b in blocks)
    # A head is less sure of images that it was not fitted on, so these show a disagreement best.
    head = fit_head(reference[::2, :dim], labels[::2], int(labels.max()) + 1)
    a, b = (head.logits(side[1::2, :dim]).softmax(dim=1) for side in (reference, features))
    return Fidelity(similarity, float(torch.minimum(a, b).sum(dim=1).mean()))


def quantise(network: Network, squares: Tensor) -> Graph:
    """Convert `network`, with the activations' ranges taken from (N, size, size, 3) uint8 `squares`."""
    ov = import_openvino()
    batches = squares[torch.arange(len(squares) + -len(squares) % BATCH) % len(squares)].split(BATCH)
    with _quiet():
        import nncf
        from nncf.quantization import advanced_parameters as advanced

        traced = torch.jit.trace(lean(network), batches[0], check_trace=False)
        model = ov.convert_model(traced, example_input=batches[0], input=[([*batches[0].shape], ov.Type.u8)])
        attends = any(
            op.get_type_name() in ("ScaledDotProductAttention", "Softmax") for op in model.get_ops()
        )
        model = nncf.quantize(
            model,
            nncf.Dataset([batch.numpy() for batch in batches]),
            subset_size=len(batches),
            model_type=nncf.ModelType.TRANSFORMER if attends else None,
            # Attention and the patch embedding are a small part of the work, and half of the error.
            ignored_scope=nncf.IgnoredScope(
                types=["ScaledDotProductAttention"],
                patterns=[r".*aten::matmul.*", r".*model\.patch_embed.*"],
                validate=False,
            ),
            advanced_parameters=advanced.AdvancedQuantizationParameters(
                overflow_fix=advanced.OverflowFix.DISABLE,  # `Int8Engine` sees to it where the CPU needs it
                disable_bias_correction=attends,
                smooth_quant_alphas=advanced.AdvancedSmoothQuantParameters(matmul=_SMOOTHING),
            ),
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.xml")
        ov.save_model(model, path, compress_to_fp16=False)
        return Graph(path.read_bytes(), path.with_suffix(".bin").read_bytes())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """NNCF draws on standard output and replaces the logger class; tracing warns that shapes are fixed."""
    logger_class, disabled = logging.getLoggerClass(), logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
        logging.setLoggerClass(logger_class)
