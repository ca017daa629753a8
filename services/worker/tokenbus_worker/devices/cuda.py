"""An NVIDIA GPU as a device: three streams, pinned copies, and CUDA graphs."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.devices.claims import claim
from tokenbus_worker.devices.interface import Device, Download

HEADROOM = 512 << 20  # for graphs, the collective library and fragmentation, which the profiled step does not show


class CudaDevice(Device):
    backend = "triton"
    collectives = "nccl"
    preference = 10
    batch_size = 256
    batch_tokens = 8192
    draft_rows = 128
    graph_sizes = (1, 2, 4, 8, *range(16, 257, 16))

    def __init__(self, settings: WorkerSettings, index: int | None) -> None:
        super().__init__(settings, index)
        gpus = [str(torch.cuda.get_device_properties(each).uuid) for each in range(torch.cuda.device_count())]
        if index is None:
            index = claim(settings.gpu_lock_dir, gpus)
        elif index >= len(gpus):
            raise FatalError(f"--device is cuda:{index}, but only {len(gpus)} GPUs are visible")
        torch.cuda.set_device(index)
        self.place, self.name = torch.device("cuda", index), torch.cuda.get_device_name(index)
        self._fraction = settings.cuda_memory_fraction
        self._copy_in, self._compute, self._copy_out = (torch.cuda.Stream() for _ in range(3))
        torch.cuda.set_stream(self._compute)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @staticmethod
    def present() -> bool:
        return torch.cuda.is_available()

    def room(self, largest_step: Callable[[], object] | None = None) -> int:
        torch.cuda.empty_cache()
        if largest_step:
            largest_step()  # the allocator keeps what the step needed, so that counts as taken below
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return min(free, int(self._fraction * total) - torch.cuda.memory_reserved()) - HEADROOM

    def host_memory(self, shape: tuple[int, ...]) -> Tensor:
        memory = super().host_memory(shape)  # torch's own pinned memory would round the size up to a power of two
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
        return memory

    def upload(self, array: NDArray[Any]) -> Tensor:
        pinned = torch.from_numpy(array).pin_memory()  # from torch's pool, which reuses it once the copy is done
        torch.cuda.set_stream(self._copy_in)
        try:
            copy = pinned.to(self.place, non_blocking=True)
        finally:
            torch.cuda.set_stream(self._compute)
        self._compute.wait_stream(self._copy_in)
        copy.record_stream(self._compute)
        return copy

    def download(self, numbers: Tensor) -> Download:
        self._copy_out.wait_stream(self._compute)
        with torch.cuda.stream(self._copy_out):
            pinned = numbers.to("cpu", non_blocking=True)
        numbers.record_stream(self._copy_out)
        arrived = self._copy_out.record_event()

        def wait() -> list[Any]:
            arrived.synchronize()
            return pinned.tolist()

        return Download(arrived.query, wait)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        forward()  # whatever compiles, loads or connects on first use must not do so under capture
        graph = torch.cuda.CUDAGraph()
        memory = next((other.pool() for other in self._graphs), None)  # they run one at a time, so they can share
        graph.capture_begin(memory, capture_error_mode="thread_local")  # NCCL has a thread that polls
        try:
            result = forward()
        finally:
            graph.capture_end()
        self._graphs.add(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
