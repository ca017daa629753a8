"""After a scheduler's restart, a stream waits a moment for the worker that has its blocks."""

import math

from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_scheduler.cluster.membership import Membership
from tokenbus_scheduler.sequence import Sequence

RECONNECT_SECONDS = 0.5  # By then every running worker has found the new scheduler.
MAX_WAIT_SECONDS = 10.0  # For groups of several ranks, which rendezvous and capture their graphs again.
MAX_UNCACHED_TOKENS = 2 * BLOCK_SIZE  # A stream that would compute no more than this again does not wait.


class RejoinWait:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._start_time = math.inf

    def note_hello(self, now: float) -> None:
        self._start_time = min(self._start_time, now)

    def holds(self, sequence: Sequence, now: float) -> bool:
        """Whether the sequence should stay in the queue for now."""
        was_computed = sequence.num_ever_computed_tokens > 0
        return was_computed and self._expects_workers(now) and self._lacks_cached_blocks(sequence)

    def _expects_workers(self, now: float) -> bool:
        age = now - self._start_time
        return age < RECONNECT_SECONDS or (age < MAX_WAIT_SECONDS and self._membership.has_joining_group())

    def _lacks_cached_blocks(self, sequence: Sequence) -> bool:
        """False for an attempt that this scheduler has run itself, and where no worker keeps a cache."""
        groups = [group for group in self._membership.groups.values() if group.info.kv_format]
        if sequence.num_cached_tokens is not None or not groups:
            return False
        num_blocks = max(group.cache.num_lendable_blocks(sequence.reusable_hashes()) for group in groups)
        return len(sequence.token_ids) - num_blocks * BLOCK_SIZE > MAX_UNCACHED_TOKENS
