"""Handing back what loading frees. glibc keeps the holes between a model's small tensors, some for every layer."""

import ctypes

SWEEP_BYTES = 32 << 20  # of weights read; a sweep for each would cost a mixture's many small tensors too much


class Sweeper:
    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
        self._unswept = 0

    def note(self, read_bytes: int) -> None:
        self._unswept += read_bytes
        if self._trim and self._unswept >= SWEEP_BYTES:
            self._trim(ctypes.c_size_t(0))
            self._unswept = 0
