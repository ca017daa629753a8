"""The sequences that are in no group: queued for their turn, or stranded for want of a group that can hold them."""

import heapq
import math

from tokenbus_scheduler.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self._queued: set[Sequence] = set()
        self._heap: list[tuple[tuple[int, int], Sequence]] = []  # may still hold some that have left the queue
        self._stranded: dict[Sequence, float] = {}  # until when
        self._next_expiry = math.inf  # or earlier

    def add(self, sequence: Sequence) -> None:
        self._queued.add(sequence)
        heapq.heappush(self._heap, (sequence.queue_key, sequence))

    def first(self) -> Sequence | None:
        while self._heap and self._heap[0][1] not in self._queued:
            heapq.heappop(self._heap)
        return self._heap[0][1] if self._heap else None

    def take_first(self) -> None:
        self._queued.remove(heapq.heappop(self._heap)[1])

    def discard(self, sequence: Sequence) -> None:
        """For one that has ended, and so never comes back."""
        self._stranded.pop(sequence, None)
        self._queued.discard(sequence)
        if len(self._heap) > 2 * len(self._queued):  # behind a first that stays, they would pile up
            self._heap = [entry for entry in self._heap if entry[1] in self._queued]
            heapq.heapify(self._heap)

    def park(self, sequence: Sequence, now: float) -> None:
        deadline = self._stranded[sequence] = now + sequence.recovery_timeout
        self._next_expiry = min(self._next_expiry, deadline)

    def unpark(self, room: int) -> None:
        """Queue the stranded that a group of that length can hold."""
        for sequence in [each for each in self._stranded if each.required_len <= room]:
            del self._stranded[sequence]
            self.add(sequence)

    def expired(self, now: float) -> list[Sequence]:
        """The stranded that have waited long enough. The caller must end them."""
        if now <= self._next_expiry:
            return []
        self._next_expiry = min((each for each in self._stranded.values() if now <= each), default=math.inf)
        return [sequence for sequence, deadline in self._stranded.items() if now > deadline]
