"""The sequences that are in no group: queued for their turn, held for an adapter, or parked for a lost group."""

import heapq
import math
from collections.abc import Callable

from tokenbus_common.fairness import VirtualClock
from tokenbus_scheduler.sequence import QueueKey, Sequence
from tokenbus_scheduler.tenant import Resources, Tenant


class _TenantQueue:
    """One tenant's queued sequences, by priority and then by arrival."""

    def __init__(self) -> None:
        self.sequences: dict[QueueKey, Sequence] = {}
        self._heap: list[QueueKey] = []  # A removed sequence is freed at once, and its key is removed lazily.

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.queue_key] = sequence
        heapq.heappush(self._heap, sequence.queue_key)

    def first(self) -> Sequence:
        while self._heap[0] not in self.sequences:
            heapq.heappop(self._heap)
        return self.sequences[self._heap[0]]

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[sequence.queue_key]
        if self._heap[0] == sequence.queue_key:
            heapq.heappop(self._heap)
        elif len(self._heap) > 2 * len(self.sequences):  # Stale keys would pile up behind a first sequence that stays.
            self._heap = list(self.sequences)
            heapq.heapify(self._heap)


class WaitingQueue:
    """Each tenant has a queue, and the tenant with the lowest usage goes first. A parked sequence holds no other up.

    `num_bytes` is the memory of all three kinds. A sequence's size does not change while it is here.
    """

    def __init__(self) -> None:
        self.num_bytes = 0
        self._queues: dict[Tenant, _TenantQueue] = {}  # An empty queue is removed.
        self._clock = VirtualClock()  # Orders tenants of equal usage, as when they outnumber the slots.
        self._held: set[Sequence] = set()
        self._parked: dict[Sequence, float] = {}  # The value is the sequence's deadline.
        self._next_deadline = math.inf  # No parked sequence expires before this time.

    def add(self, sequence: Sequence) -> None:
        self._count_bytes(sequence, sequence.num_bytes())
        self._enqueue(sequence)

    def peek(self, total: Resources) -> Sequence | None:
        """The queued sequence whose turn it is."""
        if len(self._queues) <= 1:
            return next(iter(self._queues.values())).first() if self._queues else None

        def turn(sequence: Sequence) -> tuple[float, float, int]:
            _, arrival_index = sequence.queue_key
            return sequence.tenant.usage(total), self._clock.start_time(sequence.tenant.name), arrival_index

        return min((queue.first() for queue in self._queues.values()), key=turn)

    def pop(self, sequence: Sequence) -> None:
        """Remove the sequence that `peek` has just returned, which uses up its tenant's turn."""
        self._clock.charge(sequence.tenant.name, len(sequence.token_ids), sequence.tenant.weight)
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Remove a sequence that is queued, held or parked."""
        if sequence in self._held:
            self._held.remove(sequence)
        elif sequence in self._parked:
            del self._parked[sequence]
        else:
            queue = self._queues[sequence.tenant]
            queue.remove(sequence)
            if not queue.sequences:
                del self._queues[sequence.tenant]
        self._count_bytes(sequence, -sequence.num_bytes())

    def hold(self, sequence: Sequence) -> None:
        """Set a queued sequence aside until `resume`, which gives it its place back."""
        self.discard(sequence)
        self._held.add(sequence)
        self._count_bytes(sequence, sequence.num_bytes())

    def resume(self, sequence: Sequence) -> None:
        self._held.remove(sequence)
        self._enqueue(sequence)

    def park(self, sequence: Sequence, now: float) -> None:
        """Set a sequence aside until a group that can take it joins, or its recovery timeout passes."""
        deadline = now + sequence.recovery_timeout
        self._parked[sequence] = deadline
        self._count_bytes(sequence, sequence.num_bytes())
        self._next_deadline = min(self._next_deadline, deadline)

    def unpark(self, must_stay: Callable[[Sequence], bool]) -> None:
        """Queue the parked sequences again. Those that must stay keep their deadlines."""
        unparked = [sequence for sequence in self._parked if not must_stay(sequence)]
        for sequence in unparked:
            del self._parked[sequence]
            self._enqueue(sequence)

    def expired(self, now: float) -> list[Sequence]:
        """The parked sequences whose deadline has passed. The caller must end them."""
        if now <= self._next_deadline:
            return []
        later_deadlines = [deadline for deadline in self._parked.values() if deadline >= now]
        self._next_deadline = min(later_deadlines, default=math.inf)
        return [sequence for sequence, deadline in self._parked.items() if deadline < now]

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.tenant not in self._queues:
            self._queues[sequence.tenant] = _TenantQueue()
        self._queues[sequence.tenant].add(sequence)

    def _count_bytes(self, sequence: Sequence, num_bytes: int) -> None:
        self.num_bytes += num_bytes
        sequence.tenant.num_waiting_bytes += num_bytes
