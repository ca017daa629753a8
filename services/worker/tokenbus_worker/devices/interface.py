"""The interface of a device. A vendor's plug-in subclasses `Device`, so its names are public; see docs/gpu.md."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenbus_common.machine import cores
from tokenbus_common.settings import WorkerSettings


@dataclass(frozen=True)
class Download:
    """A copy from the device to the host, which may still be under way."""

    done: Callable[[], bool]
    """Whether the copy has finished. Never blocks."""
    wait: Callable[[], list[Any]]
    """Block until the copy has finished, and return the tensor's values as a list."""

    @classmethod
    def finished(cls, values: list[Any]) -> "Download":
        """For values that are on the host already."""
        return cls(done=lambda: True, wait=lambda: values)


class Device(ABC):
    """The hardware that one worker process runs on. The defaults suit one in-order queue and no graphs."""

    place: torch.device
    """The torch device on which tensors are allocated."""
    name: str
    """The hardware's name. Devices with one name must compute the same bits."""
    backend = "reference"
    """The default of --backend."""
    collectives = "gloo"
    """The torch.distributed backend for tensor parallelism."""
    preference = 0
    """With no --device, the present device with the highest preference is taken."""
    batch_size = 64
    """The default of --max-batch-size."""
    batch_tokens = 256
    """The default of --max-batch-tokens."""
    draft_rows = 12
    """Speculative decoding fills a step up to this many tokens. A further token costs about what it may save."""
    is_asynchronous = False
    """Whether the device computes while the host goes on. If so, it keeps drafts and counts accepted tokens itself."""
    usual_cache_bytes: int | None = None
    """The default size of the KV cache. None takes all free memory."""
    graph_sizes: tuple[int, ...] = ()
    """The default of --cuda-graphs: the batch sizes at which the triton backend captures decoding."""
    mixed_graph_tokens = 0
    """The default of --cuda-graph-tokens: up to how many tokens the triton backend captures steps with prefill."""
    wait_timeout: float | None = None
    """Set by a worker with several ranks: the seconds after which `Download.wait` may raise ConnectionLostError."""

    def __init__(self, settings: WorkerSettings, index: int | None) -> None:
        """Open the device with this index, or a free one if the index is None."""
        self.threads = settings.threads or cores()

    @staticmethod
    @abstractmethod
    def present() -> bool:
        """Whether this host has such a device."""

    @staticmethod
    def claim_index(settings: WorkerSettings, group: str) -> int | None:
        """The index for a rank of this worker group, where --device has none. None leaves it to the constructor."""
        return None

    @abstractmethod
    def room(self, largest_step: Callable[[], object] | None = None) -> int:
        """The free memory in bytes that the worker may still take.

        `largest_step` is a profile run. A device may call it to measure a step's peak memory, and subtract that.
        """

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Device memory for what lasts: the KV cache, recurrent states and the slot table."""
        return torch.zeros(shape, dtype=dtype, device=self.place)

    def host_memory(self, shape: tuple[int, ...]) -> Tensor:
        """Bytes on the host that the device can copy to and from, for CPU offload."""
        return torch.empty(shape, dtype=torch.uint8)

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Copy the array to the device. Later work on the device sees the copy, and the host need not wait for it."""
        return torch.from_numpy(array).to(self.place)

    def download(self, numbers: Tensor) -> Download:
        """Start copying the tensor to the host, after the work that is queued on the device."""
        return Download(done=lambda: True, wait=numbers.tolist)

    def background_queue(self) -> AbstractContextManager[object]:
        """Entered by another thread, to copy KV blocks. That work holds no step up, and ends with the context."""
        return nullcontext()

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `forward` as a graph. Returns a function that replays the graph and returns its output."""
        return forward
