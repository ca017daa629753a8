"""Handing sequences over: from a draining group to any other, and from a prefill group to one that decodes.

A sequence's blocks are copied ahead while it runs. Then it is assigned to the other group, and fetches the rest.
"""

from dataclasses import dataclass, field

from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.kv_transfer import Drained
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_scheduler.placement import best_group
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import Sequence
from tokenbus_scheduler.sequence_table import SequenceTable
from tokenbus_scheduler.transfer.fetcher import Fetcher


@dataclass
class _Plan:
    target: GroupScheduler
    num_offered_blocks: int = 0  # The leading blocks that the copies ahead have covered.
    fetch_ids: set[int] = field(default_factory=set)  # Of the latest copy ahead.


class Handover:
    """`groups` is the membership's own dict."""

    def __init__(self, groups: dict[str, GroupScheduler], sequences: SequenceTable, fetcher: Fetcher) -> None:
        self.is_waiting_for_room = False  # For a draining group's sequence, which is ahead of all that are queued.
        self._groups = groups
        self._sequences = sequences
        self._fetcher = fetcher
        self._plans: dict[GroupScheduler, dict[int, _Plan]] = {}  # By the source, and the sequence's id there.
        self._drained: set[GroupScheduler] = set()

    def tick(self, now: float) -> Outbox:
        self.is_waiting_for_room = False
        outbox: Outbox = []
        for group in self._groups.values():
            if group.is_draining:
                outbox += self._requeue_what_cannot_move(group)
                for sequence in self._hand_over(group, self._open_groups(), now):
                    outbox.append(_recovered(sequence))
            elif group.info.phase == "prefill" and group.running:
                self._hand_over(group, self._decoding_groups(group, now), now)
        return outbox

    def release_drained_groups(self) -> Outbox:
        """Call this after the groups' steps have been sent."""
        outbox: Outbox = []
        for group in self._groups.values():
            if not group.is_draining or not group.is_idle or group in self._drained:
                continue
            if not any(copy.source is group for copy in self._fetcher.copies.values()):
                self._drained.add(group)
                outbox += [(member_id, Drained()) for member_id in group.member_ids]
        return outbox

    def remove_group(self, group: GroupScheduler) -> None:
        self._plans.pop(group, None)
        self._drained.discard(group)

    def _open_groups(self) -> list[GroupScheduler]:
        return [group for group in self._groups.values() if not group.is_draining]

    def _decoding_groups(self, source: GroupScheduler, now: float) -> list[GroupScheduler]:
        """Only those that can fetch the source's blocks, since any other would compute the prompt again."""
        groups = [group for group in self._open_groups() if group.info.phase != "prefill"]
        return [group for group in groups if self._fetcher.links.bytes_per_second(source, group, now)]

    def _requeue_what_cannot_move(self, source: GroupScheduler) -> Outbox:
        """The sequences that have not started, and those that no other group can run."""
        targets = self._open_groups()
        stuck = [each for each in source.running.values() if not any(group.can_run(each) for group in targets)]
        outbox: Outbox = []
        for sequence in [*source.waiting, *stuck]:
            source.remove(sequence)
            self._sequences.requeue(sequence)
            outbox.append(_recovered(sequence))
        return outbox

    def _hand_over(self, source: GroupScheduler, targets: list[GroupScheduler], now: float) -> list[Sequence]:
        """Go through the running sequences, until one finds no room. Returns those that have moved."""
        old_plans = self._plans.get(source, {})
        plans = {sequence_id: plan for sequence_id, plan in old_plans.items() if sequence_id in source.running}
        self._plans[source] = plans
        moved = []
        for sequence in list(source.running.values()):
            plan = plans.get(sequence.id)
            is_copying = plan is not None and not plan.fetch_ids.isdisjoint(self._fetcher.copies)
            num_offered_blocks = plan.num_offered_blocks if plan else 0
            should_move = _should_move(sequence, source, has_copied=plan is not None and not is_copying)
            should_copy = not is_copying and sequence.cacheable and sequence.num_hashed_blocks > num_offered_blocks
            if not should_move and not should_copy:
                continue
            candidates = self._candidates(sequence, targets)
            if not candidates:
                continue
            lenders = self._fetcher.lenders(sequence, now)
            keeps_target = plan and plan.target in candidates and best_group(sequence, [plan.target], lenders)
            if not plan or not keeps_target:
                target = best_group(sequence, candidates, lenders)
                if target is None:
                    self.is_waiting_for_room |= source.is_draining
                    break
                plan = plans[sequence.id] = _Plan(target)
            if should_move:
                self._sequences.move(sequence, plan.target)
                self._fetcher.fetch_prefix(sequence, source, plan.target, now)
                moved.append(sequence)
            else:
                self._copy_ahead(sequence, source, plan, now)
        return moved

    def _candidates(self, sequence: Sequence, targets: list[GroupScheduler]) -> list[GroupScheduler]:
        candidates = [group for group in targets if group.can_run(sequence)]
        if sequence.adapter and candidates:
            return self._sequences.adapters.groups_for_handover(sequence, candidates)
        return candidates

    def _copy_ahead(self, sequence: Sequence, source: GroupScheduler, plan: _Plan, now: float) -> None:
        """The window or the snapshot is left for the move, since only the last one is of use."""
        plan.num_offered_blocks = sequence.num_hashed_blocks
        prefix = sequence.block_hashes(sequence.num_hashed_blocks * BLOCK_SIZE)
        plan.fetch_ids = self._fetcher.fetch(sequence, source, plan.target, {"full": prefix}, now)


def _should_move(sequence: Sequence, source: GroupScheduler, has_copied: bool) -> bool:
    if sequence.is_isolated or sequence.is_embedding:
        return False
    has_blocks_to_copy = sequence.cacheable and sequence.num_hashed_blocks > 0
    if source.is_draining:  # The stream goes on here during the long copy, and pauses only for the short one.
        return has_copied or not has_blocks_to_copy
    return sequence.is_decoding and sequence.cacheable and _can_resume_after_images(sequence, source)


def _can_resume_after_images(sequence: Sequence, source: GroupScheduler) -> bool:
    """Only full blocks are copied. Until an image's last block is full, the target would have to encode the image."""
    if not sequence.images:
        return True
    num_lendable_blocks = source.cache.num_lendable_blocks(sequence.reusable_hashes())
    return num_lendable_blocks * BLOCK_SIZE >= sequence.images[-1].end


def _recovered(sequence: Sequence) -> tuple[str, MetricEvent]:
    return sequence.route.gateway, MetricEvent(attempt=sequence.attempt, event="recovered")
