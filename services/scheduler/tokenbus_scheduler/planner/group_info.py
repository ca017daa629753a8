"""What the scheduler knows of a worker group from its ranks' registrations."""

from dataclasses import dataclass

from tokenbus_common.protocol.control import RegisterRank
from tokenbus_common.settings import Phase


@dataclass(frozen=True)
class GroupInfo:
    name: str
    member_ids: list[str]  # Its ranks, in order.
    numerics_id: str
    phase: Phase
    kv_format: str  # Empty if the group has no KV cache.
    transfer_addresses: list[str]  # By rank. Empty if other groups cannot pull its blocks.

    @classmethod
    def of(cls, registrations: dict[str, RegisterRank]) -> "GroupInfo":
        """`registrations` are by member id, in the order of the ranks."""
        ranks = list(registrations.values())
        first = ranks[0]
        addresses = [rank.transfer_address for rank in ranks]
        return cls(
            name=first.group,
            member_ids=list(registrations),
            numerics_id=first.numerics_id,
            phase=first.phase,
            # Ranks may run on unlike hardware, and each exchanges blocks with the same rank of another group.
            kv_format=" ".join(rank.kv_format for rank in ranks) if first.kv_format else "",
            transfer_addresses=addresses if all(addresses) else [],
        )
