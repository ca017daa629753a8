"""Load balancing: a sequence goes to the group that can hold it and would give its first token soonest."""

import math
from collections.abc import Collection

from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import Sequence


def best_group(sequence: Sequence, groups: Collection[GroupScheduler]) -> GroupScheduler | None:
    """None if no group has both a free slot and enough free blocks."""
    candidates = [group for group in groups if group.free_slots and group.last_refused is not sequence]
    if not candidates:
        return None
    # A group that has run no step yet is taken to be as fast as the fastest.
    measured = [group.seconds_per_token for group in groups if group.seconds_per_token]
    default_seconds_per_token = min(measured, default=1.0)

    best = None
    lowest_cost = (True, math.inf)
    for group in candidates:
        num_tokens = group.placement_cost(sequence)
        if num_tokens is None:
            continue
        seconds = num_tokens * (group.seconds_per_token or default_seconds_per_token)
        # Other numerics could change the rest of the text, which counts for more than any delay.
        changes_numerics = sequence.numerics_id not in (None, group.numerics_id)
        cost = (changes_numerics, seconds)
        if cost < lowest_cost:
            best = group
            lowest_cost = cost
    return best
