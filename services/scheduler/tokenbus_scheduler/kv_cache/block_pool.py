"""The block allocator: a pool of numbered blocks with reference counts, block hashes and LRU eviction.

The KV blocks on the device, on the host and on disk, and the slots of the state cache, are each such a pool.
"""

from collections import OrderedDict
from collections.abc import Callable

from tokenbus_common.protocol.control import BlockUsage
from tokenbus_common.protocol.kv_transfer import BlockHash


class BlockPool:
    """A block is in use while its reference count is above zero. A free block stays cached until it is allocated.

    `on_evict` is called with a cached block and its hash when the block is allocated for other contents.
    """

    def __init__(self, num_blocks: int, on_evict: Callable[[int, BlockHash], None] | None = None) -> None:
        self.num_blocks = num_blocks
        self._on_evict = on_evict
        self._ref_counts = [0] * num_blocks
        # Blocks are allocated from the front: first the empty ones, then the least recently used.
        self._free_blocks = OrderedDict.fromkeys(range(num_blocks))
        # Those of the free cached blocks that are unlikely to be hit. They are evicted before the others.
        self._expendable_blocks: OrderedDict[int, None] = OrderedDict()
        self._hash_by_block: dict[int, BlockHash] = {}
        self._block_by_hash: dict[BlockHash, int] = {}
        self._num_free_cached = 0
        self.changes: dict[int, BlockHash | None] = {}  # By block: the hashes that the workers have yet to learn of.

    def __contains__(self, block_hash: BlockHash) -> bool:
        return block_hash in self._block_by_hash

    @property
    def num_free(self) -> int:
        return len(self._free_blocks)

    def usage(self) -> BlockUsage:
        return BlockUsage(used=self.num_blocks - self.num_free, cached=self._num_free_cached, total=self.num_blocks)

    def is_in_use(self, block_hash: BlockHash) -> bool:
        """Whether a block with this hash can be shared without using up a free block."""
        block = self._block_by_hash.get(block_hash)
        return block is not None and self._ref_counts[block] > 0

    def is_expendable(self, block_hash: BlockHash) -> bool:
        return self._block_by_hash.get(block_hash) in self._expendable_blocks

    def allocate(self) -> int:
        """Take a free block, evicting whatever it has cached. The caller must know that one is free."""
        if self._expendable_blocks and next(iter(self._free_blocks)) in self._hash_by_block:
            block, _ = self._expendable_blocks.popitem(last=False)
            del self._free_blocks[block]
        else:
            block, _ = self._free_blocks.popitem(last=False)
        evicted_hash = self._hash_by_block.pop(block, None)
        if evicted_hash is not None:
            del self._block_by_hash[evicted_hash]
            self.changes[block] = None
            self._num_free_cached -= 1
            if self._on_evict:
                self._on_evict(block, evicted_hash)
        self._ref_counts[block] = 1
        return block

    def acquire_cached(self, block_hash: BlockHash) -> int:
        """Take a reference to the block with this hash."""
        block = self._block_by_hash[block_hash]
        if not self._ref_counts[block]:
            del self._free_blocks[block]
            self._expendable_blocks.pop(block, None)
            self._num_free_cached -= 1
        self._ref_counts[block] += 1
        return block

    def release(self, block_table: list[int]) -> None:
        """Drop one reference to each block."""
        for block in reversed(block_table):  # A prefix is useful without its tail, so the tail is evicted first.
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            self._free_blocks[block] = None
            if block in self._hash_by_block:
                self._num_free_cached += 1
            else:
                self._free_blocks.move_to_end(block, last=False)

    def release_expendable(self, block: int) -> None:
        """Drop one reference. If it is the last, the block stays cached only while there are empty blocks."""
        self.release([block])
        if not self._ref_counts[block] and block in self._hash_by_block:
            self._expendable_blocks[block] = None

    def set_hash(self, block: int, block_hash: BlockHash) -> None:
        """Cache a full block that is in use. Of two equal blocks, the earlier keeps the hash unless it is free."""
        if block_hash in self._block_by_hash:
            self.discard(block_hash)
        if self._block_by_hash.setdefault(block_hash, block) == block:
            self._hash_by_block[block] = block_hash
            self.changes[block] = block_hash

    def restore(self, hashes: dict[int, BlockHash]) -> None:
        """Cache what a new pool's blocks hold already, the oldest first. The workers must forget what does not fit."""
        for block, block_hash in hashes.items():
            if block >= self.num_blocks or block_hash in self._block_by_hash:
                self.changes[block] = None
                continue
            self._hash_by_block[block] = block_hash
            self._block_by_hash[block_hash] = block
            self._free_blocks.move_to_end(block)
            self._num_free_cached += 1

    def store(self, block_hash: BlockHash) -> int | None:
        """Make the hash the most recently used. If it is new, returns the free block that the caller must fill."""
        if block_hash in self._block_by_hash:
            self.release([self.acquire_cached(block_hash)])
            return None
        block = self.allocate()
        self.set_hash(block, block_hash)
        self.release([block])
        return block

    def discard(self, block_hash: BlockHash) -> None:
        """Empty the block with this hash, if there is one and it is free."""
        block = self._block_by_hash.get(block_hash)
        if block is None or self._ref_counts[block]:
            return
        del self._block_by_hash[block_hash]
        del self._hash_by_block[block]
        self.changes[block] = None
        self._expendable_blocks.pop(block, None)
        self._num_free_cached -= 1
        self._free_blocks.move_to_end(block, last=False)

    def reset_hashes(self) -> int:
        """Forget every block hash. Returns how many there were."""
        num_hashes = len(self._hash_by_block)
        self._hash_by_block = {}
        self._block_by_hash = {}
        self.changes = {}  # The workers learn of a reset from the cache's epoch.
        self._expendable_blocks.clear()
        self._num_free_cached = 0
        return num_hashes
