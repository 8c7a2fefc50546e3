"""Fine-tuning of a backbone's last blocks, together with its head."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from timm.models._manipulate import group_with_matcher
from torch import Tensor, nn

from sluice.errors import SluiceError
from sluice.model.backbone import Network
from sluice.model.classifier import Classifier
from sluice.model.device import autocast, in_batches
from sluice.model.head import Head, balanced_weights
from sluice.progress import track

_BATCH = 32
_WARM_UP = 0.1


def last_blocks(network: Network, count: int | Literal["all"]) -> dict[str, nn.Parameter]:
    """Return the parameters of the last `count` blocks, as timm groups them, and of what follows them."""
    parameters = dict(network.model.named_parameters())
    if count == "all":
        return parameters
    # timm puts what belongs to no block into a last group. The nameless entry makes that group exist.
    groups = group_with_matcher(iter([*parameters.items(), ("", None)]), network.model.group_matcher())
    chosen = sorted(groups)[-count - 1 :]
    return {name: parameters[name] for group in chosen for name in groups[group] if name}


def tune(
    network: Network,
    head: Head,
    read: Callable[[list[int]], Tensor],
    labels: Tensor,
    *,
    unfreeze: int | Literal["all"],
    epochs: int,
    learning_rate: float,
    device: torch.device,
    dtype: torch.dtype,
    seed: int,
) -> Classifier:
    """Train `network` in place, from a `head` that fits its frozen features.

    `read` returns the (N, size, size, 3) uint8 images at some positions. The network stays in evaluation
    mode, so batch norm keeps its pretrained statistics. Nothing is augmented: a flip changes some labels.
    """
    tuned = last_blocks(network.to(device), unfreeze)
    weight, bias = (tensor.to(device, copy=True) for tensor in (head.weight, head.bias))
    parameters = [tensor.requires_grad_() for tensor in (*tuned.values(), weight, bias)]
    optimizer = torch.optim.AdamW(parameters, lr=learning_rate, weight_decay=0)
    steps = epochs * math.ceil(len(labels) / _BATCH)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(_rate, steps=steps))
    shares = balanced_weights(labels) / _BATCH
    # Gradients underflow in float16 unless the loss is scaled; bfloat16 and float32 have the range.
    dtype = torch.float32 if dtype == torch.float16 else dtype

    def gradients(batch: Tensor, part: slice) -> tuple[Tensor, ...]:
        rows = batch[part]
        with autocast(device, dtype):
            features = network.embed(read(rows.tolist()).to(device).permute(0, 3, 1, 2) / 255)
        losses = F.cross_entropy(
            F.linear(features.float(), weight, bias), labels[rows].to(device), reduction="none"
        )
        return torch.autograd.grad(losses @ shares[rows].to(device), parameters, materialize_grads=True)

    generator = torch.Generator().manual_seed(seed)
    with torch.enable_grad(), track("Fine-tuning", epochs * len(labels)) as advance:
        for _ in range(epochs):
            for batch in torch.randperm(len(labels), generator=generator).split(_BATCH):
                parts = in_batches(partial(gradients, batch), len(batch), _BATCH)
                for parameter, first, *rest in zip(parameters, *parts, strict=True):
                    parameter.grad = sum(rest, first)
                if not nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                    raise SluiceError(
                        "Fine-tuning diverged: a gradient is not finite, and no model was stored.\n"
                        "Lower learning_rate, or unfreeze fewer blocks."
                    )
                optimizer.step()
                schedule.step()
                advance(len(batch))
    weights = {name: parameter.detach().cpu() for name, parameter in tuned.items()}
    return Classifier(Head(weight.detach().cpu(), bias.detach().cpu()), weights)


def _rate(step: int, *, steps: int) -> float:
    """A linear warm-up, then a cosine down to zero."""
    return min(1, (step + 1) / (_WARM_UP * steps)) * (1 + math.cos(math.pi * step / steps)) / 2
