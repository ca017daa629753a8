"""Lookahead: positions that a decode may take beyond its one scheduled token, for draft tokens and for multi-steps.

A step counts every such position as computed, and its result takes back those that the worker did not use.
"""

from collections import Counter

from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.steps import BLOCK_SIZE, StepResult
from tokenbus_scheduler.kv_cache.prefix_cache import PrefixCache
from tokenbus_scheduler.planner.scheduled_step import ScheduledStep
from tokenbus_scheduler.sequence import Sequence, num_blocks_for


def schedule_lookahead(
    step: ScheduledStep, running: dict[int, Sequence], capacity: Capacity, cache: PrefixCache, num_reserved_blocks: int
) -> None:
    """Give lookahead to the decodes of a step that is otherwise complete, leaving `num_reserved_blocks` free.

    Lowers `step.max_steps` to what every sequence has positions for.
    """
    max_draft_tokens = capacity.max_draft_tokens if step.num_tokens < capacity.draft_rows else 0
    max_lookahead = step.max_steps * (1 + max_draft_tokens) - 1
    if not max_lookahead:
        return
    pool = cache.pool
    window_cache = cache.window_cache
    for sequence_id, num_tokens in zip(step.sequence_ids, step.num_scheduled_tokens, strict=True):
        sequence = running[sequence_id]
        start = sequence.num_computed_tokens
        is_prefill = num_tokens > 1 or start < len(sequence.token_ids)
        if is_prefill:
            step.max_steps = 1
            continue
        num_spare_blocks = max(0, pool.num_free - num_reserved_blocks)
        end = min(
            start + max_lookahead,
            min(sequence.max_len, cache.max_seq_len) - 1,  # The last position yields one more token.
            (len(sequence.block_table) + num_spare_blocks) * BLOCK_SIZE,
        )
        if window_cache:
            end = min(end, sequence.window_table_end + window_cache.num_spare_blocks(len(running)) * BLOCK_SIZE)
        step.max_steps = min(step.max_steps, 1 + end - start)
        if end > start:
            for _ in range(num_blocks_for(end) - len(sequence.block_table)):
                step.append_block(sequence, pool.allocate())
            if window_cache:
                step.extend_window_table(sequence, end, window_cache.pool)
            step.num_lookahead_tokens[sequence_id] = end - start
            sequence.num_computed_tokens = end


def roll_back_unused_lookahead(step: ScheduledStep, running: dict[int, Sequence], result: StepResult) -> None:
    num_sampled_tokens = Counter(result.sequence_ids)
    for sequence_id, num_allowed in step.num_lookahead_tokens.items():
        if sequence := running.get(sequence_id):
            num_sampled = num_sampled_tokens[sequence_id]
            sequence.num_computed_tokens -= num_allowed - max(0, num_sampled - 1)
            sequence.num_draft_tokens += result.num_draft_tokens.get(sequence_id, 0)
            sequence.num_accepted_tokens += max(0, num_sampled - result.num_steps)
