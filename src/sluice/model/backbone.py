"""A pretrained timm network, from images to features. Importing this module imports timm, which is slow."""

import difflib
import inspect
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.models import load_state_dict
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from sluice.errors import InputError
from sluice.model.resize import resize


class Network(nn.Module):
    """A frozen network that gives features of width `width`. The first `dim` are timm's pooled output.

    A ViT adds the mean of its patch tokens, which keeps local detail that the class token drops. They are
    taken before the last block, which then has only the class token to compute (see `lean.py`).
    """

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, image_size: int) -> None:
        super().__init__()
        self.model, self.image_size = model, image_size
        for name in ("mean", "std"):
            values = torch.tensor(model.pretrained_cfg[name]).view(1, -1, 1, 1)
            self.register_buffer(name, values, persistent=False)
        self.eval().requires_grad_(False)

    def features(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) floats in 0..1 -> (N, width)."""
        if not isinstance(self.model, VisionTransformer):
            return self.embed(images)
        inputs = (resize(images, self.image_size) - self.mean) / self.std
        outputs: Any = self.model.forward_intermediates(inputs, [-2], norm=True, output_fmt="NLC")
        tokens, (patches,) = outputs
        return torch.cat([self.model.forward_head(tokens), patches.mean(dim=1)], dim=1)

    def embed(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) floats in 0..1 -> (N, dim), differentiably."""
        return self.model((resize(images, self.image_size) - self.mean) / self.std)

    def forward(self, squares: Tensor) -> Tensor:
        """(N, size, size, 3) uint8 -> (N, width)."""
        return self.features(squares.permute(0, 3, 1, 2).float() / 255)

    def measure(self) -> tuple[int, int]:
        """Return `dim` and `width`."""
        blank = torch.zeros(1, 3, self.image_size, self.image_size, device=self.mean.device)
        with torch.no_grad():
            return self.embed(blank).shape[1], self.features(blank).shape[1]

    def weights(self) -> bytes:
        """Return the safetensors file that `load_network` takes."""
        return safetensors.torch.save({k: v.contiguous() for k, v in self.model.state_dict().items()})


def size_arguments(name: str, image_size: int) -> dict[str, int]:
    """Return what `timm.create_model` needs for this size: nothing, for a convolutional network."""
    config = timm.get_pretrained_cfg(name)
    return {"img_size": image_size} if config and config.fixed_input_size else {}


def create(name: str, image_size: int, *, classes: int = 0, pretrained: bool = False) -> Any:
    """Build a timm model in evaluation mode, without disturbing the caller's random numbers."""
    arguments: dict[str, Any] = size_arguments(name, image_size)
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(name, pretrained=pretrained, num_classes=classes, **arguments).eval()


def load_network(name: str, image_size: int, weights: bytes | None = None) -> Network:
    """Build a frozen network from what `Network.weights` gave, or else from timm's pretrained weights."""
    if weights is None:
        return pretrained_network(name, image_size)
    model = create(name, image_size)
    model.load_state_dict(safetensors.torch.load(weights))
    return Network(model, image_size)


def pretrained_network(name: str, image_size: int, file: Path | None = None) -> Network:
    """Build a frozen network from a checkpoint `file`, or from timm's download, and check that it runs."""
    _check_name(name, downloads=file is None)
    model = _untrained(name, image_size)
    if file is not None:
        _load_checkpoint(model, name, file)
        return Network(model, image_size)
    try:
        return Network(create(name, image_size, pretrained=True), image_size)
    except Exception as error:  # the hub's client and its HTTP library share no error type
        raise InputError(
            f"The weights of {name} could not be downloaded ({_first_line(error)}).\n"
            "Without a network, copy its model.safetensors here and set SLUICE_WEIGHTS to that file."
        ) from error


def _load_checkpoint(model: Any, name: str, file: Path) -> None:
    """timm's own loader forgives missing weights when it drops a classifier, and leaves them random."""
    if not file.is_file():
        raise InputError(f"The weights file {file} does not exist.")
    wrong = f"{file} does not hold weights for {name}"
    # It resamples position embeddings to our size, and renames the keys of the authors' own checkpoints.
    adapt = getattr(inspect.getmodule(model), "checkpoint_filter_fn", lambda state, _: state)
    try:
        missing, unexpected = model.load_state_dict(adapt(load_state_dict(str(file)), model), strict=False)
    except Exception as error:  # a file of any content can fail in any way
        raise InputError(f"{wrong} ({_first_line(error)}).") from error
    classifier = model.pretrained_cfg["classifier"]
    unexpected = [key for key in unexpected if not key.startswith(classifier)]
    if missing or unexpected:
        raise InputError(f"{wrong}: it {f'lacks {missing[0]}' if missing else f'also has {unexpected[0]}'}.")


def _check_name(name: str, *, downloads: bool) -> None:
    known = timm.list_pretrained()
    if name in known or ("." not in name and timm.is_model_pretrained(name)):
        return
    if "." not in name and timm.is_model(name):
        if downloads:
            raise InputError(f"timm has no pretrained weights for {name}. Set SLUICE_WEIGHTS to a file.")
        return
    near = difflib.get_close_matches(name, known, n=1)
    advice = f"Did you mean {near[0]}?" if near else "timm.list_pretrained() lists the names."
    raise InputError(f"{name!r} is not a timm backbone. {advice}")


def _untrained(name: str, image_size: int) -> Any:
    """Build the model and try the size on it, before anything is downloaded."""
    try:
        model = create(name, image_size)
        Network(model, image_size).measure()
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} cannot take images of {image_size} px ({_first_line(error)}). "
            "Choose another --image-size."
        ) from error
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", None)
    patch = patch[0] if isinstance(patch, tuple) else patch
    if patch and image_size % patch:
        # timm would silently drop the last rows and columns.
        below = image_size - image_size % patch
        raise InputError(
            f"{name} needs an image size that is a multiple of {patch}, "
            f"such as {below + patch}, not {image_size}."
        )
    return model


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".:")
