"""The scheduler's part in speculative decoding.

A step counts every draft token as accepted, and its result takes back the positions of those that were not.
"""

from collections import Counter

from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.steps import BLOCK_SIZE, StepResult
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.planner.scheduled_step import ScheduledStep
from tokenbus_scheduler.sequence import Sequence, num_blocks_for


def schedule_draft_tokens(
    step: ScheduledStep, running: dict[int, Sequence], capacity: Capacity, pool: BlockPool, num_reserved_blocks: int
) -> None:
    """Allow draft tokens to the decodes of a step that is otherwise complete, leaving `num_reserved_blocks` free."""
    max_seq_len = capacity.num_blocks * BLOCK_SIZE
    for sequence_id, num_tokens in zip(step.sequence_ids, step.num_scheduled_tokens, strict=True):
        sequence = running[sequence_id]
        start = sequence.num_computed_tokens
        is_prefill = num_tokens > 1 or start < len(sequence.token_ids)
        if is_prefill:
            continue
        num_spare_blocks = max(0, pool.num_free - num_reserved_blocks)
        end = min(
            start + capacity.max_draft_tokens,
            min(sequence.max_len, max_seq_len) - 1,  # The last position yields one more token.
            (len(sequence.block_table) + num_spare_blocks) * BLOCK_SIZE,
        )
        if end > start:
            for _ in range(num_blocks_for(end) - len(sequence.block_table)):
                step.append_block(sequence, pool.allocate())
            step.max_draft_tokens[sequence_id] = end - start
            sequence.num_computed_tokens = end


def roll_back_rejected_drafts(step: ScheduledStep, running: dict[int, Sequence], result: StepResult) -> None:
    num_sampled_tokens = Counter(result.sequence_ids)
    for sequence_id, num_allowed in step.max_draft_tokens.items():
        if sequence := running.get(sequence_id):
            num_accepted = max(0, num_sampled_tokens[sequence_id] - 1)
            sequence.num_computed_tokens -= num_allowed - num_accepted
            sequence.num_draft_tokens += result.num_draft_tokens.get(sequence_id, 0)
            sequence.num_accepted_tokens += num_accepted
