"""One kind of a group's blocks in three tiers: the device, the host (CPU offload) and the disk.

A worker makes all of a step's swaps out at once, then all its swaps in, and then computes. So a block can go out and
come back in one step, but a host block that a step reads must not be written by the same step.
"""

from tokenbus_common.protocol.kv_transfer import BlockHash, Tier
from tokenbus_scheduler.kv_cache.block_pool import BlockPool

BlockCopies = list[tuple[int, int]]  # (source, destination)


class TieredBlockPool:
    """A block that is evicted from the device is swapped out to the host.

    A block that is swapped in stays on the host too, so that its next eviction needs no copy.
    A block on disk is no hit until it has been fetched. The workers fill it by themselves once it has a hash.
    """

    def __init__(self, num_blocks: int, num_host_blocks: int, num_disk_blocks: int = 0) -> None:
        on_evict = self._swap_out if num_host_blocks else None
        self.device = BlockPool(num_blocks, on_evict)
        self.host = BlockPool(num_host_blocks)
        self.disk = BlockPool(num_disk_blocks)
        self.pools: dict[Tier, BlockPool] = {"device": self.device, "host": self.host, "disk": self.disk}
        # Device blocks by host block, so a step that evicts more than the host holds makes only the last copy to each.
        self._swaps_out: dict[int, int] = {}
        self._swaps_in: BlockCopies = []  # Their host blocks stay in use until the step is sent.

    def __contains__(self, block_hash: BlockHash) -> bool:
        return block_hash in self.device or block_hash in self.host

    def is_in_any_tier(self, block_hash: BlockHash) -> bool:
        return block_hash in self.device or block_hash in self.host or block_hash in self.disk

    def write_through(self, block_hashes: list[BlockHash]) -> None:
        """Keep on disk those of a prefix's blocks that are worth it. Its tail will be evicted from there first."""
        worth_keeping = [each for each in block_hashes if each in self and not self.device.is_expendable(each)]
        for block_hash in reversed(worth_keeping[: self.disk.num_blocks]):
            self.disk.store(block_hash)

    def allocate_block_table(self, hits: list[BlockHash], num_blocks: int) -> list[int]:
        """A table of `num_blocks` device blocks that begins with the cached blocks `hits`, from either tier."""
        # Every hit is acquired before any block is allocated, since allocating evicts in both tiers.
        device_blocks = {hit: self.device.acquire_cached(hit) for hit in hits if hit in self.device}
        host_blocks = {hit: self.host.acquire_cached(hit) for hit in hits if hit not in device_blocks}
        for block_hash, host_block in host_blocks.items():
            block = self.device.allocate()
            self.device.set_hash(block, block_hash)
            device_blocks[block_hash] = block
            self._swaps_in.append((host_block, block))
        cached_blocks = [device_blocks[hit] for hit in hits]
        new_blocks = [self.device.allocate() for _ in range(num_blocks - len(hits))]
        return cached_blocks + new_blocks

    def take_swaps(self) -> tuple[BlockCopies, BlockCopies]:
        """The pending swaps out and swaps in, for a step that is being sent."""
        swaps_out = [(block, host_block) for host_block, block in self._swaps_out.items()]
        swaps_in = self._swaps_in
        self.host.release([host_block for host_block, _ in swaps_in])
        self._swaps_out = {}
        self._swaps_in = []
        return swaps_out, swaps_in

    def reset_hashes(self) -> int:
        """Returns how many blocks were cached, in all tiers together."""
        return sum(pool.reset_hashes() for pool in self.pools.values())

    def _swap_out(self, block: int, block_hash: BlockHash) -> None:
        if not self.host.num_free:
            return
        host_block = self.host.store(block_hash)
        if host_block is not None:
            self._swaps_out[host_block] = block
