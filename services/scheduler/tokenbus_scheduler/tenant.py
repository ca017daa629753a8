"""What each tenant holds of the worker groups, which decides whose sequence is assigned or preempted next."""

from dataclasses import dataclass
from typing import NamedTuple


class Resources(NamedTuple):
    """Of all groups together."""

    num_slots: int
    num_blocks: int


@dataclass(eq=False, slots=True)
class Tenant:
    """All requests whose route has no weight belong to one tenant, whose name is empty."""

    name: str
    weight: float = 1.0
    num_open: int = 0
    num_waiting_bytes: int = 0  # In the waiting queue.
    # These two count the sequences that are assigned to a group. A shared block counts for each of its sequences.
    num_slots: int = 0
    num_blocks: int = 0

    def usage(self, total: Resources, extra_slots: int = 0, extra_blocks: int = 0) -> float:
        """The larger of the tenant's fractions of the slots and of the KV blocks, for each unit of its weight."""
        slot_fraction = (self.num_slots + extra_slots) / max(1, total.num_slots)
        block_fraction = (self.num_blocks + extra_blocks) / max(1, total.num_blocks)
        return max(slot_fraction, block_fraction) / self.weight
