"""A pool of numbered blocks: who holds them, and which keys the others still cache.

Device blocks, host blocks and the places of the state cache are each such a pool.
"""

from collections import OrderedDict
from collections.abc import Callable

from tokenbus_common.protocol.control import BlockUsage


class BlockPool:
    """A block is held while its reference count is above zero. A free block keeps its key until it is taken."""

    def __init__(self, size: int, on_evict: Callable[[int, bytes], None] | None = None) -> None:
        self.size = size
        self._on_evict = on_evict
        self._references = [0] * size
        self._free = OrderedDict.fromkeys(range(size))  # the front goes first: empty blocks, then the least recent
        self._keys: dict[int, bytes] = {}
        self._by_key: dict[bytes, int] = {}
        self._free_with_key = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    @property
    def free(self) -> int:
        return len(self._free)

    def usage(self) -> BlockUsage:
        return BlockUsage(used=self.size - self.free, cached=self._free_with_key, total=self.size)

    def holds(self, key: bytes) -> bool:
        """Whether its block can be shared without using up a free one."""
        return key in self._by_key and self._references[self._by_key[key]] > 0

    def acquire_cached(self, key: bytes) -> int:
        block = self._by_key[key]
        if not self._references[block]:
            del self._free[block]
            self._free_with_key -= 1
        self._references[block] += 1
        return block

    def allocate(self) -> int:
        block, _ = self._free.popitem(last=False)
        if (key := self._keys.pop(block, None)) is not None:
            del self._by_key[key]
            self._free_with_key -= 1
            if self._on_evict:
                self._on_evict(block, key)
        self._references[block] = 1
        return block

    def set_hash(self, block: int, key: bytes) -> None:
        """Offer a held, full block. Of two with the same contents, the first keeps the key unless it is free."""
        if key in self._by_key:
            self.drop(key)
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def store(self, key: bytes) -> int | None:
        """Make the key the most recent. If it is new, returns the free block that the caller must fill."""
        known = key in self._by_key
        block = self.acquire_cached(key) if known else self.allocate()
        self.set_hash(block, key)
        self.release([block])
        return None if known else block

    def release(self, table: list[int]) -> None:
        for block in reversed(table):  # a prefix is of use without its tail, so the tail is evicted first
            self._references[block] -= 1
            if not self._references[block]:
                self._free[block] = None
                if block in self._keys:
                    self._free_with_key += 1
                else:
                    self._free.move_to_end(block, last=False)

    def drop(self, key: bytes) -> None:
        """Empty the key's block, if it has one that is free."""
        if (block := self._by_key.get(key)) is not None and not self._references[block]:
            del self._by_key[key], self._keys[block]
            self._free_with_key -= 1
            self._free.move_to_end(block, last=False)

    def reset_hashes(self) -> int:
        """Drop every key, and say how many there were."""
        count = len(self._keys)
        self._keys, self._by_key, self._free_with_key = {}, {}, 0
        return count
