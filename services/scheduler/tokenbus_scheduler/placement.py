"""The choice of a sequence's group: the one with room where it starts soonest."""

import math
from collections.abc import Collection

from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import Sequence


def best_group(sequence: Sequence, groups: Collection[GroupScheduler]) -> GroupScheduler | None:
    candidates = [group for group in groups if group.free_slots and group.refused is not sequence]
    if not candidates:
        return None
    untried = min([group.seconds_per_token for group in groups if group.seconds_per_token], default=1.0)
    best, least = None, (True, math.inf)
    for group in candidates:
        if (tokens := group.placement_cost(sequence)) is not None:
            unlike = sequence.numerics_id not in (None, group.numerics_id)  # there its text might take another turn
            if (cost := (unlike, tokens * (group.seconds_per_token or untried))) < least:
                best, least = group, cost
    return best
