"""The sequences that are in no group: queued for their turn, or parked because no group is large enough for them."""

import heapq
import math

from tokenbus_scheduler.sequence import QueueKey, Sequence


class WaitingQueue:
    """Queued sequences leave by priority, then by arrival. A parked one holds no other sequence up.

    `num_bytes` is the memory of both kinds. A sequence's size does not change while it is here.
    """

    def __init__(self) -> None:
        self.num_bytes = 0
        self._queued: dict[QueueKey, Sequence] = {}
        self._heap: list[QueueKey] = []  # A discarded sequence is freed at once, and its key is removed lazily.
        self._parked: dict[Sequence, float] = {}  # The value is the sequence's deadline.
        self._next_deadline = math.inf  # No parked sequence expires before this time.

    def add(self, sequence: Sequence) -> None:
        self.num_bytes += sequence.num_bytes()
        self._enqueue(sequence)

    def peek(self) -> Sequence | None:
        """The queued sequence whose turn it is."""
        while self._heap:
            if sequence := self._queued.get(self._heap[0]):
                return sequence
            heapq.heappop(self._heap)
        return None

    def pop(self) -> None:
        """Remove the sequence that `peek` has just returned."""
        sequence = self._queued.pop(heapq.heappop(self._heap))
        self.num_bytes -= sequence.num_bytes()

    def discard(self, sequence: Sequence) -> None:
        """Remove a sequence that has ended while it was queued or parked. It must not be added again."""
        if sequence in self._parked:
            del self._parked[sequence]
        else:
            del self._queued[sequence.queue_key]
        self.num_bytes -= sequence.num_bytes()
        # Stale keys would pile up behind a first sequence that stays in the queue.
        if len(self._heap) > 2 * len(self._queued):
            self._heap = list(self._queued)
            heapq.heapify(self._heap)

    def park(self, sequence: Sequence, now: float) -> None:
        """Set a sequence aside until a large enough group joins, or its recovery timeout passes."""
        deadline = now + sequence.recovery_timeout
        self._parked[sequence] = deadline
        self.num_bytes += sequence.num_bytes()
        self._next_deadline = min(self._next_deadline, deadline)

    def unpark(self, max_seq_len: int) -> None:
        """Queue the parked sequences that a group with this `max_seq_len` can hold."""
        fitting = [sequence for sequence in self._parked if sequence.required_len <= max_seq_len]
        for sequence in fitting:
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
        self._queued[sequence.queue_key] = sequence
        heapq.heappush(self._heap, sequence.queue_key)
