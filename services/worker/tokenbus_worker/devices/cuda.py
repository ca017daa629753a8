"""An NVIDIA GPU as a device: a compute stream, three streams for copies, and CUDA graphs."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenbus_common.bus.connection import ConnectionLostError
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.devices.claims import claim
from tokenbus_worker.devices.interface import Device, Download

HEADROOM_BYTES = 512 << 20  # left free for fragmentation, which the profile run does not show


class CudaDevice(Device):
    backend = "triton"
    collectives = "nccl"
    preference = 10
    batch_size = 256
    batch_tokens = 8192
    draft_rows = 128
    is_asynchronous = True
    graph_sizes = (1, 2, 4, 8, *range(16, 257, 16))
    mixed_graph_tokens = 2048  # A larger step keeps the GPU busy for longer than the host takes to launch it.

    def __init__(self, settings: WorkerSettings, index: int | None) -> None:
        super().__init__(settings, index)
        num_gpus = torch.cuda.device_count()
        if index is None:
            index = self.claim_index(settings, group="")
        elif index >= num_gpus:
            raise FatalError(f"--device is cuda:{index}, but only {num_gpus} GPUs are visible")
        torch.cuda.set_device(index)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention plans anew for every shape
        self.place = torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)
        self._memory_fraction = settings.cuda_memory_fraction
        self._upload_stream = torch.cuda.Stream()
        self._compute_stream = torch.cuda.Stream()
        self._download_stream = torch.cuda.Stream()
        self._background_stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._compute_stream)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @staticmethod
    def present() -> bool:
        if torch.cuda.is_available():
            return True
        if torch.cuda.device_count():  # NVML counts GPUs even where their driver is too old for torch
            try:
                torch.cuda.init()
            except RuntimeError as error:
                log.warning("this host has a GPU that torch cannot use", cause=" ".join(str(error).split()))
        return False

    @staticmethod
    def claim_index(settings: WorkerSettings, group: str) -> int:
        uuids = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(torch.cuda.device_count())]
        return claim(settings.gpu_lock_dir, uuids, settings.cuda_memory_fraction, group)

    def room(self, largest_step: Callable[[], object] | None = None) -> int:
        torch.cuda.empty_cache()
        if largest_step:
            largest_step()  # the allocator keeps the step's peak memory, which therefore counts as reserved below
        torch.cuda.synchronize()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        unused_budget = int(self._memory_fraction * total_bytes) - torch.cuda.memory_reserved()
        return min(free_bytes, unused_budget) - HEADROOM_BYTES

    def host_memory(self, shape: tuple[int, ...]) -> Tensor:
        memory = super().host_memory(shape)  # torch's own pinned memory would round the size up to a power of two
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
        return memory

    def upload(self, array: NDArray[Any]) -> Tensor:
        pinned = torch.from_numpy(array).pin_memory()  # torch's pool reuses this buffer once the copy is done
        torch.cuda.set_stream(self._upload_stream)
        try:
            uploaded = pinned.to(self.place, non_blocking=True)
        finally:
            torch.cuda.set_stream(self._compute_stream)
        self._compute_stream.wait_stream(self._upload_stream)
        uploaded.record_stream(self._compute_stream)
        return uploaded

    def download(self, numbers: Tensor) -> Download:
        self._download_stream.wait_stream(self._compute_stream)
        with torch.cuda.stream(self._download_stream):
            pinned = numbers.to("cpu", non_blocking=True)
        numbers.record_stream(self._download_stream)
        copied = self._download_stream.record_event()

        def wait() -> list[Any]:
            wait_for_event(copied, self.wait_timeout)
            return pinned.tolist()

        return Download(done=copied.query, wait=wait)

    @contextmanager
    def background_queue(self) -> Iterator[None]:
        torch.cuda.set_device(self.place)  # A new thread starts on the first GPU, and would make a context there.
        with torch.cuda.stream(self._background_stream):
            yield
        self._background_stream.synchronize()

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if not self._graphs:
            torch.cuda.empty_cache()  # A capture cannot free the memory of earlier graphs, and would add to it.
        forward()  # whatever compiles, loads or connects on first use must not do so under capture
        graph = torch.cuda.CUDAGraph()
        # Graphs run one at a time, so all can share one memory pool.
        pool = next((other.pool() for other in self._graphs), None)
        graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL has a thread that polls
        try:
            output = forward()
        finally:
            graph.capture_end()
        self._graphs.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def wait_for_event(event: torch.cuda.Event, timeout: float | None) -> None:
    """A collective whose peer is lost never ends, and NCCL does not watch one that a graph replays."""
    if timeout is None:
        event.synchronize()
        return
    deadline = time.monotonic() + timeout
    while not event.query():
        if time.monotonic() > deadline:
            raise ConnectionLostError(f"another rank did not answer in {timeout:g} s")
        time.sleep(0)  # lets the heartbeat thread run
