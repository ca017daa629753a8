"""Load balancing: a sequence goes to the group that can hold it and would give its first token soonest."""

import math
from collections.abc import Collection

from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.planner.step_time import fastest_step_time
from tokenbus_scheduler.sequence import Sequence


def best_group(sequence: Sequence, groups: Collection[GroupScheduler]) -> GroupScheduler | None:
    """None if no group has both a free slot and enough free blocks."""
    candidates = [group for group in groups if group.free_slots and group.last_refused is not sequence]
    if not candidates:
        return None
    if len(candidates) == 1:  # The usual case under load: the group in which a sequence has just ended.
        (group,) = candidates
        return group if group.prefill_cost(sequence) else None

    fastest = None
    best = None
    lowest_cost = (True, math.inf)
    for group in candidates:
        prefill_cost = group.prefill_cost(sequence)
        if prefill_cost is None:
            continue
        step_time = group.step_time.fit()
        if step_time is None:
            fastest = fastest or fastest_step_time(other.step_time for other in groups)
            step_time = group.step_time.assume(fastest)
        seconds = group.placement_cost(prefill_cost, step_time)
        # Other numerics could change the rest of the text, which counts for more than any delay.
        changes_numerics = sequence.numerics_id not in (None, group.numerics_id)
        cost = (changes_numerics, seconds)
        if cost < lowest_cost:
            best = group
            lowest_cost = cost
    return best
