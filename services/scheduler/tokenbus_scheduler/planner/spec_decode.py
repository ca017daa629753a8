"""Room for drafts: a plan counts every drafted token as accepted, and its result takes back those that were not."""

from collections import Counter

from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.steps import BLOCK_SIZE, StepResult
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.planner.scheduled_step import ScheduledStep
from tokenbus_scheduler.sequence import Sequence, blocks_for


def allow_drafts(
    plan: ScheduledStep, running: dict[int, Sequence], capacity: Capacity, pool: BlockPool, reserve: int
) -> None:
    """Add allowances to a plan that is otherwise complete. They leave `reserve` blocks free."""
    for sequence_id, count in zip(plan.sequences, plan.counts, strict=True):
        sequence = running[sequence_id]
        if count > 1 or sequence.num_computed_tokens < len(sequence.tokens):
            continue
        end = min(
            sequence.num_computed_tokens + capacity.max_draft_tokens,
            min(sequence.max_len, capacity.num_blocks * BLOCK_SIZE) - 1,  # the last position yields one more token
            (len(sequence.block_table) + max(0, pool.free - reserve)) * BLOCK_SIZE,
        )
        if end > sequence.num_computed_tokens:
            for _ in range(blocks_for(end) - len(sequence.block_table)):
                plan.grow(sequence, pool.allocate())
            plan.drafts[sequence_id] = end - sequence.num_computed_tokens
            sequence.num_computed_tokens = end


def settle_drafts(plan: ScheduledStep, running: dict[int, Sequence], result: StepResult) -> None:
    produced = Counter(result.sequence_ids)
    for sequence_id, allowed in plan.drafts.items():
        if sequence := running.get(sequence_id):
            accepted = max(0, produced[sequence_id] - 1)
            sequence.num_computed_tokens -= allowed - accepted
            sequence.drafted += result.num_draft_tokens.get(sequence_id, 0)
            sequence.accepted += accepted
