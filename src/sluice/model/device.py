"""Which device computes, in which number format, and what to do when its memory runs out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sluice.errors import InputError, SluiceError

T = TypeVar("T")


def choose_device(setting: str) -> torch.device:
    """Resolve the `device` setting: `auto`, `cpu`, `cuda` or `cuda:N`."""
    if setting == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device is {setting}, but torch finds {torch.cuda.device_count()} CUDA devices. "
            "Set device to auto or cpu."
        )
    return device


def cpu_capabilities() -> Mapping[str, Any]:
    """Empty in the versions of torch that report only AVX-512's extensions."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


def cpu_has_bf16() -> bool:
    """Without these instructions bf16 is emulated, and slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def cpu_has_vnni() -> bool:
    """Whether int8 products are summed in 32 bits."""
    return bool(torch.cpu._is_vnni_supported() or cpu_capabilities().get("avx_vnni"))


def autocast_dtype(device: torch.device) -> torch.dtype:
    """Return the 16-bit format that is fast on `device`, or float32 if there is none."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if cpu_has_bf16() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """`torch.autocast`, which is switched off for float32."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def upload(images: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """(H, W, 3) uint8 arrays of one shape -> (N, 3, H, W) uint8 on `device`, channels last.

    A copy from pinned memory does not block, so the host stacks on while a GPU computes.
    """
    stacked = torch.empty(len(images), *images[0].shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.stack(images, out=stacked.numpy())
    return stacked.to(device, non_blocking=True).permute(0, 3, 1, 2)


def products(rows: Tensor, others: Tensor) -> Tensor:
    """`rows @ others.T` for large float32 matrices. On AMD processors oneDNN is twice as fast as torch's MKL."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if has_both and rows.is_cpu and rows.numel() and others.numel():
        return F.linear(rows.to_mkldnn(), others).to_dense()
    return rows @ others.T


def in_batches(work: Callable[[slice], T], count: int, size: int) -> list[T]:
    """Call `work` on consecutive slices of `range(count)`, halving their size when GPU memory runs out."""
    results: list[T] = []
    start = 0
    while start < count:
        stop = min(start + size, count)
        try:
            results.append(work(slice(start, stop)))
        except torch.OutOfMemoryError as error:
            if stop - start == 1:
                raise SluiceError(
                    "The GPU has no memory left for a single image. Free some, or set device to cpu."
                ) from error
            size = (stop - start) // 2
        else:
            start = stop
    return results
