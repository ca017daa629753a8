"""The cpu backend, which runs the C++ kernels of services/worker/kernels."""

from tokenbus_worker.backends.cpu.backend import CpuBackend
from tokenbus_worker.backends.cpu.extension import instruction_sets

__all__ = ["CpuBackend", "instruction_sets"]
