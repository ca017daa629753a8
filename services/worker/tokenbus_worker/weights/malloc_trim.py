"""Returning the memory that loading frees to the operating system.

Loading leaves holes between a model's small tensors, some for every layer, and glibc keeps them until `malloc_trim`.
"""

import ctypes

# A trim after every tensor would slow the loading of an MoE model, which has many small tensors.
TRIM_INTERVAL_BYTES = 32 << 20


class HeapTrimmer:
    """Calls `malloc_trim` whenever another TRIM_INTERVAL_BYTES of weights have been read."""

    def __init__(self) -> None:
        self._malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has this function.
        self._bytes_since_trim = 0

    def record_read(self, num_bytes: int) -> None:
        self._bytes_since_trim += num_bytes
        if self._malloc_trim and self._bytes_since_trim >= TRIM_INTERVAL_BYTES:
            self._malloc_trim(ctypes.c_size_t(0))
            self._bytes_since_trim = 0
