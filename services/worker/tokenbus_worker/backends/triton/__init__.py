"""The backend for GPUs."""

from tokenbus_worker.backends.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
