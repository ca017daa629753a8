"""The sequences that are assigned to one worker group: those that run, and those that wait to be admitted."""

import itertools
from collections import Counter

from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_scheduler.image_cache import ImageCache
from tokenbus_scheduler.kv_cache.prefix_cache import PrefillCost, PrefixCache
from tokenbus_scheduler.sequence import Sequence, num_blocks_for
from tokenbus_scheduler.tenant import Tenant


class AssignedSequences:
    """Keeps the counts over a group's sequences, and releases what a sequence holds when it is removed."""

    def __init__(self, num_slots: int, cache: PrefixCache, images: ImageCache) -> None:
        self.free_slots = num_slots
        self.running: dict[int, Sequence] = {}  # By sequence id, in the order of admission.
        self.waiting: dict[Sequence, PrefillCost] = {}  # Admitted as soon as a step has budget left.
        self.fetching: dict[Sequence, set[int]] = {}  # The waiting sequences that need fetches, and the fetches' ids.
        self.tenants: Counter[Tenant] = Counter()  # Running and waiting sequences, by tenant. No count is zero.
        self.num_prioritized = 0  # Sequences with a priority other than 0. Without any, no step sorts by priority.
        # The sums of the waiting sequences' costs.
        self.num_waiting_tokens = 0
        self.num_waiting_blocks = 0
        self.num_waiting_window_blocks = 0

        self._cache = cache
        self._images = images
        self._sequence_ids = itertools.count()
        self._removed_ids: list[int] = []
        self._may_have_isolated = False

    @property
    def num_reserved_blocks(self) -> int:
        """The blocks of the waiting sequences, and the one that each running sequence may need soon."""
        return self.num_waiting_blocks + len(self.running)

    def add(self, sequence: Sequence) -> None:
        self._add_waiting(sequence, self._cache.estimate_cost(sequence))
        if sequence.is_isolated:  # A crash count rises only while its sequence is between two groups.
            self._may_have_isolated = True
        if sequence.priority:
            self.num_prioritized += 1
        self.tenants[sequence.tenant] += 1
        self.free_slots -= 1

    def set_running(self, sequence: Sequence) -> None:
        """Move a waiting sequence to the running ones, under a new id."""
        self._remove_waiting(sequence)
        sequence.id = next(self._sequence_ids)
        self.running[sequence.id] = sequence

    def remove(self, sequence: Sequence) -> None:
        """The sequence's blocks are free at once: their next owner writes in a later step than any in flight."""
        if sequence in self.waiting:
            self._remove_waiting(sequence)
        else:
            del self.running[sequence.id]
            self._removed_ids.append(sequence.id)
            self._cache.release(sequence)
            sequence.fast_schedule_until = 0  # The step being built may yet come to a preempted sequence.
        if sequence.images:
            self._images.release(sequence)
        if sequence.priority:
            self.num_prioritized -= 1
        self.tenants[sequence.tenant] -= 1
        if not self.tenants[sequence.tenant]:
            del self.tenants[sequence.tenant]
        self.free_slots += 1

    def take_removed_ids(self) -> list[int]:
        """The running sequences that were removed since the last call, for a step that is being sent."""
        removed_ids = self._removed_ids
        self._removed_ids = []
        return removed_ids

    def await_fetches(self, sequence: Sequence, fetch_ids: set[int], num_prefix_blocks: int) -> None:
        """The fetches hold the prefix's blocks, so the waiting sequence reserves only the rest."""
        cost = self.waiting[sequence]
        self._remove_waiting(sequence)
        num_tokens = len(sequence.token_ids) - num_prefix_blocks * BLOCK_SIZE
        self._add_waiting(sequence, cost._replace(num_blocks=num_blocks_for(num_tokens), num_tokens=num_tokens))
        self.fetching[sequence] = fetch_ids

    def end_fetch(self, fetch_id: int) -> None:
        """Let the sequences go on that wait for no other fetch."""
        for sequence, fetch_ids in list(self.fetching.items()):
            fetch_ids.discard(fetch_id)
            if not fetch_ids:
                self._remove_waiting(sequence)
                self._add_waiting(sequence, self._cache.estimate_cost(sequence))

    def find_isolated(self) -> Sequence | None:
        if self._may_have_isolated:
            for sequence in itertools.chain(self.running.values(), self.waiting):
                if sequence.is_isolated:
                    return sequence
        self._may_have_isolated = False
        return None

    def _add_waiting(self, sequence: Sequence, cost: PrefillCost) -> None:
        self.waiting[sequence] = cost
        self.num_waiting_blocks += cost.num_blocks
        self.num_waiting_window_blocks += cost.num_window_blocks
        self.num_waiting_tokens += cost.num_tokens

    def _remove_waiting(self, sequence: Sequence) -> None:
        self.fetching.pop(sequence, None)
        cost = self.waiting.pop(sequence)
        self.num_waiting_blocks -= cost.num_blocks
        self.num_waiting_window_blocks -= cost.num_window_blocks
        self.num_waiting_tokens -= cost.num_tokens
