"""Load balancing: a sequence goes to the group that can hold it and would give its first token soonest."""

import math
from collections.abc import Collection

from tokenbus_common.settings import Phase
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import Sequence
from tokenbus_scheduler.transfer.lenders import Lenders

MAX_DECODE_GROUP_PREFILL = 64  # In tokens. So short a prefill delays the decodes less than a handover is worth.


def best_group(sequence: Sequence, groups: Collection[GroupScheduler], lenders: Lenders) -> GroupScheduler | None:
    """None if no group has both a free slot and enough free blocks."""
    candidates = [group for group in groups if group.has_free_slot and group.last_refused is not sequence]
    if not candidates:
        return None
    if len(candidates) == 1:  # The usual case under load: the group in which a sequence has just ended.
        (group,) = candidates
        return group if group.prefill_cost(sequence) else None

    best = None
    lowest_cost = (True, True, math.inf)
    for group in candidates:
        prefill_cost = group.prefill_cost(sequence)
        if prefill_cost is None:
            continue
        seconds = group.placement_cost(prefill_cost, lenders.step_times.of(group.step_time))
        num_prefill_tokens = prefill_cost.num_tokens
        if offer := lenders.best_offer(group, num_prefill_tokens):
            seconds -= offer.saved_seconds
            num_prefill_tokens -= offer.num_saved_tokens
        # Other numerics could change the rest of the text, which counts for more than any delay.
        changes_numerics = sequence.numerics_id not in (None, group.numerics_id)
        cost = (changes_numerics, not _suits_phase(group.info.phase, num_prefill_tokens), seconds)
        if cost < lowest_cost:
            best = group
            lowest_cost = cost
    return best


def _suits_phase(phase: Phase, num_prefill_tokens: int) -> bool:
    suitable_phase = "prefill" if num_prefill_tokens > MAX_DECODE_GROUP_PREFILL else "decode"
    return phase in (suitable_phase, "both")
