"""A group's prefix cache: where a sequence can resume, what it holds while it runs, and what it offers to others."""

from bisect import bisect_left
from itertools import takewhile

from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_scheduler.kv_cache.offload import TieredBlockPool
from tokenbus_scheduler.kv_cache.state_cache import StateCache
from tokenbus_scheduler.sequence import Sequence, blocks_for


class PrefixCache:
    def __init__(self, capacity: Capacity) -> None:
        self.tiers = TieredBlockPool(capacity)
        self.pool = self.tiers.device
        self.states = StateCache(capacity.num_state_slots) if capacity.num_state_slots else None

    def cost(self, sequence: Sequence) -> tuple[int, int]:
        """The free blocks that it would take on joining, and the tokens that it would have to compute.

        Every group is asked, so this bisects. A prefix is evicted from its end, and a rare hole only flatters a bid.
        """
        keys, length = self._keys(sequence), len(sequence.tokens)
        hits = self._resumable(keys[: bisect_left(keys, True, key=lambda key: key not in self.tiers)])
        held = bisect_left(hits, True, key=lambda key: not self.pool.holds(key))
        return blocks_for(length) - held, length - len(hits) * BLOCK_SIZE

    def admit(self, sequence: Sequence) -> bool:
        """Give it a table and a state, unless blocks are short or the next step has a better snapshot for it."""
        cached = list(takewhile(self.tiers.__contains__, self._keys(sequence)))
        hits, length = self._resumable(cached), blocks_for(len(sequence.tokens))
        held = sum(map(self.pool.holds, hits))
        if length - held > self.pool.free or (self.states and self.states.due(cached[len(hits) :])):
            return False
        sequence.block_table = self.tiers.claim(hits, length)
        sequence.num_computed_tokens, sequence.num_hashed_blocks, sequence.cacheable = (
            len(hits) * BLOCK_SIZE,
            len(hits),
            not sequence.embeds,
        )
        if self.states:
            self.states.admit(sequence, hits, len(cached))
        return True

    def cache_full_blocks(self, sequence: Sequence, tokens: int) -> None:
        """Name the full blocks among its first tokens, which must be certain and in steps that were sent."""
        if tokens // BLOCK_SIZE > sequence.num_hashed_blocks and sequence.cacheable:
            for key in sequence.keys(tokens, sequence.num_hashed_blocks):
                self.pool.set_hash(sequence.block_table[sequence.num_hashed_blocks], key)
                sequence.num_hashed_blocks += 1

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_table)
        if self.states:
            self.states.pool.release([sequence.state])

    def reset_hashes(self) -> int:
        """Drop every key, and say how many blocks of both tiers had one."""
        if self.states:
            self.states.pool.reset_hashes()
        return self.pool.reset_hashes() + self.tiers.host.reset_hashes()

    def _keys(self, sequence: Sequence) -> list[bytes]:
        """Of the blocks that it could take from the cache. That has no logits, so the last token is computed."""
        return [] if sequence.embeds or sequence.scores_prompt else sequence.keys(len(sequence.tokens) - 1)

    def _resumable(self, cached: list[bytes]) -> list[bytes]:
        return self.states.resumable(cached) if self.states else cached
