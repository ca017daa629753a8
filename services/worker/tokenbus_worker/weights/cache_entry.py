"""One file of the weight cache: [magic | size | checksum | contents].

A file is created exclusively and written once, and a reader checks all of it first. So workers need no lock, and a
file that a kill left unfinished is a miss like any other damaged one.
"""

import os
import struct
import zlib
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

MAGIC = b"tbwc0001"  # ends in the version of the format
PREAMBLE = struct.Struct("<8sQI")
CHECKSUM_SEGMENT_BYTES = 256 << 10  # The checksum is the CRC-32 of the segments' CRC-32s, so threads can share it.
READ_PIECE_BYTES = 4 << 20


class EntryReader:
    """Reads the contents of an open entry in order. The constructor raises OSError if the entry is not intact."""

    def __init__(self, descriptor: int, pool: Executor) -> None:
        self._descriptor = descriptor
        self._pool = pool
        self._position = PREAMBLE.size
        if os.pread(descriptor, PREAMBLE.size, 0) != _compute_preamble(descriptor, pool):
            raise OSError("it is unfinished or damaged")

    def read(self, num_bytes: int) -> bytearray:
        buffer = bytearray(num_bytes)
        self.read_into(memoryview(buffer))
        return buffer

    def read_into(self, buffer: memoryview) -> None:
        """Threads share the work, most of which is the kernel's zeroing of the buffer's new pages."""

        def read_piece(start: int) -> int:
            return os.preadv(self._descriptor, [buffer[start : start + READ_PIECE_BYTES]], self._position + start)

        if sum(self._pool.map(read_piece, range(0, len(buffer), READ_PIECE_BYTES))) != len(buffer):
            raise OSError("it is cut short")
        self._position += len(buffer)


def write_entry(path: Path, contents: Sequence[memoryview], pool: Executor) -> None:
    """Raises FileExistsError if there is such an entry. After another OSError, no file is left."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.seek(PREAMBLE.size)
            file.writelines(contents)
            file.flush()
            file.seek(0)
            file.write(_compute_preamble(descriptor, pool))
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _compute_preamble(descriptor: int, pool: Executor) -> bytes:
    def checksum_segment(start: int) -> bytes:
        return zlib.crc32(os.pread(descriptor, CHECKSUM_SEGMENT_BYTES, start)).to_bytes(4)

    size = os.fstat(descriptor).st_size
    checksums = pool.map(checksum_segment, range(PREAMBLE.size, size, CHECKSUM_SEGMENT_BYTES))
    return PREAMBLE.pack(MAGIC, size, zlib.crc32(b"".join(checksums)))
