"""The cpu backend's two kinds of memory: huge pages for weights, and reused buffers for activations."""

import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenbus_worker.devices.cpu import huge_pages

CHUNK_BYTES = 256 << 20


class Arena:
    """Zeroed memory that is never given back."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = -(-count * dtype.itemsize // 64) * 64
        if size > len(self._rest):
            self._rest = huge_pages(max(size, CHUNK_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken.view(dtype)[:count]


class Scratch:
    """A buffer is used again once its tensor is gone, but never freed, so a recording's addresses stay valid."""

    def __init__(self) -> None:
        self._idle: dict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._shared: dict[int, Tensor] = defaultdict(lambda: torch.empty(0))

    def shared(self, rows: int, width: int) -> Tensor:
        """A buffer that `take` never gives out, but later calls of this may."""
        size = 1 << (rows * width - 1).bit_length()
        return self._shared[size].resize_(size)[: rows * width].view(rows, width)

    def take(self, rows: int, width: int) -> Tensor:
        size = 1 << (rows * width - 1).bit_length()
        idle = self._idle[size]
        buffer = idle.pop() if idle else torch.empty(size).numpy()  # torch aligns to a cache line
        view = buffer[: rows * width].reshape(rows, width)
        weakref.finalize(view, idle.append, buffer)
        return torch.from_numpy(view)
