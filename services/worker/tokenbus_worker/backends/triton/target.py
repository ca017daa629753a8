"""What the kernels are launched for: the GPU's properties, and whether their bits may depend on the batch."""

import subprocess
from dataclasses import dataclass

import torch
import triton

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.interface import BackendUnavailableError

MIN_CAPABILITY = 80  # Older GPUs have no bfloat16 and no asynchronous copies.


@dataclass(frozen=True)
class Target:
    capability: int  # the compute capability, such as 90 for sm_90
    num_sms: int
    shared_memory_bytes: int  # the most for one program
    is_deterministic: bool  # whether a row must have the same bits alone, in any batch and in any chunking
    is_interpreted: bool = False  # whether Triton's interpreter runs the kernels on a CPU, for tests

    @property
    def has_fp8(self) -> bool:
        """Whether the hardware converts FP8, and multiplies it on tensor cores."""
        return self.capability >= 89

    @property
    def has_async_mma(self) -> bool:
        """Whether the tensor cores read their operands from shared memory, as those of sm_90 and sm_100 do."""
        return self.capability // 10 in (9, 10)

    @property
    def has_small_shared_memory(self) -> bool:
        """As sm_86, sm_89 and sm_120 have."""
        return self.shared_memory_bytes <= 100 << 10


def find_target(place: torch.device, dtype: torch.dtype, is_deterministic: bool) -> Target:
    if place.type == "cpu":
        return _interpreter_target(dtype, is_deterministic)
    try:
        driver = triton.runtime.driver.active  # compiles Triton's own C module on first use
        properties = driver.utils.get_device_properties(place.index)
    except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        raise BackendUnavailableError(f"Triton needs a C compiler, Python's headers and libcuda: {error}") from None
    gpu = driver.get_current_target()
    if gpu.backend != "cuda" or gpu.arch < MIN_CAPABILITY:
        raise BackendUnavailableError(
            f"its kernels need an NVIDIA GPU of sm_{MIN_CAPABILITY} or later, and this is {gpu.backend} {gpu.arch}"
        )
    return Target(
        capability=gpu.arch,
        num_sms=properties["multiprocessor_count"],
        shared_memory_bytes=properties["max_shared_mem"],
        is_deterministic=is_deterministic,
    )


def _interpreter_target(dtype: torch.dtype, is_deterministic: bool) -> Target:
    if not triton.knobs.runtime.interpret:
        raise FatalError("the triton backend needs a GPU or, for tests on a CPU, TRITON_INTERPRET=1")
    if dtype == torch.bfloat16:
        raise FatalError("Triton's interpreter multiplies bfloat16 wrongly; choose --dtype float16 or float32")
    return Target(
        capability=80, num_sms=2, shared_memory_bytes=256 << 10, is_deterministic=is_deterministic, is_interpreted=True
    )
