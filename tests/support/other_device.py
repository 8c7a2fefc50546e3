"""A torch device that is not the CPU, though the CPU does its sums: `python other_device.py ARGUMENTS` is `sluice`.

As on a GPU, an operation refuses to mix its tensors with the host's, and NumPy cannot read them. So it shows
whether each tensor is in the right place. It says nothing of CUDA's kernels, number formats or speed.
"""

import atexit
import sys
from collections import Counter

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("other")
torch.other.get_amp_supported_dtype = lambda: [torch.bfloat16]
DEVICE = torch.device("other", 0)
aten, used = torch.ops.aten, Counter()
# These take the host's tensors beside a device's: as the source of a copy, or as indices.
MIXED = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default}


class Elsewhere(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    def tolist(self):
        return self.held.tolist()

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        used[operation.overloadpacket.__name__] += 1
        checked = (args[0], args[2:]) if operation in MIXED else (args, kwargs)
        on_host = [each for each in tree_leaves(checked) if type(each) is torch.Tensor and each.dim()]
        if on_host and operation is not aten.copy_.default:
            raise RuntimeError(f"{operation} got tensors on two devices")
        if operation is aten.convolution_overrideable.default:
            operation = aten.convolution.default
        bare, options = tree_map_only(cls, lambda each: each.held, (args, kwargs))
        leaving = options.get("device") is not None and options.pop("device").type == "cpu"
        result = operation(*bare, **options)
        if leaving:
            return result
        if operation._schema.is_mutable and isinstance(result, torch.Tensor):
            return kwargs.get("out", args[0])
        return return_and_correct_aliasing(operation, args, kwargs, tree_map_only(torch.Tensor, cls, result))


def _made_on_the_host(operation):
    return lambda *args, **kwargs: Elsewhere(operation(*args, **{**kwargs, "device": "cpu"}))


library = torch.library.Library("aten", "IMPL")
for made in (aten.empty.memory_format, aten.empty_strided.default):
    library.impl(made, _made_on_the_host(made), "PrivateUse1")
# `torch.tensor(..., device=)` goes past `__torch_dispatch__`.
library.impl("_copy_from", lambda source, to, *_: (to.held.copy_(source), to)[1], "PrivateUse1")

if __name__ == "__main__":
    from sluice.cli.app import main
    from sluice.model import device

    device.choose_device = lambda setting: DEVICE
    device.cpu_has_bf16 = lambda: False
    atexit.register(lambda: print("On the device:", *sorted(used), file=sys.stderr))
    main()
