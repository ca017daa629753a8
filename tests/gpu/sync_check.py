"""Finds the calls into torch that make the host wait for a CUDA device, although the meta device lets them pass."""

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# These give the host a value, or give a tensor whose shape depends on values.
READS = {
    *("item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero", "__contains__"),
    *("__bool__", "__int__", "__float__", "__index__", "__array__"),
    *("nonzero", "argwhere", "masked_select", "bincount", "unique", "unique_consecutive"),
}
CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
GROUPED_MM_CAPABILITIES = (90, 100)  # Elsewhere, and for any dtype but bf16, torch reads the offsets on the host.


class SyncError(AssertionError):
    pass


class SyncCheck(TorchFunctionMode):
    """Within this context, such a call raises `SyncError`."""

    def __init__(self, capability):
        super().__init__()
        self._capability = capability
        self._pinned_addresses = set()

    def pin(self, tensor):
        """A copy between this host tensor and the device may be asynchronous."""
        self._pinned_addresses.add(tensor.untyped_storage().data_ptr())
        return tensor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__name__
        if name == "__get__":  # an attribute, such as the shape
            return func(*args, **kwargs)
        if name == "copy_" and kwargs.get("non_blocking") and any(map(self._is_pinned, args[:2])):
            return args[0]

        inputs = list(_tensors_in([*args, *kwargs.values()]))
        is_on_device = any(tensor.is_meta for tensor in inputs)
        if is_on_device and (reason := self._reason_to_wait(name, args, kwargs, inputs)):
            raise SyncError(f"{name} {reason}")
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            is_from_host = any(tensor.is_cpu for tensor in inputs) and not is_on_device
            is_from_python = name in CONSTRUCTORS and result is not args[0]
            if is_from_host or is_from_python:
                raise SyncError(f"{name} copies to the device from memory that is not pinned")
        return result

    def _is_pinned(self, tensor):
        return tensor.is_cpu and tensor.untyped_storage().data_ptr() in self._pinned_addresses

    def _reason_to_wait(self, name, args, kwargs, inputs):
        if name in READS or (name == "where" and len(args) + len(kwargs) == 1):
            return "reads the device"
        # An operand with no dimensions travels as an argument of the kernel.
        if any(tensor.is_cpu and (tensor.dim() or name == "copy_") for tensor in inputs):
            return "copies between the device and memory that is not pinned"
        if name == "repeat_interleave" and "output_size" not in kwargs:
            repeats = kwargs.get("repeats", args[:2][-1])
            return "reads its output's size" if isinstance(repeats, Tensor) else None
        if name.endswith("grouped_mm"):
            has_kernel = self._capability in GROUPED_MM_CAPABILITIES and inputs[0].dtype == torch.bfloat16
            return None if has_kernel or "scaled" in name else "reads its offsets"
        if name in ("__getitem__", "__setitem__"):
            return _reason_for_indexing_to_wait(*args[1:])
        return None


def _reason_for_indexing_to_wait(index, value=None):
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, list | range | np.ndarray) for part in parts):
        return "copies its index to the device"
    index_tensors = [part for part in parts if isinstance(part, Tensor)]
    has_mask = any(tensor.dtype == torch.bool for tensor in index_tensors)
    writes_number = isinstance(value, int | float)
    if has_mask and writes_number and len(index_tensors) == 1:
        return None  # torch turns this into masked_fill_
    if has_mask:
        return "reads how many entries its mask selects"
    if index_tensors and writes_number:
        return "copies its value to the device"
    return None


def _tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
