"""A group's prefix cache: where a sequence can resume, what it holds while it runs, and what it offers to others."""

from tokenbus_common.messages import BLOCK_TOKENS, Capacity
from tokenbus_scheduler.sequence import Sequence, blocks_for
from tokenbus_scheduler.states import States
from tokenbus_scheduler.tiers import Tiers


class Cache:
    def __init__(self, capacity: Capacity) -> None:
        self.tiers = Tiers(capacity)
        self.pool = self.tiers.device
        self.states = States(capacity.states) if capacity.states else None

    def cost(self, sequence: Sequence) -> tuple[int, int]:
        """The free blocks that it would take on joining, and the tokens that it would have to compute."""
        _, hits = self._lookup(sequence)
        length = len(sequence.tokens)
        return blocks_for(length) - self.pool.held(hits), length - len(hits) * BLOCK_TOKENS

    def admit(self, sequence: Sequence) -> bool:
        """Give it a table and a state, unless blocks are short or the next step has a better snapshot for it."""
        cached, hits = self._lookup(sequence)
        length = blocks_for(len(sequence.tokens))
        if length - self.pool.held(hits) > self.pool.free or (self.states and self.states.due(cached[len(hits) :])):
            return False
        sequence.table = self.tiers.claim(hits, length)
        sequence.computed, sequence.named, sequence.offers = len(hits) * BLOCK_TOKENS, len(hits), not sequence.embeds
        if self.states:
            self.states.admit(sequence, hits, len(cached))
        return True

    def offer(self, sequence: Sequence, tokens: int) -> None:
        """Name the full blocks among its first tokens, which must be certain and in steps that were sent."""
        if tokens // BLOCK_TOKENS > sequence.named and sequence.offers:
            for key in sequence.keys(tokens, sequence.named):
                self.pool.name(sequence.table[sequence.named], key)
                sequence.named += 1

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.table)
        if self.states:
            self.states.pool.release([sequence.state])

    def forget(self) -> int:
        """Drop every key, and say how many blocks of both tiers had one."""
        if self.states:
            self.states.pool.forget()
        return self.pool.forget() + self.tiers.host.forget()

    def _lookup(self, sequence: Sequence) -> tuple[list[bytes], list[bytes]]:
        """The keys of its prefix whose KV is cached, and of the part that it can resume from."""
        if sequence.embeds or sequence.scores_prompt:  # the cache has no logits
            return [], []
        cached = self.tiers.cached(sequence.keys(len(sequence.tokens) - 1))  # the last token is computed, for logits
        return cached, self.states.resumable(cached) if self.states else cached
