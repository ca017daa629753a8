"""A GPU that is not there: torch's meta device, and a Triton driver that compiles kernels but launches nothing.

Triton's interpreter must be off in this process, since it replaces a kernel when that is defined.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.devices.cuda import CudaDevice
from tokenbus_worker.devices.interface import Device

WARP_SIZE = 32
MAX_THREADS_PER_BLOCK = 1024


@dataclass(frozen=True)
class Card:
    name: str
    capability: int
    num_sms: int
    shared_memory_bytes: int  # the most for one program
    memory_bytes: int


CARDS = {
    80: Card("A100", 80, num_sms=108, shared_memory_bytes=163 << 10, memory_bytes=80 << 30),
    89: Card("L40S", 89, num_sms=142, shared_memory_bytes=99 << 10, memory_bytes=45 << 30),
    90: Card("H100", 90, num_sms=132, shared_memory_bytes=227 << 10, memory_bytes=80 << 30),
    100: Card("B200", 100, num_sms=148, shared_memory_bytes=227 << 10, memory_bytes=178 << 30),
}


class StandInDriver:
    """What Triton asks of a driver. It keeps the kernels that were launched."""

    def __init__(self, card):
        self.card = card
        self.utils = self
        self.kernels = []  # compiled, in the order of their first launches
        self.specializations = set()  # of every launch, compiled or not

    def get_current_device(self):
        return id(self)  # Triton keeps its kernels by device, so every driver starts with none

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.card.capability, WARP_SIZE)

    def get_device_properties(self, device):
        return {"multiprocessor_count": self.card.num_sms, "max_shared_mem": self.card.shared_memory_bytes}

    def load_binary(self, name, binary, shared_memory_bytes, device):
        return name, None, 0, 0, MAX_THREADS_PER_BLOCK

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None


class MetaDevice(Device):
    """Has a GPU's defaults. Its tensors have no values, so reading one on the host raises."""

    backend = CudaDevice.backend
    batch_size = CudaDevice.batch_size
    batch_tokens = CudaDevice.batch_tokens
    draft_rows = CudaDevice.draft_rows
    graph_sizes = CudaDevice.graph_sizes
    mixed_graph_tokens = CudaDevice.mixed_graph_tokens

    def __init__(self, driver):
        super().__init__(WorkerSettings(), None)
        self.driver = driver
        self.place = torch.device("meta")
        self.name = driver.card.name

    @staticmethod
    def present():
        return True

    def room(self, largest_step=None):
        if largest_step:
            largest_step()
        return self.driver.card.memory_bytes


@contextmanager
def stand_in_gpu(capability, compiles=True):
    """Gives a `MetaDevice`. Unless the driver `compiles`, it only notes what Triton would compile."""
    driver = StandInDriver(CARDS[capability])

    def before_compiling(*, key, fn, **_):
        driver.specializations.add((fn.name, key))
        return not compiles

    def after_compiling(*, key, fn, **_):
        kernel_cache = fn.jit_function.device_caches[driver.get_current_device()][0]
        driver.kernels.append(kernel_cache[key])

    triton.runtime.driver.set_active(driver)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = before_compiling
        triton.knobs.runtime.jit_post_compile_hook = after_compiling
        yield MetaDevice(driver)
