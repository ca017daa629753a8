"""Who is on the bus, and how single workers come together as groups."""

import secrets
from dataclasses import dataclass

from tokenbus_common.protocol.codec import Mail
from tokenbus_common.protocol.control import Capacity, Dismiss, Hello, Meet, Offer, Ready, Role
from tokenbus_scheduler.planner.group import Group


@dataclass
class Seat:
    hello: Hello
    offer: Offer | None = None
    ready: Ready | None = None
    met: bool = False


class Membership:
    def __init__(self, weights: str | None) -> None:
        self.seats: dict[str, Seat] = {}
        self.groups: dict[str, Group] = {}  # by the id of rank 0, which sends the results
        self.room = 0  # the longest sequence that one of them can hold
        self._weights = weights

    def ready(self, role: Role) -> list[str]:
        return [member for member, seat in self.seats.items() if seat.ready and seat.hello.role == role]

    def offer(self, member: str, offer: Offer) -> Mail:
        self._weights = self._weights or offer.weights  # a scheduler without the weights goes by the first worker's
        others = [self.seats[rank].offer for rank in self._ranks(offer.group)]
        if offer.weights != self._weights:
            refusal = Dismiss(reason="this worker's weights differ from those that the bus serves", final=True)
        elif any(other and other.ranks != offer.ranks for other in others):
            refusal = Dismiss(reason=f"the other ranks at {offer.group} have another --world-size", final=True)
        elif any(other and other.rank == offer.rank for other in others):
            # Not final: the holder may be this very process, whose old link has not timed out yet.
            refusal = Dismiss(reason=f"rank {offer.rank} at {offer.group} is taken")
        else:
            self.seats[member].offer = offer
            ranks = self._ranks(offer.group)
            if len(ranks) < offer.ranks:
                return []
            meet = Meet(meeting=secrets.token_hex(8))
            for rank in ranks:
                self.seats[rank].met = True
            return [(rank, meet) for rank in ranks]
        del self.seats[member]
        return [(member, refusal)]

    def set_ready(self, member: str, ready: Ready) -> None:
        seat = self.seats[member]
        seat.ready = ready
        if seat.offer is None:
            return
        ranks = self._ranks(seat.offer.group)
        capacities = [each.capacity for rank in ranks if (each := self.seats[rank].ready) and each.capacity]
        if len(capacities) == seat.offer.ranks:
            least = Capacity(**{name: min(getattr(one, name) for one in capacities) for name in Capacity.model_fields})
            self.groups[ranks[0]] = Group(seat.offer.group, ranks, seat.offer.arithmetic, least)
            self._measure_room()

    def remove(self, member: str) -> tuple[Group | None, Mail]:
        """The group that is lost with it, if any. Its other ranks are sent off, to meet anew."""
        seat = self.seats[member]
        ranks = self._ranks(seat.offer.group) if seat.offer and seat.met else [member]
        for rank in ranks:
            del self.seats[rank]
        dismissal = Dismiss(reason="another rank of its group was lost")
        lost = self.groups.pop(ranks[0], None)
        self._measure_room()
        return lost, [(rank, dismissal) for rank in ranks if rank != member]

    def _measure_room(self) -> None:
        self.room = max((group.max_length for group in self.groups.values()), default=0)

    def _ranks(self, group: str) -> list[str]:
        offers = [(seat.offer, member) for member, seat in self.seats.items() if seat.offer]
        return [
            member for _, member in sorted((offer.rank, member) for offer, member in offers if offer.group == group)
        ]
