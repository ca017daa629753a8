"""Room for drafts: a plan counts every drafted token as accepted, and its result takes back those that were not."""

from collections import Counter

from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.steps import BLOCK_TOKENS, StepResult
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.planner.scheduled_step import Plan
from tokenbus_scheduler.sequence import Sequence, blocks_for


def allow_drafts(plan: Plan, running: dict[int, Sequence], capacity: Capacity, pool: BlockPool, reserve: int) -> None:
    """Add allowances to a plan that is otherwise complete. They leave `reserve` blocks free."""
    for sequence_id, count in zip(plan.sequences, plan.counts, strict=True):
        sequence = running[sequence_id]
        if count > 1 or sequence.computed < len(sequence.tokens):
            continue
        end = min(
            sequence.computed + capacity.drafts,
            min(sequence.limit, capacity.blocks * BLOCK_TOKENS) - 1,  # the last position yields one more token
            (len(sequence.table) + max(0, pool.free - reserve)) * BLOCK_TOKENS,
        )
        if end > sequence.computed:
            for _ in range(blocks_for(end) - len(sequence.table)):
                plan.grow(sequence, pool.take())
            plan.drafts[sequence_id] = end - sequence.computed
            sequence.computed = end


def settle_drafts(plan: Plan, running: dict[int, Sequence], result: StepResult) -> None:
    produced = Counter(result.sequences)
    for sequence_id, allowed in plan.drafts.items():
        if sequence := running.get(sequence_id):
            accepted = max(0, produced[sequence_id] - 1)
            sequence.computed -= allowed - accepted
            sequence.drafted += result.drafted.get(sequence_id, 0)
            sequence.accepted += accepted
