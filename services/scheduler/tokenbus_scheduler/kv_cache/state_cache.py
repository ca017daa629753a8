"""A hybrid model's state cache: a state slot for each running sequence, and snapshots of states in the other slots.

A recurrent state reflects exactly the tokens computed so far, and a worker makes a step's copies in order before it
computes. So a snapshot is copied in the step that moves a sequence on from a block boundary. The snapshot is cached
under the hash of the block that ends there.
"""

from collections.abc import Callable

from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.kv_transfer import BlockHash
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_scheduler.kv_cache.offload import BlockCopies, TieredBlockPool
from tokenbus_scheduler.sequence import Sequence


class StateCache:
    """There are more slots than running sequences, so one is free unless a fetch holds it."""

    def __init__(self, capacity: Capacity) -> None:
        self.tiers = TieredBlockPool(capacity.num_state_slots, 0, capacity.num_other_disk_blocks)
        self.pool = self.tiers.device
        self._copies: BlockCopies = []
        # The boundaries at which this step's prefill chunks were cut. The next step takes these snapshots.
        self._upcoming_snapshots: set[BlockHash] = set()

    def resumable_prefix(self, cached: list[BlockHash], is_cached: Callable[[BlockHash], bool]) -> list[BlockHash]:
        """The longest part of a cached prefix that ends at a snapshot."""
        num_blocks = len(cached)
        while num_blocks and not is_cached(cached[num_blocks - 1]):
            num_blocks -= 1
        return cached[:num_blocks]

    def hashes_to_resume(self, prefix: list[BlockHash]) -> list[BlockHash]:
        return prefix[-1:]

    def can_admit(self) -> bool:
        """A sequence needs a slot of its own beside the snapshot that it starts from."""
        return self.pool.num_free >= 2

    def will_snapshot_any(self, block_hashes: list[BlockHash]) -> bool:
        """Whether the next step takes a snapshot at the end of one of these blocks."""
        return not self._upcoming_snapshots.isdisjoint(block_hashes)

    def admit(self, sequence: Sequence, hits: list[BlockHash], num_cached_blocks: int) -> None:
        """Give the sequence a slot with the state after `hits`. Its KV hit, `num_cached_blocks`, may be longer."""
        if hits:
            snapshot_slot = self.pool.acquire_cached(hits[-1])  # Acquired first, so that allocating cannot evict it.
            sequence.state_slot = self.pool.allocate()
            self._copies.append((snapshot_slot, sequence.state_slot))
            self.pool.release([snapshot_slot])
        else:
            sequence.state_slot = self.pool.allocate()

        # A cache hit leaves one token to compute, so the last useful boundary lies before the last token.
        prompt_boundary = (sequence.num_prompt_tokens - 1) // BLOCK_SIZE
        last_boundary = (len(sequence.token_ids) - 1) // BLOCK_SIZE
        boundaries = sorted({num_cached_blocks, prompt_boundary, last_boundary})
        sequence.snapshot_positions = [boundary * BLOCK_SIZE for boundary in boundaries if boundary > len(hits)]

    def prepare_chunk(self, sequence: Sequence, num_tokens: int) -> int:
        """Take a snapshot if one is due where the sequence stands. Returns `num_tokens`, cut at the next snapshot."""
        position = sequence.num_computed_tokens
        snapshot_positions = sequence.snapshot_positions
        if position % BLOCK_SIZE == 0:
            if position in snapshot_positions:
                snapshot_positions.remove(position)
                self._take_snapshot(sequence)
            elif position >= sequence.num_prompt_tokens:
                self._take_snapshot(sequence)
        if snapshot_positions and position + num_tokens >= snapshot_positions[0]:
            chunk_end = snapshot_positions[0]
            self._upcoming_snapshots.add(sequence.block_hashes(chunk_end)[-1])
            return chunk_end - position
        return num_tokens

    def take_copies(self) -> BlockCopies:
        """The pending copies between slots, for a step that is being sent."""
        copies = self._copies
        self._copies = []
        self._upcoming_snapshots = set()
        return copies

    def _take_snapshot(self, sequence: Sequence) -> None:
        if not self.pool.num_free:
            return
        # At most one other step is in flight, so all of the first num_computed_tokens tokens are known.
        block_hash = sequence.block_hashes(sequence.num_computed_tokens)[-1]
        snapshot_slot = self.pool.store(block_hash)
        if snapshot_slot is None:
            return
        self._copies.append((sequence.state_slot, snapshot_slot))
        if sequence.num_computed_tokens >= sequence.num_prompt_tokens:
            # The one before is still needed if the tokens in flight are lost, so it goes only when a slot is needed.
            previous_hash = sequence.output_snapshot_hash
            if previous_hash and previous_hash != block_hash and previous_hash in self.pool:
                self.pool.release_expendable(self.pool.acquire_cached(previous_hash))
            sequence.output_snapshot_hash = block_hash
