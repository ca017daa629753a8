"""Prefix caching for one group: which cached blocks a sequence starts from, and which of its own others may reuse."""

from bisect import bisect_left
from itertools import takewhile
from typing import NamedTuple

from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_scheduler.block_hash import BlockHash
from tokenbus_scheduler.kv_cache.offload import TieredBlockPool
from tokenbus_scheduler.kv_cache.state_cache import StateCache
from tokenbus_scheduler.sequence import Sequence, num_blocks_for


class PrefillCost(NamedTuple):
    num_blocks: int  # Free blocks that the sequence would take.
    num_tokens: int  # Tokens that the sequence would have to compute.


class PrefixCache:
    """A group's KV blocks on the device and on the host, and the state cache of a hybrid model."""

    def __init__(self, capacity: Capacity) -> None:
        self.tiers = TieredBlockPool(capacity)
        self.pool = self.tiers.device
        # Without offload, a lookup is quicker in the device's pool alone.
        self._cached = self.tiers if capacity.num_host_blocks else self.pool
        self.state_cache = StateCache(capacity.num_state_slots) if capacity.num_state_slots else None

    def estimate_cost(self, sequence: Sequence) -> PrefillCost:
        """What admitting the sequence would cost.

        Binary search, as placement calls this for every group. A prefix is evicted from its end, so a gap in a cached
        prefix is rare, and only understates the cost.
        """
        block_hashes = self._reusable_hashes(sequence)
        seq_len = len(sequence.token_ids)
        if not block_hashes or block_hashes[0] not in self._cached:
            return PrefillCost(num_blocks_for(seq_len), seq_len)
        num_cached = bisect_left(block_hashes, True, key=lambda block_hash: block_hash not in self._cached)
        hits = self._resumable_prefix(block_hashes[:num_cached])
        num_shared = bisect_left(hits, True, key=lambda block_hash: not self.pool.is_in_use(block_hash))
        return PrefillCost(num_blocks_for(seq_len) - num_shared, seq_len - len(hits) * BLOCK_SIZE)

    def admit(self, sequence: Sequence) -> bool:
        """Allocate blocks for all the sequence's tokens, and a state slot.

        Returns False, with nothing allocated, if blocks are short or the next step takes a snapshot worth waiting for.
        """
        cached = list(takewhile(self._cached.__contains__, self._reusable_hashes(sequence)))
        hits = self._resumable_prefix(cached)
        num_blocks = num_blocks_for(len(sequence.token_ids))
        num_shared = sum(map(self.pool.is_in_use, hits))
        if num_blocks - num_shared > self.pool.num_free:
            return False
        if self.state_cache and self.state_cache.will_snapshot_any(cached[len(hits) :]):
            return False

        sequence.block_table = self.tiers.allocate_block_table(hits, num_blocks)
        sequence.num_computed_tokens = len(hits) * BLOCK_SIZE
        sequence.num_hashed_blocks = len(hits)
        sequence.cacheable = not sequence.is_embedding
        if self.state_cache:
            self.state_cache.admit(sequence, hits, num_cached_blocks=len(cached))
        return True

    def cache_full_blocks(self, sequence: Sequence, num_tokens: int) -> None:
        """Cache the full blocks within the first `num_tokens` tokens, which must be scheduled and not be drafts."""
        if num_tokens // BLOCK_SIZE > sequence.num_hashed_blocks and sequence.cacheable:
            for block_hash in sequence.block_hashes(num_tokens, sequence.num_hashed_blocks):
                self.pool.set_hash(sequence.block_table[sequence.num_hashed_blocks], block_hash)
                sequence.num_hashed_blocks += 1

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_table)
        if self.state_cache:
            self.state_cache.pool.release([sequence.state_slot])

    def reset_hashes(self) -> int:
        """Forget every block hash. Returns how many KV blocks were cached, in both tiers together."""
        if self.state_cache:
            self.state_cache.pool.reset_hashes()
        return self.pool.reset_hashes() + self.tiers.host.reset_hashes()

    def _reusable_hashes(self, sequence: Sequence) -> list[BlockHash]:
        """The hashes of the blocks that the sequence could take from the cache."""
        if sequence.is_embedding or sequence.wants_prompt_logprobs:
            return []
        # The cache holds no logits, so the last token is always computed.
        return sequence.block_hashes(len(sequence.token_ids) - 1)

    def _resumable_prefix(self, cached: list[BlockHash]) -> list[BlockHash]:
        return self.state_cache.resumable_prefix(cached) if self.state_cache else cached
