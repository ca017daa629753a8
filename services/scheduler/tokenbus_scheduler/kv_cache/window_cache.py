"""The KV blocks of a model's sliding-window layers, which have a pool and a block table of their own.

A sequence takes these blocks chunk by chunk, and gives them back as they slide out of the window. They stay cached
under the same hashes as the blocks of the full-attention layers.
"""

from collections.abc import Callable

from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.kv_transfer import BlockHash
from tokenbus_common.protocol.steps import BLOCK_SIZE, NUM_EXTRA_WINDOW_BLOCKS
from tokenbus_scheduler.kv_cache.offload import TieredBlockPool
from tokenbus_scheduler.sequence import Sequence, num_blocks_for


class WindowCache:
    def __init__(self, capacity: Capacity) -> None:
        self.tiers = TieredBlockPool(
            capacity.num_window_blocks, capacity.num_host_blocks, capacity.num_other_disk_blocks
        )
        self.pool = self.tiers.device
        self._window = capacity.sliding_window
        blocks_per_window = num_blocks_for(self._window + capacity.two_way_image_tokens) + NUM_EXTRA_WINDOW_BLOCKS
        self.holds_any_length = self.pool.num_blocks >= blocks_per_window
        blocks_per_chunk = blocks_per_window + num_blocks_for(capacity.max_batch_tokens)
        self._max_prefill_blocks = min(blocks_per_chunk, self.pool.num_blocks)

    def resumable_prefix(self, cached: list[BlockHash], is_cached: Callable[[BlockHash], bool]) -> list[BlockHash]:
        """The longest part of a cached prefix whose last window is cached too."""
        num_blocks = len(cached)
        index = num_blocks - 1
        while index >= self._first_visible_block(num_blocks * BLOCK_SIZE):
            if not is_cached(cached[index]):
                num_blocks = index
            index -= 1
        return cached[:num_blocks]

    def hashes_to_resume(self, prefix: list[BlockHash]) -> list[BlockHash]:
        return prefix[self._first_visible_block(len(prefix) * BLOCK_SIZE) :]

    def num_blocks_to_admit(self, sequence: Sequence, hits: list[BlockHash]) -> int:
        """The free blocks that the sequence's prefill would take at once, if it began after `hits`."""
        first_block = self._first_visible_block(len(hits) * BLOCK_SIZE)
        num_blocks = min(num_blocks_for(len(sequence.token_ids)) - first_block, self._max_prefill_blocks)
        return num_blocks - sum(map(self.pool.is_in_use, hits[first_block:]))

    def admit(self, sequence: Sequence, hits: list[BlockHash], num_cached_blocks: int) -> None:
        """Give the sequence the last window of `hits`, and the block after it. Its full-attention hit may be longer."""
        # A later request is likely to resume where this one left a known prefix, or where its prompt ends. A chat's
        # next turn may render the last few tokens of that prompt differently.
        prompt_end = sequence.num_prompt_tokens // BLOCK_SIZE
        sequence.resumable_window_blocks = (
            range(self._first_visible_block(num_cached_blocks * BLOCK_SIZE), num_cached_blocks),
            range(self._first_visible_block((prompt_end - 1) * BLOCK_SIZE), prompt_end),
        )
        first_block = self._first_visible_block(len(hits) * BLOCK_SIZE)
        visible_hits = hits[first_block:]
        sequence.first_window_block = first_block
        sequence.window_block_table = self.tiers.allocate_block_table(visible_hits, len(visible_hits) + 1)

    def slide(self, sequence: Sequence) -> None:
        """Release the blocks that no step still to be sent will read."""
        # Lookahead that is in flight may be rolled back, as far as the last token that the scheduler knows.
        position = min(sequence.num_computed_tokens, len(sequence.token_ids) - 1)
        num_passed = self._first_visible_block(position) - sequence.first_window_block
        if num_passed > 0:
            for index, block in enumerate(sequence.window_block_table[:num_passed], sequence.first_window_block):
                if any(index in blocks for blocks in sequence.resumable_window_blocks):
                    self.pool.release([block])
                else:
                    self.pool.release_expendable(block)
            sequence.window_block_table = sequence.window_block_table[num_passed:]
            sequence.first_window_block += num_passed

    def num_spare_blocks(self, num_sequences: int) -> int:
        """The free blocks beyond the one that each of this many sequences may need for its next decode."""
        return max(0, self.pool.num_free - num_sequences)

    def set_hash(self, sequence: Sequence, block_index: int, block_hash: BlockHash) -> None:
        if block_index >= sequence.first_window_block:
            self.pool.set_hash(sequence.window_block_table[block_index - sequence.first_window_block], block_hash)

    def _first_visible_block(self, position: int) -> int:
        return max(0, position + 1 - self._window) // BLOCK_SIZE
