"""One copy of blocks into a group's device, and the blocks that are held for it at both ends."""

from tokenbus_common.protocol.kv_transfer import BlockHash, CacheKind, FetchDone
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.kv_cache.offload import TieredBlockPool
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import Sequence

HashesByKind = dict[CacheKind, list[BlockHash]]


class BlockCopy:
    """Allocates the target's blocks for `wanted`. They have no hashes until every rank has filled them.

    `kept` are the target's other blocks of the same prefix, which must not be evicted meanwhile.
    """

    def __init__(
        self,
        sequence: Sequence,
        source: GroupScheduler,
        target: GroupScheduler,
        wanted: HashesByKind,
        kept: HashesByKind,
        now: float,
    ) -> None:
        self.route = sequence.route  # Whose gateway counts the blocks.
        self.source = source
        self.target = target
        self.num_bytes = sum(len(hashes) * target.block_bytes(kind) for kind, hashes in wanted.items())
        self.start_time = now
        self.unblocked_time = now  # When the steps ahead of the copy had finished at both ends.
        self.max_seconds = 0.0  # After `unblocked_time`, until the copy is cancelled.
        self.pending_ranks = set(target.member_ids)
        self.seconds = 0.0  # Of the slowest rank.
        self.failure: str | None = None
        self.missing: dict[CacheKind, dict[BlockHash, None]] = {kind: {} for kind in wanted}
        self._held: dict[BlockPool, list[int]] = {}

        for kind, hashes in wanted.items():
            self._hold(source.cache.kinds[kind], hashes)
        if not source.is_draining and source.info.phase != "prefill":
            # A lender's own streams come first. Its blocks now count as recently used, and an eviction is a miss.
            self.release()

        self.blocks: dict[CacheKind, dict[BlockHash, int]] = {}
        for kind, hashes in wanted.items():
            self._hold(target.cache.kinds[kind], kept[kind])
            pool = target.cache.kinds[kind].device
            self.blocks[kind] = {block_hash: pool.allocate() for block_hash in hashes}
            self._held.setdefault(pool, []).extend(self.blocks[kind].values())

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self.blocks.values()))

    def add_answer(self, rank_id: str, done: FetchDone) -> None:
        self.pending_ranks.remove(rank_id)
        self.seconds = max(self.seconds, done.seconds)
        self.failure = self.failure or done.failure
        for kind, hashes in done.missing.items():
            self.missing[kind] |= dict.fromkeys(hashes)

    def cache_filled_blocks(self) -> int:
        """Returns how many there are. Full-attention blocks after a gap are of no use, and are left out."""
        num_cached = 0
        for kind, blocks in self.blocks.items():
            for block_hash, block in blocks.items():
                if block_hash not in self.missing[kind]:
                    self.target.cache.kinds[kind].device.set_hash(block, block_hash)
                    num_cached += 1
                elif kind == "full":
                    break
        return num_cached

    def forget_missing_on_disk(self) -> None:
        """A block that was never written or is damaged is then written again when it is next computed."""
        for kind, hashes in self.missing.items():
            for block_hash in hashes:
                self.source.cache.kinds[kind].disk.discard(block_hash)

    def release(self) -> None:
        for pool, blocks in self._held.items():
            pool.release(blocks)
        self._held = {}

    def _hold(self, tiers: TieredBlockPool, hashes: list[BlockHash]) -> None:
        """A block on disk is only marked as recently used. If it is overwritten all the same, its reader notices."""
        for block_hash in hashes:
            if block_hash in tiers:
                pool = tiers.device if block_hash in tiers.device else tiers.host
                self._held.setdefault(pool, []).append(pool.acquire_cached(block_hash))
            elif block_hash in tiers.disk:
                tiers.disk.store(block_hash)
