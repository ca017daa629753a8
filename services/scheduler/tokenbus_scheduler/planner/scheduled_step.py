"""A step while it is being planned, and while it is in flight."""

from dataclasses import dataclass, field

from tokenbus_common.protocol.steps import NewSequence, Step
from tokenbus_scheduler.kv_cache.prefix_cache import PrefixCache
from tokenbus_scheduler.sequence import Sequence


@dataclass
class ScheduledStep:
    budget: int
    sent: float = 0.0
    tokens: int = 0
    joins: list[NewSequence] = field(default_factory=list)
    grown: list[int] = field(default_factory=list)
    new_blocks: list[int] = field(default_factory=list)
    sequences: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    drafts: dict[int, int] = field(default_factory=dict)
    alone: bool = False

    def grow(self, sequence: Sequence, block: int) -> None:
        sequence.block_table.append(block)
        self.grown.append(sequence.id)
        self.new_blocks.append(block)

    def step(self, number: int, leaves: list[int], cache: PrefixCache) -> Step:
        """Copies wait in the cache until here, so a plan that turns out empty loses none."""
        swaps_out, swaps_in = cache.tiers.drain()
        return Step(
            number=number,
            removed_ids=leaves,
            new_sequences=self.joins,
            new_block_owners=self.grown,
            new_blocks=self.new_blocks,
            swaps_out=swaps_out,
            swaps_in=swaps_in,
            state_copies=cache.states.drain() if cache.states else [],
            sequence_ids=self.sequences,
            num_scheduled_tokens=self.counts,
            max_draft_tokens=self.drafts,
        )
