"""Who is on the bus, and how single workers come together as groups."""

import secrets
from dataclasses import dataclass

from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.control import Capacity, Evict, Hello, InitProcessGroup, Ready, RegisterRank, Role
from tokenbus_scheduler.planner.group import GroupScheduler


@dataclass
class MemberState:
    hello: Hello
    offer: RegisterRank | None = None
    ready: Ready | None = None
    met: bool = False


class Membership:
    def __init__(self, weights: str | None) -> None:
        self.members: dict[str, MemberState] = {}
        self.groups: dict[str, GroupScheduler] = {}  # by the id of rank 0, which sends the results
        self.max_seq_len = 0  # the longest sequence that one of them can hold
        self._weights = weights

    def ready(self, role: Role) -> list[str]:
        return [member for member, seat in self.members.items() if seat.ready and seat.hello.role == role]

    def register_rank(self, member: str, offer: RegisterRank) -> Outbox:
        self._weights = (
            self._weights or offer.weights_digest
        )  # a scheduler without the weights goes by the first worker's
        others = [self.members[rank].offer for rank in self._ranks(offer.group)]
        if offer.weights_digest != self._weights:
            refusal = Evict(reason="this worker's weights differ from those that the bus serves", final=True)
        elif any(other and other.world_size != offer.world_size for other in others):
            refusal = Evict(reason=f"the other ranks at {offer.group} have another --world-size", final=True)
        elif any(other and other.rank == offer.rank for other in others):
            # Not final: the holder may be this very process, whose old link has not timed out yet.
            refusal = Evict(reason=f"rank {offer.rank} at {offer.group} is taken")
        else:
            self.members[member].offer = offer
            ranks = self._ranks(offer.group)
            if len(ranks) < offer.world_size:
                return []
            meet = InitProcessGroup(rendezvous_id=secrets.token_hex(8))
            for rank in ranks:
                self.members[rank].met = True
            return [(rank, meet) for rank in ranks]
        del self.members[member]
        return [(member, refusal)]

    def set_ready(self, member: str, ready: Ready) -> None:
        seat = self.members[member]
        seat.ready = ready
        if seat.offer is None:
            return
        ranks = self._ranks(seat.offer.group)
        capacities = [each.capacity for rank in ranks if (each := self.members[rank].ready) and each.capacity]
        if len(capacities) == seat.offer.world_size:
            least = Capacity(**{name: min(getattr(one, name) for one in capacities) for name in Capacity.model_fields})
            self.groups[ranks[0]] = GroupScheduler(seat.offer.group, ranks, seat.offer.numerics_id, least)
            self._measure_room()

    def remove(self, member: str) -> tuple[GroupScheduler | None, Outbox]:
        """The group that is lost with it, if any. Its other ranks are sent off, to meet anew."""
        seat = self.members[member]
        ranks = self._ranks(seat.offer.group) if seat.offer and seat.met else [member]
        for rank in ranks:
            del self.members[rank]
        dismissal = Evict(reason="another rank of its group was lost")
        lost = self.groups.pop(ranks[0], None)
        self._measure_room()
        return lost, [(rank, dismissal) for rank in ranks if rank != member]

    def _measure_room(self) -> None:
        self.max_seq_len = max((group.max_seq_len for group in self.groups.values()), default=0)

    def _ranks(self, group: str) -> list[str]:
        offers = [(seat.offer, member) for member, seat in self.members.items() if seat.offer]
        return [
            member for _, member in sorted((offer.rank, member) for offer, member in offers if offer.group == group)
        ]
