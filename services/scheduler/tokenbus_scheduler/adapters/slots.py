"""One worker group's slots for LoRA adapters, from the least recently used on."""

from dataclasses import dataclass, field

from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.model_info import AdapterInfo, ModelInfo
from tokenbus_common.protocol.steps import LoadAdapter
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import Sequence


@dataclass(eq=False)
class AdapterSlot:
    group: GroupScheduler
    index: int
    adapter: AdapterInfo | None = None
    pending_ranks: set[str] = field(default_factory=set)  # Those that have not answered the LoadAdapter.
    failure: str | None = None  # The first that a rank has answered with.
    users: dict[Sequence, None] = field(default_factory=dict)  # An ordered set.

    @property
    def is_evictable(self) -> bool:
        return not self.users and not self.pending_ranks


class AdapterSlots:
    """Without --max-loras, the slots hold the listed adapters from the start, and no other adapter is asked for."""

    def __init__(self, group: GroupScheduler, model: ModelInfo) -> None:
        self.group = group
        # The sequences that wait for a slot, by their adapter's digest, in the order of first arrival.
        self.waiting: dict[str, dict[Sequence, None]] = {}
        self.last_failed_digest: str | None = None
        if model.max_loras:
            self.slots = [AdapterSlot(group, index) for index in range(model.max_loras)]
        else:
            self.slots = [AdapterSlot(group, index, adapter) for index, adapter in enumerate(model.adapters)]

    def find(self, digest: str) -> AdapterSlot | None:
        """The slot that holds the adapter, or is being filled with it."""
        return next((slot for slot in self.slots if slot.adapter and slot.adapter.digest == digest), None)

    def is_draining(self, slot: AdapterSlot) -> bool:
        """While an adapter waits, the least recently used slot takes no new sequence, so that the wait ends."""
        return bool(self.waiting) and slot is self.slots[0]

    def evictable(self) -> AdapterSlot | None:
        """An empty slot, or else the least recently used of those that no sequence needs."""
        slots = [slot for slot in self.slots if slot.is_evictable]
        return min(slots, key=lambda slot: slot.adapter is not None, default=None)

    def mark_used(self, slot: AdapterSlot) -> None:
        self.slots.remove(slot)
        self.slots.append(slot)

    def load(self, slot: AdapterSlot, adapter: AdapterInfo) -> Outbox:
        slot.adapter = adapter
        slot.failure = None
        slot.pending_ranks = set(self.group.member_ids)
        self.mark_used(slot)
        message = LoadAdapter(slot=slot.index, adapter=adapter)
        return [(member_id, message) for member_id in self.group.member_ids]
