"""The host's own cores and memory as a device."""

import math
import mmap
import platform
from collections.abc import Callable

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.machine import free_memory
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.devices.interface import Device

HEADROOM = 256 << 20  # for activations and the other services


class CpuDevice(Device):
    place = torch.device("cpu")
    name = platform.machine()
    backend = "cpu"
    usual_cache_bytes = 2 << 30

    def __init__(self, settings: WorkerSettings, index: int | None) -> None:
        if index is not None:
            raise FatalError("--device cpu takes no index; choose cores with taskset")
        super().__init__(settings, index)
        torch.set_num_threads(self.threads)

    @staticmethod
    def present() -> bool:
        return True

    def room(self, largest_step: Callable[[], object] | None = None) -> int:
        return free_memory() - HEADROOM

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Takes no memory until it is written to."""
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=dtype).view(shape)
