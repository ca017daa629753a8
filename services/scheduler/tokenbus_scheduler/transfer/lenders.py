"""Where a sequence's prefix is cached, and whether a copy from there would be faster than computing it."""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.planner.step_time import StepTimeEstimates
from tokenbus_scheduler.sequence import Sequence
from tokenbus_scheduler.transfer.links import Links

FETCH_LATENCY_SECONDS = 0.005  # For the messages around a copy, and its connection.


class Offer(NamedTuple):
    source: GroupScheduler  # The target itself for its disk.
    num_saved_tokens: int
    saved_seconds: float


class Lenders:
    """The caches of all groups as one sequence sees them, at one moment. `groups` may each be a source or a target."""

    def __init__(self, sequence: Sequence, groups: Collection[GroupScheduler], links: Links, now: float) -> None:
        # Placement uses these too, since it subtracts an offer's saving from its own estimate.
        self.step_times = StepTimeEstimates(group.step_time for group in groups)
        self._sequence = sequence
        self._groups = groups
        self._links = links
        self._now = now

    def best_offer(self, target: GroupScheduler, num_uncached_tokens: int) -> Offer | None:
        """The better of the target's own disk and the group with the longest prefix. None if computing is faster."""
        if num_uncached_tokens <= BLOCK_SIZE or (len(self._groups) == 1 and not target.cache.has_disk):
            return None
        num_cached_blocks = (len(self._sequence.token_ids) - num_uncached_tokens) // BLOCK_SIZE
        offers = [self._offer(target, target, num_cached_blocks)]
        for source, num_blocks in self._num_blocks_by_group.items():
            if num_blocks <= num_cached_blocks:
                break
            if source is not target and self._links.bytes_per_second(source, target, self._now):
                offers.append(self._offer(source, target, num_cached_blocks))
                break
        return max(filter(None, offers), key=lambda offer: offer.saved_seconds, default=None)

    def _offer(self, source: GroupScheduler, target: GroupScheduler, num_cached_blocks: int) -> Offer | None:
        num_blocks = self._num_blocks_by_group.get(source, 0)
        bytes_per_second = self._links.bytes_per_second(source, target, self._now)
        if num_blocks <= num_cached_blocks or not bytes_per_second:
            return None
        num_new_blocks = num_blocks - num_cached_blocks
        needed = target.cache.hashes_to_resume(self._sequence.reusable_hashes()[:num_blocks])
        num_bytes = sum(min(len(hashes), num_new_blocks) * target.block_bytes(kind) for kind, hashes in needed.items())
        step_time = self.step_times.of(target.step_time)
        # A fetch starts after the steps in flight, and its sequence then waits behind the next ones.
        copy_seconds = FETCH_LATENCY_SECONDS + target.seconds_in_flight(step_time) + num_bytes / bytes_per_second
        num_saved_tokens = num_new_blocks * BLOCK_SIZE
        saved_seconds = num_saved_tokens * step_time.seconds_per_token - copy_seconds
        return Offer(source, num_saved_tokens, saved_seconds) if saved_seconds > 0 else None

    @cached_property
    def _num_blocks_by_group(self) -> dict[GroupScheduler, int]:
        """The groups that have any, from the longest prefix to the shortest."""
        block_hashes = self._sequence.reusable_hashes()
        lengths = [(group, group.cache.num_lendable_blocks(block_hashes)) for group in self._groups]
        return dict(sorted((entry for entry in lengths if entry[1]), key=lambda entry: entry[1], reverse=True))
