"""A group's state cache: a place for each running sequence's recurrent state, and snapshots in the other places.

A state reflects exactly the tokens computed so far, and a worker makes a step's copies in order before it computes. So
a snapshot is copied in the step that moves a sequence on from a block boundary. It has the key of the block before.
"""

from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.kv_cache.offload import Copies
from tokenbus_scheduler.sequence import Sequence


class StateCache:
    """There are more places than running sequences, so one is always free: empty, or else the oldest snapshot."""

    def __init__(self, size: int) -> None:
        self.pool = BlockPool(size)
        self._copies: Copies = []
        self._due: set[bytes] = set()  # where this step's chunks were cut: the next step takes those snapshots

    def resumable(self, cached: list[bytes]) -> list[bytes]:
        """The longest part of a cached prefix that ends at a snapshot."""
        count = len(cached)
        while count and cached[count - 1] not in self.pool:
            count -= 1
        return cached[:count]

    def due(self, keys: list[bytes]) -> bool:
        return not self._due.isdisjoint(keys)

    def admit(self, sequence: Sequence, hits: list[bytes], cached: int) -> None:
        """Give it a place, with the state after its hits. KV was found for its first `cached` blocks."""
        snapshots = [self.pool.acquire_cached(key) for key in hits[-1:]]
        sequence.state = self.pool.allocate()
        self._copies += [(snapshot, sequence.state) for snapshot in snapshots]
        self.pool.release(snapshots)
        # A hit leaves a token to compute, so the last boundary of any use lies before the last token.
        ends = {cached, (sequence.prompt_length - 1) // BLOCK_SIZE, (len(sequence.tokens) - 1) // BLOCK_SIZE}
        sequence.snapshot_positions = sorted(end * BLOCK_SIZE for end in ends if end > len(hits))

    def advance(self, sequence: Sequence, count: int) -> int:
        """Take a snapshot if one pays where it stands. Returns how many of `count` tokens it may compute."""
        position, cuts = sequence.num_computed_tokens, sequence.snapshot_positions
        if position % BLOCK_SIZE == 0:
            if at_cut := position in cuts:
                cuts.remove(position)
            if at_cut or position >= sequence.prompt_length:
                self._snapshot(sequence)
        if cuts and position + count >= cuts[0]:
            self._due.add(sequence.keys(cuts[0])[-1])
            return cuts[0] - position
        return count

    def drain(self) -> Copies:
        """The copies for a step that is being sent."""
        copies, self._copies, self._due = self._copies, [], set()
        return copies

    def _snapshot(self, sequence: Sequence) -> None:
        # With at most one step in flight, only the token after `computed` can be unknown.
        key = sequence.keys(sequence.num_computed_tokens)[-1]
        if sequence.num_computed_tokens >= sequence.prompt_length and key not in self.pool:
            if sequence.reply_snapshot:
                self.pool.drop(sequence.reply_snapshot)
            sequence.reply_snapshot = key
        if (place := self.pool.store(key)) is not None:
            self._copies.append((sequence.state, place))
