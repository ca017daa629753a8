"""Which members are on the bus, and how workers come together as the ranks of a group."""

import secrets
from dataclasses import dataclass

from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.control import Capacity, Evict, Hello, InitProcessGroup, Notice, Ready, RegisterRank, Role
from tokenbus_common.protocol.kv_transfer import CacheInventory
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.planner.group_info import GroupInfo


@dataclass
class MemberState:
    """The messages by which a member has joined so far."""

    hello: Hello
    registration: RegisterRank | None = None  # Only a worker registers.
    in_process_group: bool = False  # Whether the worker was sent an InitProcessGroup.
    ready: Ready | None = None
    notice: Notice | None = None  # Only a supervisor sends one.


class Membership:
    """Every worker registers as a rank. Once all ranks of a group have, they rendezvous, and then report ready."""

    def __init__(self, weights_digest: str | None) -> None:
        self.members: dict[str, MemberState] = {}
        self.groups: dict[str, GroupScheduler] = {}  # By the member id of rank 0, which sends the results.
        self.max_seq_len = 0  # The longest sequence that any group can take.
        self._weights_digest = weights_digest

    @property
    def has_vision_encoder(self) -> bool:
        return any(group.capacity.num_image_tokens for group in self.groups.values())

    def ready_ids(self, role: Role) -> list[str]:
        return [member_id for member_id, state in self.members.items() if state.ready and state.hello.role == role]

    def register_rank(self, member_id: str, registration: RegisterRank) -> Outbox:
        """Evicts a worker that does not fit its group. The last rank to register starts the group's rendezvous."""
        if not self._weights_digest:  # A scheduler that lacks the weights goes by the first worker's.
            self._weights_digest = registration.weights_digest
        if refusal := self._check_registration(registration):
            del self.members[member_id]
            return [(member_id, refusal)]

        self.members[member_id].registration = registration
        member_ids = list(self._registrations(registration.group))
        if len(member_ids) < registration.world_size:
            return []
        for rank_id in member_ids:
            self.members[rank_id].in_process_group = True
        init = InitProcessGroup(rendezvous_id=secrets.token_hex(8))
        return [(rank_id, init) for rank_id in member_ids]

    def set_ready(self, member_id: str, ready: Ready) -> tuple[GroupScheduler, list[CacheInventory]] | None:
        """A group can be scheduled once all its ranks are ready. Returns such a new group, and what its ranks hold."""
        state = self.members[member_id]
        state.ready = ready
        if state.registration is None:
            return None
        registrations = self._registrations(state.registration.group)
        states = [self.members[rank_id] for rank_id in registrations]
        reports = [rank.ready for rank in states if rank.ready]
        capacities = [report.capacity for report in reports if report.capacity]
        if len(capacities) < state.registration.world_size:
            return None
        group = GroupScheduler(GroupInfo.of(registrations), _common_capacity(capacities))
        self.groups[group.member_ids[0]] = group
        self._update_max_seq_len()
        for rank in states:
            rank.ready = Ready()  # An inventory is large, and soon out of date.
        return group, [report.inventory or CacheInventory() for report in reports]

    def group_of(self, member_id: str) -> GroupScheduler | None:
        return next((group for group in self.groups.values() if member_id in group.member_ids), None)

    def has_joining_group(self) -> bool:
        """Whether a worker has its weights loaded, and is not ready yet."""
        return any(state.registration and not state.ready for state in self.members.values())

    def start_draining(self, group: GroupScheduler) -> None:
        group.is_draining = True
        self._update_max_seq_len()

    def remove(self, member_id: str) -> tuple[GroupScheduler | None, Outbox]:
        """Returns the group that is lost with the member, and evictions that make its other ranks join again."""
        state = self.members[member_id]
        removed_ids = [member_id]
        if state.registration and state.in_process_group:
            removed_ids = list(self._registrations(state.registration.group))
        for removed_id in removed_ids:
            del self.members[removed_id]
        lost_group = self.groups.pop(removed_ids[0], None)
        self._update_max_seq_len()
        evict = Evict(reason="another rank of its group was lost")
        return lost_group, [(removed_id, evict) for removed_id in removed_ids if removed_id != member_id]

    def _check_registration(self, new: RegisterRank) -> Evict | None:
        if new.weights_digest != self._weights_digest:
            return Evict(reason="this worker's weights differ from those that the bus serves", final=True)
        others = self._registrations(new.group).values()
        if any(other.world_size != new.world_size for other in others):
            return Evict(reason=f"the other ranks at {new.group} have another --world-size", final=True)
        if any(other.rank == new.rank for other in others):
            # Not final: the rank's holder may be this very process, whose old connection has not timed out yet.
            return Evict(reason=f"rank {new.rank} at {new.group} is taken")
        for other in others:
            if differences := _differing_settings(new, other):
                reason = f"the ranks at {new.group} must have the same settings, but {'; '.join(differences)}"
                return Evict(reason=reason, final=True)
        return self._check_phase(new)

    def _check_phase(self, new: RegisterRank) -> Evict | None:
        """Another number of ranks gives other bits, so no block could go from prefill to decode."""
        other_phase = {"prefill": "decode", "decode": "prefill"}.get(new.phase)
        registrations = [state.registration for state in self.members.values() if state.registration]
        world_sizes = sorted({other.world_size for other in registrations if other.phase == other_phase})
        if not world_sizes or new.world_size in world_sizes:
            return None
        reason = f"a {new.phase} group needs as many ranks as a {other_phase} group, which has {world_sizes[0]}"
        return Evict(reason=reason, final=True)

    def _registrations(self, group_name: str) -> dict[str, RegisterRank]:
        """A group's registrations by member id, in the order of their ranks."""
        registrations = {}
        for member_id, state in self.members.items():
            if state.registration and state.registration.group == group_name:
                registrations[member_id] = state.registration
        member_ids = sorted(registrations, key=lambda member_id: registrations[member_id].rank)
        return {member_id: registrations[member_id] for member_id in member_ids}

    def _update_max_seq_len(self) -> None:
        open_groups = [group for group in self.groups.values() if not group.is_draining]
        self.max_seq_len = max((group.max_seq_len for group in open_groups), default=0)


def _differing_settings(new: RegisterRank, other: RegisterRank) -> list[str]:
    """A phrase for each flag in which two ranks differ, worded for the log of the new rank."""
    differences = []
    for flag in sorted(new.group_settings | other.group_settings):
        new_value = new.group_settings.get(flag, "unset")
        other_value = other.group_settings.get(flag, "unset")
        if new_value != other_value:
            differences.append(f"{flag} is {new_value} here and {other_value} at rank {other.rank}")
    return differences


def _common_capacity(capacities: list[Capacity]) -> Capacity:
    """Every rank runs every step, so a group has the least of each of its ranks' limits."""
    limits = {}
    for name in Capacity.model_fields:
        limits[name] = min(getattr(capacity, name) for capacity in capacities)
    return Capacity(**limits)
