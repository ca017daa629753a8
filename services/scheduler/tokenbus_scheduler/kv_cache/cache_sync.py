"""Keeps a group's ranks told of the hashes of their blocks, and takes those over from ranks that join again."""

from tokenbus_common.protocol.kv_transfer import BlockHash, CacheInventory, CacheUpdate, Fetch, HashChanges, Tier
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.kv_cache.prefix_cache import PrefixCache


class CacheSync:
    """Collects the CacheUpdate of a group's next step."""

    def __init__(self, cache: PrefixCache, num_ranks: int) -> None:
        self.is_urgent = False  # Whether the update should not wait for a step with a batch.
        self._pools = [(kind, tier, pool) for kind, tiers in cache.kinds.items() for tier, pool in tiers.pools.items()]
        self._cache = cache
        self._num_ranks = num_ranks
        self._disk_inventories: list[CacheInventory] = []  # Until every rank has its disk.
        self._epoch = 0
        self._fetches: dict[int, Fetch] = {}
        self._cancelled_ids: list[int] = []

    @property
    def has_update(self) -> bool:
        return self.is_urgent or any(pool.changes for _, _, pool in self._pools)

    def restore(self, inventories: list[CacheInventory], epoch: int) -> None:
        """Cache what all ranks hold. A rank that has missed a reset holds nothing."""
        self._epoch = epoch
        self.is_urgent = True  # The first step also tells each rank that its group has formed.
        self._restore_tiers(inventories, ("device", "host"))
        for inventory in inventories:
            if inventory.has_disk:
                self.add_disk(inventory)

    def add_disk(self, inventory: CacheInventory) -> None:
        """The group uses its disks once every rank has one."""
        self._disk_inventories.append(inventory)
        if len(self._disk_inventories) == self._num_ranks:
            self._restore_tiers(self._disk_inventories, ("disk",))
            self._disk_inventories = []
            self._cache.has_disk = self._cache.tiers.disk.num_blocks > 0

    def _restore_tiers(self, inventories: list[CacheInventory], tiers: tuple[Tier, ...]) -> None:
        current = [inventory.hashes if inventory.epoch == self._epoch else {} for inventory in inventories]
        for kind, tier, pool in self._pools:
            if tier in tiers:
                _restore_pool(pool, [hashes.get(kind, {}).get(tier, {}) for hashes in current])

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self.is_urgent = True

    def start_fetch(self, fetch: Fetch) -> None:
        self._fetches[fetch.id] = fetch
        self.is_urgent = True

    def cancel_fetch(self, fetch_id: int) -> None:
        if not self._fetches.pop(fetch_id, None):
            self._cancelled_ids.append(fetch_id)
            self.is_urgent = True

    def take_update(self) -> CacheUpdate | None:
        """For a step that is being sent."""
        hashes: HashChanges = {}
        for kind, tier, pool in self._pools:
            if pool.changes:
                hashes.setdefault(kind, {})[tier] = pool.changes
                pool.changes = {}
        if not hashes and not self.is_urgent:
            return None
        fetches = list(self._fetches.values())
        update = CacheUpdate(cancelled_fetch_ids=self._cancelled_ids, epoch=self._epoch, hashes=hashes, fetches=fetches)
        self.is_urgent = False
        self._fetches = {}
        self._cancelled_ids = []
        return update


def _restore_pool(pool: BlockPool, hashes_by_rank: list[dict[int, BlockHash]]) -> None:
    agreed, *others = hashes_by_rank
    for hashes in others:
        agreed = {block: block_hash for block, block_hash in agreed.items() if hashes.get(block) == block_hash}
    pool.restore(agreed)
    # The pool takes every other block for empty, and would not tell a rank to forget it before it is written.
    for hashes in hashes_by_rank:
        pool.changes |= {block: None for block in hashes if block not in agreed}
