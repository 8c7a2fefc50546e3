"""A classifier as a plain timm model, in the two files that timm loads from a folder."""

import json
from collections.abc import Sequence

import safetensors.torch
import torch

from sluice.errors import SluiceError
from sluice.model.backbone import Network, create, size_arguments
from sluice.model.classifier import Classifier


def timm_files(
    name: str, network: Network, classifier: Classifier, classes: Sequence[str]
) -> dict[str, bytes]:
    """Return `config.json` and `model.safetensors`. `network` is given the classifier's tuned weights."""
    size, head = network.image_size, classifier.head
    network.model.load_state_dict(classifier.tuned, strict=False)
    model = create(name, size, classes=len(classes))
    probe = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    state = model.state_dict()
    # What the network lacks is the classifier: linear, a 1x1 convolution, or two of them if distilled.
    for key in model.load_state_dict(network.model.state_dict(), strict=False).missing_keys:
        source = head.weight if key.endswith("weight") else head.bias
        if source.numel() == state[key].numel():
            state[key].copy_(source.view_as(state[key]))
    with torch.no_grad():
        logits = model((probe - network.mean) / network.std)
        if not torch.allclose(logits, head.logits(network.embed(probe)), rtol=1e-3, atol=1e-3):
            raise SluiceError(
                f"timm's classifier for {name} is not a linear layer, so the model cannot be written "
                "in timm's format. `sluice predict` can still use it."
            )
    pretrained = model.pretrained_cfg
    config = {
        "architecture": pretrained["architecture"],
        "num_classes": len(classes),
        "label_names": list(classes),
        "model_args": size_arguments(name, size),
        "pretrained_cfg": {
            **{
                key: pretrained[key]
                for key in ("mean", "std", "first_conv", "classifier", "fixed_input_size")
            },
            "num_classes": len(classes),
            "input_size": [3, size, size],
            "interpolation": "bicubic",
            "crop_mode": "squash",
            "crop_pct": 1.0,
        },
    }
    return {
        "config.json": json.dumps(config, indent=2).encode(),
        "model.safetensors": safetensors.torch.save(
            {key: value.contiguous() for key, value in state.items()}
        ),
    }
