"""Prefix caching for one group: which cached blocks a sequence starts from, and which of its own others may reuse."""

from bisect import bisect_left
from itertools import takewhile
from typing import NamedTuple

from tokenbus_common.protocol.control import BlockUsage, Capacity
from tokenbus_common.protocol.kv_transfer import BlockHash, CacheKind
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_scheduler.kv_cache.offload import TieredBlockPool
from tokenbus_scheduler.kv_cache.state_cache import StateCache
from tokenbus_scheduler.kv_cache.window_cache import WindowCache
from tokenbus_scheduler.sequence import Sequence, num_blocks_for


class PrefillCost(NamedTuple):
    num_blocks: int  # Free blocks that the sequence would take.
    num_tokens: int  # Tokens that the sequence would have to compute.
    num_window_blocks: int = 0  # Free blocks for sliding-window layers that it would take.


class PrefixCache:
    """A group's KV blocks in every tier, for each kind of layer, and a hybrid model's state cache."""

    def __init__(self, capacity: Capacity) -> None:
        self.tiers = TieredBlockPool(capacity.num_blocks, capacity.num_host_blocks, capacity.num_disk_blocks)
        self.pool = self.tiers.device
        # Without offload, a lookup is quicker in the device's pool alone.
        self._cached = self.tiers if capacity.num_host_blocks else self.pool
        self.state_cache = StateCache(capacity) if capacity.num_state_slots else None
        self.window_cache = WindowCache(capacity) if capacity.num_window_blocks else None
        self._other_cache = self.state_cache or self.window_cache  # No model has both.
        self._other_kind: CacheKind = "state" if self.state_cache else "window"
        self.kinds: dict[CacheKind, TieredBlockPool] = {"full": self.tiers}
        if self._other_cache:
            self.kinds[self._other_kind] = self._other_cache.tiers
        self.has_disk = False  # Until every rank has opened its file.
        self._has_full_attention = capacity.has_full_attention
        self.max_seq_len = capacity.num_blocks * BLOCK_SIZE
        if self.window_cache and not self.window_cache.holds_any_length:
            self.max_seq_len = min(self.max_seq_len, capacity.num_window_blocks * BLOCK_SIZE)

    def usage(self) -> BlockUsage:
        """Of the full-attention layers' blocks, or of the sliding-window layers' in a model that has no others."""
        if self.window_cache and not self._has_full_attention:
            return self.window_cache.pool.usage()
        return self.pool.usage()

    def estimate_cost(self, sequence: Sequence) -> PrefillCost:
        """What admitting the sequence would cost.

        Binary search, as placement calls this for every group. A prefix is evicted from its end, so a gap in a cached
        prefix is rare, and only understates the cost.
        """
        block_hashes = sequence.reusable_hashes()
        seq_len = len(sequence.token_ids)
        if not block_hashes or block_hashes[0] not in self._cached:
            return PrefillCost(num_blocks_for(seq_len), seq_len, self._num_window_blocks(sequence, hits=[]))
        num_cached = bisect_left(block_hashes, True, key=lambda block_hash: block_hash not in self._cached)
        hits = self._resumable_prefix(block_hashes[:num_cached])
        num_shared = bisect_left(hits, True, key=lambda block_hash: not self.pool.is_in_use(block_hash))
        num_tokens = seq_len - len(hits) * BLOCK_SIZE
        return PrefillCost(num_blocks_for(seq_len) - num_shared, num_tokens, self._num_window_blocks(sequence, hits))

    def num_lendable_blocks(self, block_hashes: list[BlockHash]) -> int:
        """The longest part of this prefix that could be resumed from any tier. A gap may go unseen, as above."""
        if not block_hashes or not self.tiers.is_in_any_tier(block_hashes[0]):
            return 0
        num_cached = bisect_left(block_hashes, True, key=lambda block_hash: not self.tiers.is_in_any_tier(block_hash))
        return len(self.lendable_prefix(block_hashes[:num_cached]))

    def lendable_prefix(self, cached: list[BlockHash]) -> list[BlockHash]:
        """The longest part of a cached prefix for which some tier has the window or the snapshot as well."""
        other_cache = self._other_cache
        return other_cache.resumable_prefix(cached, other_cache.tiers.is_in_any_tier) if other_cache else cached

    def hashes_to_resume(self, prefix: list[BlockHash]) -> dict[CacheKind, list[BlockHash]]:
        """All blocks that a sequence needs in order to go on after this prefix."""
        hashes: dict[CacheKind, list[BlockHash]] = {"full": prefix}
        if self._other_cache:
            hashes[self._other_kind] = self._other_cache.hashes_to_resume(prefix)
        return hashes

    def num_hit_tokens(self, sequence: Sequence) -> int:
        """Exactly where `admit` would now let the sequence begin."""
        return len(self._resumable_prefix(self._cached_prefix(sequence))) * BLOCK_SIZE

    def admit(self, sequence: Sequence) -> bool:
        """Allocate blocks for all the sequence's tokens, and a state slot.

        Returns False, with nothing allocated, if blocks are short or the next step takes a snapshot worth waiting for.
        """
        cached = self._cached_prefix(sequence)
        hits = self._resumable_prefix(cached)
        num_blocks = num_blocks_for(len(sequence.token_ids))
        num_shared = sum(map(self.pool.is_in_use, hits))
        if num_blocks - num_shared > self.pool.num_free:
            return False
        if self.window_cache and self._num_window_blocks(sequence, hits) > self.window_cache.pool.num_free:
            return False
        if self.state_cache and not self.state_cache.can_admit():
            return False
        if self.state_cache and self.state_cache.will_snapshot_any(cached[len(hits) :]):
            return False

        sequence.block_table = self.tiers.allocate_block_table(hits, num_blocks)
        sequence.num_computed_tokens = len(hits) * BLOCK_SIZE
        sequence.num_hashed_blocks = len(hits)
        sequence.cacheable = not sequence.is_embedding
        if self.state_cache:
            self.state_cache.admit(sequence, hits, num_cached_blocks=len(cached))
        if self.window_cache:
            self.window_cache.admit(sequence, hits, num_cached_blocks=len(cached))
        return True

    def cache_full_blocks(self, sequence: Sequence, num_tokens: int) -> None:
        """Cache the full blocks within the first `num_tokens` tokens, which must be scheduled and not be drafts."""
        if num_tokens // BLOCK_SIZE > sequence.num_hashed_blocks and sequence.cacheable:
            for block_hash in sequence.block_hashes(num_tokens, sequence.num_hashed_blocks):
                self.pool.set_hash(sequence.block_table[sequence.num_hashed_blocks], block_hash)
                if self.window_cache:
                    self.window_cache.set_hash(sequence, sequence.num_hashed_blocks, block_hash)
                # A prefix that is longer than the disk would evict its own beginning.
                if self.has_disk and sequence.num_hashed_blocks < self.tiers.disk.num_blocks:
                    self.tiers.disk.store(block_hash)
                sequence.num_hashed_blocks += 1

    def write_through(self, sequence: Sequence) -> None:
        """Keep on disk all that the sequence would need to go on from here, and mark it as recently used."""
        if self.has_disk and sequence.cacheable:
            block_hashes = sequence.block_hashes(sequence.num_hashed_blocks * BLOCK_SIZE)
            for tiers in self.kinds.values():
                tiers.write_through(block_hashes)

    def release(self, sequence: Sequence) -> None:
        self.write_through(sequence)
        self.pool.release(sequence.block_table)
        if self.state_cache:
            self.state_cache.pool.release([sequence.state_slot])
        if self.window_cache:
            self.window_cache.pool.release(sequence.window_block_table)

    def reset_hashes(self) -> int:
        """Forget every block hash. Returns how many KV blocks were cached, in all tiers together."""
        num_blocks = {kind: tiers.reset_hashes() for kind, tiers in self.kinds.items()}
        return num_blocks["full" if self._has_full_attention else "window"]

    def _num_window_blocks(self, sequence: Sequence, hits: list[BlockHash]) -> int:
        return self.window_cache.num_blocks_to_admit(sequence, hits) if self.window_cache else 0

    def _cached_prefix(self, sequence: Sequence) -> list[BlockHash]:
        return list(takewhile(self._cached.__contains__, sequence.reusable_hashes()))

    def _resumable_prefix(self, cached: list[BlockHash]) -> list[BlockHash]:
        other_cache = self._other_cache
        return other_cache.resumable_prefix(cached, other_cache.tiers.__contains__) if other_cache else cached
