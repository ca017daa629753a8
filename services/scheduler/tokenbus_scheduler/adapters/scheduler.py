"""Gives every sequence with an adapter a slot that holds it, and places the sequence where there is one.

A sequence uses a slot until it ends, also while it is preempted, so its adapter is not read twice. One that has no
filled slot is held aside in the waiting queue, where it delays no other. When the wait ends, only one batch of the held
sequences keeps the slot. The others ask for it in their turn, so a long queue keeps no other adapter out.
"""

from collections import Counter

from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.model_info import AdapterInfo, ModelInfo
from tokenbus_common.protocol.steps import AdapterLoaded
from tokenbus_scheduler.adapters.slots import AdapterSlot, AdapterSlots
from tokenbus_scheduler.placement import best_group
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import Sequence
from tokenbus_scheduler.transfer.lenders import Lenders
from tokenbus_scheduler.waiting_queue import WaitingQueue


class AdapterScheduler:
    """`groups` is the membership's own dict."""

    def __init__(self, model: ModelInfo, groups: dict[str, GroupScheduler], queue: WaitingQueue) -> None:
        self._model = model
        self._groups = groups
        self._queue = queue
        self.slots_by_group: dict[GroupScheduler, AdapterSlots] = {}
        self._slot_by_sequence: dict[Sequence, AdapterSlot] = {}
        self._held: dict[Sequence, AdapterSlots] = {}
        self._outbox: Outbox = []

    def can_serve(self, adapter: AdapterInfo) -> bool:
        """With slots, an adapter that is no longer listed still serves the replies that began on it."""
        return bool(self._model.max_loras) or any(adapter.digest == each.digest for each in self._model.adapters)

    def acquire(self, sequence: Sequence) -> bool:
        """Whether the sequence has a filled slot in a group that is large enough, or can take one now."""
        slot = self._slot_by_sequence.get(sequence)
        if slot and slot.group.can_take(sequence):
            return True
        self.release(sequence)
        filled = self._filled_slots(sequence)
        if filled:
            self._use(filled[0], sequence)
        return bool(filled)

    def hold(self, sequence: Sequence) -> None:
        """Set aside a queued sequence for which `acquire` failed, until its adapter is in a slot."""
        digest = _adapter_of(sequence).digest

        def delay(slots: AdapterSlots) -> tuple[bool, bool, int, int]:
            is_on_its_way = digest in slots.waiting or slots.find(digest) is not None
            return not is_on_its_way, slots.evictable() is None, len(slots.waiting), len(slots.group.running)

        slots = min(self._candidates(sequence), key=delay)
        self._held[sequence] = slots
        self._queue.hold(sequence)
        slot = slots.find(digest)
        if slot and not slots.is_draining(slot):
            self._use(slot, sequence)
        else:
            slots.waiting.setdefault(digest, {})[sequence] = None

    def usable_slots(self, sequence: Sequence) -> dict[GroupScheduler, AdapterSlot]:
        """Where the sequence can run now. `acquire` must have succeeded."""
        own_slot = self._slot_by_sequence[sequence]
        return {slot.group: slot for slot in [own_slot, *self._filled_slots(sequence)]}

    def place(self, sequence: Sequence, lenders: Lenders) -> GroupScheduler | None:
        """As `best_group`, among the groups of `usable_slots`."""
        group = best_group(sequence, self.usable_slots(sequence), lenders)
        self._prefetch(sequence, self._candidates(sequence), may_evict=group is None)
        if group:
            self.move(sequence, group)
        return group

    def groups_for_handover(self, sequence: Sequence, groups: list[GroupScheduler]) -> list[GroupScheduler]:
        """Those of the groups that have a running sequence's adapter. If none has, they start to load it."""
        slots = self.usable_slots(sequence)
        usable = [group for group in groups if group in slots]
        if not usable:
            self._prefetch(sequence, [self.slots_by_group[group] for group in groups], may_evict=True)
        return usable

    def move(self, sequence: Sequence, group: GroupScheduler) -> None:
        """Give the sequence its slot in one of the groups of `usable_slots`."""
        slot = self.usable_slots(sequence)[group]
        self.release(sequence)
        self._use(slot, sequence)
        sequence.adapter_index = slot.index

    def release(self, sequence: Sequence) -> bool:
        """Take the sequence's slot from it, or end its wait for one. Returns whether it was held."""
        slot = self._slot_by_sequence.pop(sequence, None)
        if slot:
            del slot.users[sequence]
        slots = self._held.pop(sequence, None)
        if slots and not slot:
            digest = _adapter_of(sequence).digest
            del slots.waiting[digest][sequence]
            if not slots.waiting[digest]:
                del slots.waiting[digest]
        return slots is not None

    def serve_waiting(self) -> bool:
        """Give slots to the adapters that wait, in their order. Returns whether a sequence went back to the queue."""
        has_requeued = False
        for slots in self.slots_by_group.values():
            while slots.waiting:
                digest, sequences = next(iter(slots.waiting.items()))
                slot = slots.find(digest)
                if slot is None:
                    slot = slots.evictable()
                    if slot is None:
                        break
                    self._outbox += slots.load(slot, _adapter_of(next(iter(sequences))))
                del slots.waiting[digest]
                slots.mark_used(slot)
                for sequence in sequences:
                    self._use(slot, sequence)
                if not slot.pending_ranks:
                    self._requeue(slot, list(sequences))
                    has_requeued = True
        return has_requeued

    def take_outbox(self) -> Outbox:
        outbox = self._outbox
        self._outbox = []
        return outbox

    def on_loaded(self, member_id: str, loaded: AdapterLoaded) -> list[tuple[Sequence, str]]:
        """Returns the sequences that the caller must fail, each with the cause."""
        slots = next(slots for slots in self.slots_by_group.values() if member_id in slots.group.member_ids)
        slot = next(slot for slot in slots.slots if slot.index == loaded.slot)
        slot.pending_ranks.remove(member_id)
        slot.failure = slot.failure or loaded.failure
        if slot.pending_ranks:
            return []
        if slot.failure:
            return self._on_failure(slots, slot, slot.failure)
        assert slot.adapter
        log.info("adapter loaded", adapter=slot.adapter.name, digest=slot.adapter.digest, group=slots.group.name)
        self._requeue(slot, list(slot.users))
        return []

    def remove_group(self, group: GroupScheduler) -> None:
        slots = self.slots_by_group.pop(group, None)
        if slots is None:
            return
        users = [sequence for slot in slots.slots for sequence in slot.users]
        waiting = [sequence for sequences in slots.waiting.values() for sequence in sequences]
        for sequence in users + waiting:
            if self.release(sequence):
                self._queue.resume(sequence)

    def _on_failure(self, slots: AdapterSlots, slot: AdapterSlot, cause: str) -> list[tuple[Sequence, str]]:
        adapter = slot.adapter
        assert adapter
        log.warning("an adapter cannot be loaded", adapter=adapter.name, group=slots.group.name, cause=cause)
        slot.adapter = None
        slots.last_failed_digest = adapter.digest
        failures = []
        for sequence in list(slot.users):
            # Another group may have read the files while they were there, or they may have a copy elsewhere.
            if self._filled_slots(sequence) or _adapter_of(sequence).source != adapter.source:
                self.release(sequence)
                self._queue.resume(sequence)
            else:
                failures.append((sequence, cause))
        return failures

    def _prefetch(self, sequence: Sequence, candidates: list[AdapterSlots], may_evict: bool) -> None:
        """Spread a busy adapter to the other groups, so that its later sequences can run there."""
        adapter = _adapter_of(sequence)
        for slots in candidates:
            is_wanted = slots.group.has_free_slot and not slots.waiting and slots.last_failed_digest != adapter.digest
            if not is_wanted or slots.find(adapter.digest):
                continue
            slot = slots.evictable()
            if slot and (may_evict or slot.adapter is None):
                self._outbox += slots.load(slot, adapter)

    def _candidates(self, sequence: Sequence) -> list[AdapterSlots]:
        """The slots of every group that can take the sequence."""
        groups = [group for group in self._groups.values() if group.can_take(sequence)]
        for group in groups:
            if group not in self.slots_by_group:
                self.slots_by_group[group] = AdapterSlots(group, self._model)
        return [self.slots_by_group[group] for group in groups]

    def _filled_slots(self, sequence: Sequence) -> list[AdapterSlot]:
        """A reply that is under way may take a draining slot, since its adapter's files may be gone."""
        filled = []
        for slots in self._candidates(sequence):
            slot = slots.find(_adapter_of(sequence).digest)
            if slot and not slot.pending_ranks and (_is_under_way(sequence) or not slots.is_draining(slot)):
                filled.append(slot)
        return filled

    def _use(self, slot: AdapterSlot, sequence: Sequence) -> None:
        slot.users[sequence] = None
        self._slot_by_sequence[sequence] = slot
        slots = self.slots_by_group[slot.group]
        if not slots.is_draining(slot):
            slots.mark_used(slot)

    def _requeue(self, slot: AdapterSlot, sequences: list[Sequence]) -> None:
        """End the wait of held users of a filled slot. Some always keep it, or loads could alternate and serve none."""
        for index, sequence in enumerate(_tenants_in_turn(sequences)):
            if index < slot.group.capacity.max_batch_size or _is_under_way(sequence):
                del self._held[sequence]
            else:
                self.release(sequence)
            self._queue.resume(sequence)


def _tenants_in_turn(sequences: list[Sequence]) -> list[Sequence]:
    """Every tenant's most urgent sequence, then every tenant's second, and so on."""
    counts: Counter[str] = Counter()
    turns: dict[Sequence, int] = {}
    for sequence in sorted(sequences, key=lambda sequence: sequence.queue_key):
        turns[sequence] = counts[sequence.tenant.name]
        counts[sequence.tenant.name] += 1
    return sorted(turns, key=lambda sequence: turns[sequence])


def _is_under_way(sequence: Sequence) -> bool:
    return len(sequence.token_ids) > sequence.num_prompt_tokens


def _adapter_of(sequence: Sequence) -> AdapterInfo:
    assert sequence.adapter
    return sequence.adapter
