"""The hashes of the blocks that this rank holds, as the scheduler has announced them.

A block loses its entry before any step that writes it is launched, and an entry counts only once its step has finished.
So a thread may copy a block at any time, and has the right contents if the entry is still current afterwards.
"""

from collections import deque
from dataclasses import dataclass
from typing import get_args

from tokenbus_common.protocol.kv_transfer import BlockHash, CacheInventory, CacheKind, CacheUpdate, Tier

TIERS: tuple[Tier, ...] = get_args(Tier)  # from the fastest to the slowest


@dataclass(eq=False, slots=True)
class CachedBlock:
    kind: CacheKind
    tier: Tier
    block: int
    block_hash: BlockHash
    is_written: bool = False  # whether the step that brought the hash has finished
    is_current: bool = True  # whether the block still has this hash


class CacheMirror:
    """Only the main thread changes it. Any thread may call `find` and `can_answer`."""

    def __init__(self) -> None:
        self.epoch = 0
        self.num_finished_steps = 0
        self._by_block: dict[tuple[CacheKind, Tier, int], CachedBlock] = {}  # the oldest first
        self._by_hash: dict[tuple[CacheKind, Tier, BlockHash], CachedBlock] = {}
        self._unfinished: deque[list[CachedBlock]] = deque()  # the new entries of each step that has not finished

    def find(self, kind: CacheKind, block_hash: BlockHash) -> CachedBlock | None:
        """In the fastest tier where the block is written."""
        for tier in TIERS:
            entry = self._by_hash.get((kind, tier, block_hash))
            if entry and entry.is_written:
                return entry
        return None

    def can_answer(self, kind: CacheKind, block_hashes: list[BlockHash], num_steps: int) -> bool:
        """False if one of the blocks is not here, but may come with one of the first `num_steps` steps."""
        return self.num_finished_steps >= num_steps or all(self.find(kind, block_hash) for block_hash in block_hashes)

    def receive_step(self, update: CacheUpdate | None) -> None:
        added = []
        if update:
            self.advance_epoch(update.epoch)
            for kind, tiers in update.hashes.items():
                for tier, hashes in tiers.items():
                    for block, block_hash in hashes.items():
                        if old := self._by_block.get((kind, tier, block)):
                            self._remove(old)
                        if block_hash:
                            added.append(self.add(CachedBlock(kind, tier, block, block_hash)))
        self._unfinished.append(added)

    def finish_step(self) -> list[CachedBlock]:
        """Returns the entries that count from now on."""
        added = self._unfinished.popleft()
        for entry in added:
            entry.is_written = True
        self.num_finished_steps += 1
        return added

    def abandon_steps(self) -> None:
        """The connection is lost. Nothing is known of what the unfinished steps have written."""
        for added in self._unfinished:
            for entry in added:
                if entry.is_current:
                    self._remove(entry)
        self._unfinished.clear()
        self.num_finished_steps = 0

    def advance_epoch(self, epoch: int) -> None:
        """Forget every block if the epoch is a later one."""
        if epoch > self.epoch:
            self.epoch = epoch
            for entry in list(self._by_block.values()):
                self._remove(entry)

    def add(self, entry: CachedBlock) -> CachedBlock:
        self._by_block[entry.kind, entry.tier, entry.block] = entry
        self._by_hash[entry.kind, entry.tier, entry.block_hash] = entry
        return entry

    def mark_recent(self, blocks: list[int]) -> None:
        """Make a sequence's device blocks the newest, with its first block last."""
        for block in reversed(blocks):
            if entry := self._by_block.pop(("full", "device", block), None):
                self._by_block["full", "device", block] = entry

    def inventory(self, tiers: tuple[Tier, ...] = TIERS, has_disk: bool = False) -> CacheInventory:
        """No unfinished step may have changed these tiers."""
        hashes: dict[CacheKind, dict[Tier, dict[int, BlockHash]]] = {}
        for entry in self._by_block.values():
            if entry.tier in tiers:
                hashes.setdefault(entry.kind, {}).setdefault(entry.tier, {})[entry.block] = entry.block_hash
        return CacheInventory(epoch=self.epoch, hashes=hashes, has_disk=has_disk)

    def _remove(self, entry: CachedBlock) -> None:
        entry.is_current = False
        del self._by_block[entry.kind, entry.tier, entry.block]
        key = (entry.kind, entry.tier, entry.block_hash)
        if self._by_hash.get(key) is entry:  # The hash may have gone to another block already.
            del self._by_hash[key]
