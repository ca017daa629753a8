"""One group's KV blocks: who holds them, and which prefixes the others still cache."""

from collections import OrderedDict
from collections.abc import Iterable

from tokenbus_common.messages import Blocks


class BlockPool:
    """A block is held while its reference count is above zero. A free block keeps its key until it is taken."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * size
        self._free = OrderedDict.fromkeys(range(size))  # the front goes first: empty blocks, then the least recent
        self._keys: dict[int, bytes] = {}
        self._by_key: dict[bytes, int] = {}
        self._free_with_key = 0

    @property
    def free(self) -> int:
        return len(self._free)

    def usage(self) -> Blocks:
        return Blocks(used=self.size - self.free, cached=self._free_with_key, total=self.size)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def cost(self, hits: list[int], length: int) -> int:
        """How many free blocks a table of `length` blocks takes, if it begins with those hits."""
        return length - sum(1 for block in hits if self._references[block])

    def share(self, hits: list[int]) -> None:
        for block in hits:
            if not self._references[block]:
                del self._free[block]
                self._free_with_key -= 1
            self._references[block] += 1

    def take(self) -> int:
        block, _ = self._free.popitem(last=False)
        if (key := self._keys.pop(block, None)) is not None:
            del self._by_key[key]
            self._free_with_key -= 1
        self._references[block] = 1
        return block

    def name(self, block: int, key: bytes) -> None:
        """Offer a held, full block to later lookups. Of two with the same contents, the first keeps the key."""
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = block, key

    def release(self, table: list[int]) -> None:
        for block in reversed(table):  # a prefix is of use without its tail, so the tail is evicted first
            self._references[block] -= 1
            if not self._references[block]:
                self._free[block] = None
                if block in self._keys:
                    self._free_with_key += 1
                else:
                    self._free.move_to_end(block, last=False)
