"""What a worker asks of its device. A vendor's plug-in subclasses this; see docs/gpu.md."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenbus_common.machine import cores
from tokenbus_common.settings import WorkerSettings


@dataclass(frozen=True)
class Download:
    """Numbers on their way to the host."""

    done: Callable[[], bool]
    wait: Callable[[], list[Any]]


class Device(ABC):
    """The defaults suit a device with one in-order queue and no graphs."""

    place: torch.device
    name: str  # of the hardware, as far as it decides the bits of a result
    backend = "reference"
    collectives = "gloo"  # the torch.distributed backend
    preference = 0  # with no --device, the present device with the highest is taken
    batch_size = 64
    batch_tokens = 256
    draft_rows = 12  # drafts fill a step up to this many rows, past which a row costs about what it may save
    usual_cache_bytes: int | None = None  # None takes all the room that there is
    graph_sizes: tuple[int, ...] = ()

    def __init__(self, settings: WorkerSettings, index: int | None) -> None:
        """Open the device with that index, or else a free one."""
        self.threads = settings.threads or cores()

    @staticmethod
    @abstractmethod
    def present() -> bool: ...

    @abstractmethod
    def room(self, largest_step: Callable[[], object] | None = None) -> int:
        """The bytes that the worker may still take, less what running that step would need."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.place)

    def host_memory(self, shape: tuple[int, ...]) -> Tensor:
        """Bytes that the device can copy to and from."""
        return torch.empty(shape, dtype=torch.uint8)

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Later work on the device sees the copy. The host need not wait for it."""
        return torch.from_numpy(array).to(self.place)

    def download(self, numbers: Tensor) -> Download:
        return Download(lambda: True, numbers.tolist)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return forward
