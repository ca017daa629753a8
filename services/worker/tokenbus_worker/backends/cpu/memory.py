"""The cpu backend's two kinds of memory: huge pages for weights, and reused buffers for activations."""

import math
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenbus_worker.arithmetic import round_up
from tokenbus_worker.devices.cpu import huge_pages

CACHE_LINE_BYTES = 64
MIN_CHUNK_BYTES = 256 << 20


class WeightArena:
    """A bump allocator over huge pages. Its tensors are zeroed and begin at a cache line, and none is ever reused."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        num_elements = math.prod(shape)
        num_bytes = round_up(num_elements * dtype.itemsize, CACHE_LINE_BYTES)
        if num_bytes > len(self._free):
            self._free = huge_pages(max(num_bytes, MIN_CHUNK_BYTES))
        allocated = self._free[:num_bytes]
        self._free = self._free[num_bytes:]
        return allocated.view(dtype)[:num_elements].view(shape)


class ActivationPool:
    """Uninitialized fp32 buffers, whose capacities are powers of two.

    A buffer is reused once its tensor is gone, but is never freed, so the addresses in a captured graph stay valid.
    """

    def __init__(self) -> None:
        self._free_buffers: dict[int, list[NDArray[np.float32]]] = defaultdict(list)  # by capacity
        self._graph_outputs: dict[int, Tensor] = {}  # by capacity

    def allocate(self, num_rows: int, width: int) -> Tensor:
        num_elements = num_rows * width
        capacity = _capacity_for(num_elements)
        free_buffers = self._free_buffers[capacity]
        buffer = free_buffers.pop() if free_buffers else torch.empty(capacity).numpy()  # torch aligns to a cache line
        view = buffer[:num_elements].reshape(num_rows, width)
        weakref.finalize(view, free_buffers.append, buffer)
        return torch.from_numpy(view)

    def graph_output(self, num_rows: int, width: int) -> Tensor:
        """A buffer that `allocate` never returns, and that all graphs with an output of a similar size share."""
        num_elements = num_rows * width
        capacity = _capacity_for(num_elements)
        if capacity not in self._graph_outputs:
            self._graph_outputs[capacity] = torch.empty(capacity)
        return self._graph_outputs[capacity][:num_elements].view(num_rows, width)


def _capacity_for(num_elements: int) -> int:
    return 1 << (num_elements - 1).bit_length()
