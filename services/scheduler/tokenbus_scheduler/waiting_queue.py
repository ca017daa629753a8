"""The sequences that are in no group: queued for their turn, or parked because no group is large enough for them."""

import heapq
import math

from tokenbus_scheduler.sequence import QueueKey, Sequence


class WaitingQueue:
    """Queued sequences leave by priority, then by arrival. A parked one holds no other sequence up."""

    def __init__(self) -> None:
        self._queued: set[Sequence] = set()
        self._heap: list[tuple[QueueKey, Sequence]] = []  # Entries of discarded sequences are removed lazily.
        self._parked: dict[Sequence, float] = {}  # The value is the sequence's deadline.
        self._next_deadline = math.inf  # No parked sequence expires before this time.

    def add(self, sequence: Sequence) -> None:
        self._queued.add(sequence)
        heapq.heappush(self._heap, (sequence.queue_key, sequence))

    def peek(self) -> Sequence | None:
        """The queued sequence whose turn it is."""
        while self._heap:
            _, sequence = self._heap[0]
            if sequence in self._queued:
                return sequence
            heapq.heappop(self._heap)
        return None

    def pop(self) -> None:
        """Remove the sequence that `peek` has just returned."""
        _, sequence = heapq.heappop(self._heap)
        self._queued.remove(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Remove a sequence that has ended, if it is queued or parked. It must not be added again."""
        self._parked.pop(sequence, None)
        self._queued.discard(sequence)
        # Stale entries would pile up behind a first sequence that stays in the queue.
        if len(self._heap) > 2 * len(self._queued):
            self._heap = [(queued.queue_key, queued) for queued in self._queued]
            heapq.heapify(self._heap)

    def park(self, sequence: Sequence, now: float) -> None:
        """Set a sequence aside until a large enough group joins, or its recovery timeout passes."""
        deadline = now + sequence.recovery_timeout
        self._parked[sequence] = deadline
        self._next_deadline = min(self._next_deadline, deadline)

    def unpark(self, max_seq_len: int) -> None:
        """Queue the parked sequences that a group with this `max_seq_len` can hold."""
        fitting = [sequence for sequence in self._parked if sequence.required_len <= max_seq_len]
        for sequence in fitting:
            del self._parked[sequence]
            self.add(sequence)

    def expired(self, now: float) -> list[Sequence]:
        """The parked sequences whose deadline has passed. The caller must end them."""
        if now <= self._next_deadline:
            return []
        later_deadlines = [deadline for deadline in self._parked.values() if deadline >= now]
        self._next_deadline = min(later_deadlines, default=math.inf)
        return [sequence for sequence, deadline in self._parked.items() if deadline < now]
