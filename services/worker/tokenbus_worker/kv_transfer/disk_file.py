"""One rank's disk cache. A file with another version, KV format or size, or a damaged header, is made anew.

    file   = header, the index of each kind, the blocks of each kind
    header = MAGIC, version (u32), a digest of the KV format and the sizes (16 bytes), epoch (u64), their checksum (u64)
    index  = for each block: its hash (20 bytes), its rank in the order of writing (u64, 0 if empty), its checksum (u64)

Numbers are little-endian, checksums are XXH3, and every part begins at a multiple of 4096. A block's checksum covers
the KV format and its hash, so a write that was cut short or a damaged byte makes it a miss.
"""

import os
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash

from tokenbus_common.digest import json_digest
from tokenbus_common.protocol.kv_transfer import BLOCK_HASH_BYTES, BlockHash, CacheKind
from tokenbus_worker.arithmetic import round_up
from tokenbus_worker.kv_transfer.piece import Bytes

MAGIC = b"tokenbus kv\n"
FORMAT_VERSION = 1
PAGE_BYTES = 4096
HEADER_FIELDS = struct.Struct(f"<{len(MAGIC)}sI16sQ")
CHECKSUM = struct.Struct("<Q")
INDEX_ENTRY = struct.Struct(f"<{BLOCK_HASH_BYTES}sQQ")
OVERHEAD_BYTES = 5 * PAGE_BYTES  # the header, and the padding of four parts
MAX_BLOCKS = 1 << 20  # of each kind, which bounds the scheduler's memory and the time for a worker to join
OTHER_KIND_SHARE = 1 / 4  # of the bytes, for windows or snapshots. A prefix needs only its last ones.
INDEX_ONLY_SHARE = 1 / 64  # for the full kind, in a model that has no such layers
FILE_MODE = 0o600

Index = list[tuple[CacheKind, int, BlockHash]]


@dataclass(frozen=True)
class DiskLayout:
    kv_format: str
    block_bytes: dict[CacheKind, int]
    num_blocks: dict[CacheKind, int]

    @classmethod
    def plan(cls, kv_format: str, block_bytes: dict[CacheKind, int], max_bytes: int) -> "DiskLayout":
        """`block_bytes` has the full kind, and one other at most."""
        full_share = 1.0
        if len(block_bytes) > 1:
            full_share = 1 - OTHER_KIND_SHARE if block_bytes["full"] else INDEX_ONLY_SHARE
        num_blocks = {}
        for kind, size in block_bytes.items():
            kind_bytes = max(0, max_bytes - OVERHEAD_BYTES) * (full_share if kind == "full" else 1 - full_share)
            num_blocks[kind] = min(int(kind_bytes) // (size + INDEX_ENTRY.size), MAX_BLOCKS)
        return cls(kv_format, block_bytes, num_blocks)

    @cached_property
    def digest(self) -> str:
        return json_digest([FORMAT_VERSION, self.kv_format, self.block_bytes, self.num_blocks])


class DiskFile:
    """Any thread may read, and one may write. All but `read` raise OSError."""

    def __init__(self, path: Path, layout: DiskLayout) -> None:
        self.layout = layout
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, FILE_MODE)
        self._num_writes = 0
        self._index_offsets: dict[CacheKind, int] = {}
        self._data_offsets: dict[CacheKind, int] = {}
        offset = PAGE_BYTES
        for kind, num_blocks in layout.num_blocks.items():
            self._index_offsets[kind] = offset
            offset += round_up(num_blocks * INDEX_ENTRY.size, PAGE_BYTES)
        for kind, num_blocks in layout.num_blocks.items():
            self._data_offsets[kind] = offset
            offset += round_up(num_blocks * layout.block_bytes[kind], PAGE_BYTES)

        try:
            header = os.pread(self._descriptor, HEADER_FIELDS.size + CHECKSUM.size, 0)
            self.epoch: int = HEADER_FIELDS.unpack_from(header.ljust(HEADER_FIELDS.size))[-1]
            if header != self._header():
                self.clear(epoch=0)
        except OSError:
            os.close(self._descriptor)
            raise

    def read_index(self) -> Index:
        """The kind, block and hash of all that has been written, the oldest first."""
        written = []
        for kind, num_blocks in self.layout.num_blocks.items():
            index = os.pread(self._descriptor, num_blocks * INDEX_ENTRY.size, self._index_offsets[kind])
            entries = INDEX_ENTRY.iter_unpack(index[: len(index) - len(index) % INDEX_ENTRY.size])
            written += [
                (order, kind, block, block_hash) for block, (block_hash, order, _) in enumerate(entries) if order
            ]
        written.sort()
        # A damaged entry may have any number, so one that is near the end of the range is not counted on from.
        self._num_writes = max((order for order, *_ in written if order < 1 << 63), default=0)
        return [(kind, block, block_hash) for _, kind, block, block_hash in written]

    def read(self, kind: CacheKind, block: int, contents: Bytes) -> int | None:
        """Fill `contents`. Returns the checksum that they should have, or None if the disk fails."""
        try:
            entry = os.pread(self._descriptor, INDEX_ENTRY.size, self._index_offset(kind, block))
            os.preadv(self._descriptor, [contents.data], self._data_offset(kind, block))
        except OSError:
            return None
        return INDEX_ENTRY.unpack(entry)[-1] if len(entry) == INDEX_ENTRY.size else None

    def write(self, kind: CacheKind, block: int, block_hash: BlockHash, contents: Bytes, checksum: int) -> None:
        self._num_writes += 1
        os.pwrite(self._descriptor, contents.data, self._data_offset(kind, block))
        entry = INDEX_ENTRY.pack(block_hash, self._num_writes, checksum)
        os.pwrite(self._descriptor, entry, self._index_offset(kind, block))

    def clear(self, epoch: int) -> None:
        """Remove every block, and give its space back."""
        self.epoch = epoch
        os.ftruncate(self._descriptor, 0)
        os.pwrite(self._descriptor, self._header(), 0)
        os.fsync(self._descriptor)

    def _header(self) -> bytes:
        fields = HEADER_FIELDS.pack(MAGIC, FORMAT_VERSION, self.layout.digest.encode(), self.epoch)
        return fields + CHECKSUM.pack(xxhash.xxh3_64_intdigest(fields))

    def _index_offset(self, kind: CacheKind, block: int) -> int:
        return self._index_offsets[kind] + block * INDEX_ENTRY.size

    def _data_offset(self, kind: CacheKind, block: int) -> int:
        return self._data_offsets[kind] + block * self.layout.block_bytes[kind]
