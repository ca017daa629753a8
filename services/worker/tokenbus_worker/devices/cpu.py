"""The host's own cores and memory as a device."""

import math
import mmap
import platform
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.machine import free_memory
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.devices.interface import Device

HEADROOM_BYTES = 256 << 20  # left free for activations and the other services


class CpuDevice(Device):
    place = torch.device("cpu")
    name = platform.machine()
    backend = "cpu"
    usual_cache_bytes = 2 << 30

    def __init__(self, settings: WorkerSettings, index: int | None) -> None:
        if index is not None:
            raise FatalError("--device cpu takes no index; choose cores with --numa-node or taskset")
        super().__init__(settings, index)
        torch.set_num_threads(self.threads)

    @staticmethod
    def present() -> bool:
        return True

    def room(self, largest_step: Callable[[], object] | None = None) -> int:
        return free_memory() - HEADROOM_BYTES

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The tensor takes memory only as it is written to, a huge page at a time."""
        return huge_pages(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def huge_pages(size: int) -> Tensor:
    """`size` zeroed bytes. A step reads every weight and much of the KV cache once, which small pages would slow."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)
