"""Reading this rank's cached blocks by their hashes, from any tier, and writing fetched ones to the device."""

import numpy as np
import torch

from tokenbus_common.digest import json_digest
from tokenbus_common.protocol.kv_transfer import BlockHash, CacheKind
from tokenbus_worker.batching.block_memory import BlockMemory
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.kv_transfer.disk_file import DiskFile
from tokenbus_worker.kv_transfer.mirror import CachedBlock, CacheMirror
from tokenbus_worker.kv_transfer.piece import Bytes, Piece, checksum


class BlockStore:
    """For any thread but the main one."""

    def __init__(self, device: Device, memories: dict[CacheKind, BlockMemory], group_format: str, rank: int) -> None:
        self.mirror = CacheMirror()
        self.disk: DiskFile | None = None
        self.block_bytes = {kind: memory.block_bytes for kind, memory in memories.items()}
        self.kv_format = json_digest([group_format, rank, self.block_bytes])
        self._device = device
        self._memories = memories

    def read(self, kind: CacheKind, block_hashes: list[BlockHash], from_disk: bool = True) -> Piece:
        """A block from disk comes with its stored checksum, so it is checked only where it is used."""
        entries = [self.mirror.find(kind, block_hash) for block_hash in block_hashes]
        if not from_disk:
            entries = [entry if entry and entry.tier != "disk" else None for entry in entries]
        contents = self._read_device_blocks(kind, entries)
        checksums = [
            self._read_row(entry, row) if entry else None for entry, row in zip(entries, contents, strict=True)
        ]
        return Piece(contents, checksums)

    def intact_rows(self, kind: CacheKind, block_hashes: list[BlockHash], piece: Piece) -> list[int]:
        return [
            row
            for row, (block_hash, expected) in enumerate(zip(block_hashes, piece.checksums, strict=True))
            if expected is not None and expected == checksum(self.kv_format, kind, block_hash, piece.contents[row])
        ]

    @torch.inference_mode()
    def write(self, kind: CacheKind, blocks: list[int], contents: Bytes) -> None:
        if not contents.size:
            return
        place = self._device.place
        with self._device.background_queue():
            self._memories[kind].scatter(torch.tensor(blocks, device=place), torch.from_numpy(contents).to(place))

    @torch.inference_mode()
    def _read_device_blocks(self, kind: CacheKind, entries: list[CachedBlock | None]) -> Bytes:
        """A row for every entry. Those of the other entries are zero, so that no other block's bytes are sent."""
        blocks = {row: entry.block for row, entry in enumerate(entries) if entry and entry.tier == "device"}
        shape = (len(entries), self.block_bytes[kind])
        if not blocks or not self.block_bytes[kind]:
            return np.zeros(shape, np.uint8)
        with self._device.background_queue():
            indices = torch.tensor(list(blocks.values()), device=self._device.place)
            gathered = self._memories[kind].gather(indices).cpu().numpy()
        if len(blocks) == len(entries):
            return gathered
        contents = np.zeros(shape, np.uint8)
        contents[list(blocks)] = gathered
        return contents

    def _read_row(self, entry: CachedBlock, row: Bytes) -> int | None:
        """Fill the row unless it is a device's. Returns its checksum, or None if the block was lost meanwhile."""
        if entry.tier == "disk":
            return self.disk.read(entry.kind, entry.block, row) if self.disk else None
        if entry.tier == "host" and row.size:
            row[:] = self._memories[entry.kind].host_blocks[entry.block].numpy()
        return checksum(self.kv_format, entry.kind, entry.block_hash, row) if entry.is_current else None
