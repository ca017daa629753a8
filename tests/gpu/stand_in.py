"""A GPU that is not there: torch's meta device, and a Triton driver that compiles kernels but launches nothing.

Triton's interpreter must be off in this process, since it replaces a kernel when that is defined.
"""

import copyreg
import itertools
import pkgutil
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.gpu.sync_check import SyncCheck
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.devices.cuda import CudaDevice
from tokenbus_worker.devices.interface import Device, Download

WARP_SIZE = 32
MAX_THREADS_PER_BLOCK = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
DOWNLOADED_VALUE = 65  # As a token of the stand-in tokenizer, it is the letter b.

_device_ids = itertools.count()

# A kernel is pickled by its name, so that an `UncompiledKernel` can go to another process.
copyreg.pickle(triton.JITFunction, lambda kernel: (pkgutil.resolve_name, (f"{kernel.module}:{kernel.__name__}",)))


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


@dataclass(frozen=True)
class UncompiledKernel:
    """What Triton would compile for a launch. Launching it only checks the grid."""

    source: ASTSource
    target: GPUTarget
    options: dict

    function = None
    packed_metadata = None

    @property
    def name(self):
        return self.source.name

    def compile(self):
        return triton.compile(self.source, self.target, self.options)

    def describe(self):
        """The name, and the arguments that the kernel is specialized for."""
        names = self.source.fn.arg_names
        constants = [f"{names[path[0]]}={value}" for path, value in self.source.constants.items() if value is not None]
        aligned_paths = [path for path, attributes in self.source.attrs.items() if attributes]
        aligned_names = [names[path[0]] for path in aligned_paths]
        multiples = [f"{name}%16" for name in aligned_names if self.source.signature[name] in ("i32", "i64")]
        options = [f"{option}={self.options[option]}" for option in ("num_warps", "num_stages")]
        return f"{self.name}({', '.join(constants + multiples + options)})"

    def launch_metadata(self, *_):
        return None

    def run(self, *arguments):
        grid = arguments[:3]
        is_within_limits = all(size <= limit for size, limit in zip(grid, MAX_GRID, strict=True))
        assert is_within_limits, f"{self.name} has the grid {grid}, which CUDA refuses"


class StandInDriver:
    """What Triton asks of a driver. It keeps the kernels that were launched."""

    def __init__(self, card):
        self.card = card
        self.utils = self
        self.kernels = []  # in the order of their first launches
        self._device_id = next(_device_ids)

    def get_current_device(self):
        return self._device_id  # Triton keeps its kernels by device, so every driver starts with none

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
    is_asynchronous = CudaDevice.is_asynchronous
    graph_sizes = CudaDevice.graph_sizes
    mixed_graph_tokens = CudaDevice.mixed_graph_tokens

    def __init__(self, driver):
        super().__init__(WorkerSettings(), None)
        self.driver = driver
        self.place = torch.device("meta")
        self.name = driver.card.name
        self.sync_check = SyncCheck(driver.card.capability)
        self._is_capturing = False

    @staticmethod
    def present():
        return True

    def room(self, largest_step=None):
        if largest_step:
            largest_step()
        return self.driver.card.memory_bytes

    def host_memory(self, shape):
        return self.sync_check.pin(super().host_memory(shape))

    def upload(self, array):
        assert not self._is_capturing, "a graph cannot hold an upload"
        with torch._C.DisableTorchFunction():
            return super().upload(array)

    def download(self, numbers):
        assert not self._is_capturing, "a graph cannot hold a download"
        return Download.finished(torch.full(numbers.shape, DOWNLOADED_VALUE, dtype=numbers.dtype).tolist())

    def capture(self, forward):
        """As on a GPU, a replay launches nothing from Python."""
        self._is_capturing = True
        with self.sync_check:
            output = forward()
        self._is_capturing = False
        return lambda: output


@contextmanager
def stand_in_gpu(capability, compiles=True):
    """Gives a `MetaDevice`. Unless the driver `compiles`, its kernels are `UncompiledKernel`s."""
    driver = StandInDriver(CARDS[capability])

    def after_compiling(*, key, fn, **_):
        kernel_cache = fn.jit_function.device_caches[driver.get_current_device()][0]
        driver.kernels.append(kernel_cache[key])

    triton.runtime.driver.set_active(driver)
    compiler = nullcontext() if compiles else mock.patch("triton.compiler.compile", UncompiledKernel)
    with triton.knobs.runtime.scope(), compiler:
        triton.knobs.runtime.jit_post_compile_hook = after_compiling
        yield MetaDevice(driver)
