"""Fetches: copies of cached blocks into a group's device, from another group or from its own disk.

A fetch only fills the prefix cache. Whatever becomes of it, its sequence is then admitted as any other is.
"""

import itertools
from collections.abc import Callable

from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.kv_transfer import BlockHash, CacheKind, Fetch, FetchDone
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import Sequence
from tokenbus_scheduler.transfer.block_copy import BlockCopy, HashesByKind
from tokenbus_scheduler.transfer.lenders import Lenders
from tokenbus_scheduler.transfer.links import MIN_TIMED_BYTES, Links

# A fetch is given up after this long, plus multiples of the times that its bytes and a step at each end should take.
MIN_DEADLINE_SECONDS = 3.0
COPY_TIME_FACTOR = 10
STEP_TIME_FACTOR = 3


class Fetcher:
    """`groups` is the membership's own dict."""

    def __init__(self, groups: dict[str, GroupScheduler]) -> None:
        self.links = Links()
        self.copies: dict[int, BlockCopy] = {}  # Those under way, by the fetch's id.
        self._groups = groups
        self._ids = itertools.count()
        self._incoming: dict[tuple[GroupScheduler, CacheKind, BlockHash], int] = {}  # The id of the fetch that has it.
        self._outbox: Outbox = []

    def lenders(self, sequence: Sequence, now: float) -> Lenders:
        return Lenders(sequence, self._groups.values(), self.links, now)

    def fetch_prefix(self, sequence: Sequence, source: GroupScheduler, target: GroupScheduler, now: float) -> None:
        """Keep a sequence that has just been assigned to `target` waiting, until that has the source's prefix."""

        def is_at_either_end(block_hash: BlockHash) -> bool:
            return block_hash in target.cache.tiers or source.cache.tiers.is_in_any_tier(block_hash)

        cached = list(itertools.takewhile(is_at_either_end, sequence.reusable_hashes()))
        prefix = source.cache.lendable_prefix(cached)
        if fetch_ids := self.fetch(sequence, source, target, target.cache.hashes_to_resume(prefix), now):
            target.assigned.await_fetches(sequence, fetch_ids, num_prefix_blocks=len(prefix))

    def fetch(
        self, sequence: Sequence, source: GroupScheduler, target: GroupScheduler, needed: HashesByKind, now: float
    ) -> set[int]:
        """Start copying what the target neither has nor expects. Returns the ids of the fetches that bring it."""
        fetch_ids = set()
        wanted: HashesByKind = {kind: [] for kind in needed}
        kept: HashesByKind = {kind: [] for kind in needed}
        for kind, hashes in needed.items():
            for block_hash in hashes:
                if block_hash in target.cache.kinds[kind]:
                    kept[kind].append(block_hash)
                elif (target, kind, block_hash) in self._incoming:
                    fetch_ids.add(self._incoming[target, kind, block_hash])
                else:
                    wanted[kind].append(block_hash)
        is_reachable = self.links.bytes_per_second(source, target, now) > 0
        if any(wanted.values()) and is_reachable and _has_room(target, wanted, kept):
            fetch_ids.add(self._start(BlockCopy(sequence, source, target, wanted, kept, now), now))
        return fetch_ids

    def on_done(self, rank_id: str, done: FetchDone, now: float) -> None:
        copy = self.copies.get(done.id)
        if copy is None:  # It was cancelled.
            return
        copy.add_answer(rank_id, done)
        if copy.pending_ranks:
            return
        num_cached_blocks = copy.cache_filled_blocks()
        if copy.failure:
            self._record_failure(copy, copy.failure, now)
        elif num_cached_blocks < copy.num_blocks:
            copy.forget_missing_on_disk()
        else:
            self.links.record_copy(copy.source, copy.target, copy.num_bytes, copy.seconds, now)
            log.debug("fetched", blocks=num_cached_blocks, bytes=copy.num_bytes, seconds=round(copy.seconds, 4))
        self._end(done.id, num_cached_blocks)

    def cancel_overdue(self, now: float) -> None:
        for copy in self.copies.values():
            if copy.source.has_step_from(copy.start_time) or copy.target.has_step_from(copy.start_time):
                copy.unblocked_time = now
        for copy in self.cancel(lambda copy: now - copy.unblocked_time > copy.max_seconds):
            if copy.num_bytes < MIN_TIMED_BYTES:
                self._record_failure(copy, "it took too long", now)
            else:  # The link may only be slow, and then the next copy gets more time or is not made.
                log.warning("a fetch of KV blocks took too long", group=copy.target.name, source=copy.source.name)
                self.links.record_upper_bound(copy.source, copy.target, copy.num_bytes / copy.max_seconds, now)

    def cancel(self, is_cancelled: Callable[[BlockCopy], bool]) -> list[BlockCopy]:
        """The blocks are free at once, since a worker learns of the cancel no later than of their next owner."""
        cancelled = {fetch_id: copy for fetch_id, copy in self.copies.items() if is_cancelled(copy)}
        for fetch_id, copy in cancelled.items():
            copy.target.cache_sync.cancel_fetch(fetch_id)
            self._end(fetch_id, num_cached_blocks=0)
        return list(cancelled.values())

    def remove_group(self, group: GroupScheduler) -> None:
        self.cancel(lambda copy: group in (copy.source, copy.target))
        self.links.remove_group(group)

    def take_outbox(self) -> Outbox:
        outbox = self._outbox
        self._outbox = []
        return outbox

    def _start(self, copy: BlockCopy, now: float) -> int:
        source = copy.source
        target = copy.target
        fetch_id = next(self._ids)
        self.copies[fetch_id] = copy
        self._incoming |= {(target, kind, each): fetch_id for kind, blocks in copy.blocks.items() for each in blocks}

        # Copies that share an end share its bandwidth.
        sharing = [other for other in self.copies.values() if other.target is target or other.source is source]
        copy_seconds = sum(other.num_bytes for other in sharing) / self.links.bytes_per_second(source, target, now)
        step_seconds = source.step_time.longest_seconds + target.step_time.longest_seconds
        copy.max_seconds = MIN_DEADLINE_SECONDS + COPY_TIME_FACTOR * copy_seconds + STEP_TIME_FACTOR * step_seconds

        peers = [] if source is target else source.info.transfer_addresses
        num_peer_steps = source.announce_hashes()
        target.cache_sync.start_fetch(
            Fetch(id=fetch_id, peers=peers, num_peer_steps=num_peer_steps, blocks=copy.blocks)
        )
        target.wake()
        return fetch_id

    def _end(self, fetch_id: int, num_cached_blocks: int) -> None:
        copy = self.copies.pop(fetch_id)
        for kind, blocks in copy.blocks.items():
            for block_hash in blocks:
                del self._incoming[copy.target, kind, block_hash]
        copy.release()
        copy.source.wake()
        copy.target.assigned.end_fetch(fetch_id)
        copy.target.wake()
        is_from_disk = copy.source is copy.target
        fetched = MetricEvent(
            attempt=copy.route.attempt,
            event="fetched",
            num_peer_blocks=0 if is_from_disk else num_cached_blocks,
            num_disk_blocks=num_cached_blocks if is_from_disk else 0,
            num_missed_blocks=copy.num_blocks - num_cached_blocks,
        )
        self._outbox.append((copy.route.gateway, fetched))

    def _record_failure(self, copy: BlockCopy, cause: str, now: float) -> None:
        source_name = "its disk" if copy.source is copy.target else copy.source.name
        log.warning("a fetch of KV blocks failed", group=copy.target.name, source=source_name, cause=cause)
        self.links.record_failure(copy.source, copy.target, now)


def _has_room(target: GroupScheduler, wanted: HashesByKind, kept: HashesByKind) -> bool:
    for kind, hashes in wanted.items():
        pool = target.cache.kinds[kind].device
        num_free_kept = sum(block_hash in pool and not pool.is_in_use(block_hash) for block_hash in kept[kind])
        if len(hashes) + num_free_kept > pool.num_free:
            return False
    return True
