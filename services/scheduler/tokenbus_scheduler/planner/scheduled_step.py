"""The scheduler's record of a step, while it is being built and while it is in flight."""

from dataclasses import dataclass, field

from tokenbus_common.protocol.images import ImageUpdate
from tokenbus_common.protocol.kv_transfer import CacheUpdate
from tokenbus_common.protocol.steps import NewSequence, Step
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.kv_cache.prefix_cache import PrefixCache
from tokenbus_scheduler.sequence import Sequence


@dataclass
class ScheduledStep:
    """The fields from `new_sequences` on become the fields of the same names in `Step`."""

    token_budget: int  # Tokens that the step can still take.
    sent_time: float
    num_tokens: int = 0  # Set once the step is complete. Lookahead is not counted.
    is_isolated: bool = False  # The step has one sequence, and no other step is in flight beside it.
    lacks_window_blocks: bool = False  # A prefill was cut short because window blocks ran out.
    num_new_tokens: int = 0  # The length of the new sequences together.
    grammar: str | None = None  # A worker compiles a grammar between two steps, so a step brings only one.
    new_sequences: list[NewSequence] = field(default_factory=list)
    new_block_owners: list[int] = field(default_factory=list)
    new_blocks: list[int] = field(default_factory=list)
    new_window_block_owners: list[int] = field(default_factory=list)
    new_window_blocks: list[int] = field(default_factory=list)
    sequence_ids: list[int] = field(default_factory=list)
    num_scheduled_tokens: list[int] = field(default_factory=list)
    num_lookahead_tokens: dict[int, int] = field(default_factory=dict)
    max_steps: int = 1
    cache_update: CacheUpdate | None = None
    image_update: ImageUpdate | None = None

    def append_block(self, sequence: Sequence, block: int) -> None:
        """Add a block to the sequence's block table, here and on the worker."""
        sequence.block_table.append(block)
        self.new_block_owners.append(sequence.id)
        self.new_blocks.append(block)

    def extend_window_table(self, sequence: Sequence, end: int, pool: BlockPool) -> None:
        """Give the sliding-window layers blocks for the positions up to `end`. The pool must have enough."""
        while sequence.window_table_end < end:
            block = pool.allocate()
            sequence.window_block_table.append(block)
            self.new_window_block_owners.append(sequence.id)
            self.new_window_blocks.append(block)

    def to_message(self, number: int, removed_ids: list[int], cache: PrefixCache) -> Step:
        """Swaps and state copies wait in the cache until this call, so a step that turns out empty loses none."""
        swaps_out, swaps_in = cache.tiers.take_swaps()
        window_swaps_out, window_swaps_in = cache.window_cache.tiers.take_swaps() if cache.window_cache else ([], [])
        return Step(
            number=number,
            cache_update=self.cache_update,
            image_update=self.image_update,
            removed_ids=removed_ids,
            new_sequences=self.new_sequences,
            new_block_owners=self.new_block_owners,
            new_blocks=self.new_blocks,
            swaps_out=swaps_out,
            swaps_in=swaps_in,
            new_window_block_owners=self.new_window_block_owners,
            new_window_blocks=self.new_window_blocks,
            window_swaps_out=window_swaps_out,
            window_swaps_in=window_swaps_in,
            state_copies=cache.state_cache.take_copies() if cache.state_cache else [],
            sequence_ids=self.sequence_ids,
            num_scheduled_tokens=self.num_scheduled_tokens,
            num_lookahead_tokens=self.num_lookahead_tokens,
            max_steps=self.max_steps,
        )
