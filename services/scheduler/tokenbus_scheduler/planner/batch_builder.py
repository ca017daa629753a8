"""Continuous batching with chunked prefill: which of a group's sequences a step computes, and how many tokens of each.

Each step has a token budget. Every decoding sequence gets one token first; prompts take what is left, and go on in
the next step if they do not fit. A sequence that lacks a block preempts another.
"""

import itertools
from collections import deque
from operator import attrgetter

from tokenbus_common.fairness import VirtualClock
from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_scheduler.image_cache import ImageCache
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.kv_cache.prefix_cache import PrefixCache
from tokenbus_scheduler.kv_cache.window_cache import WindowCache
from tokenbus_scheduler.planner.assigned import AssignedSequences
from tokenbus_scheduler.planner.prefill_turns import in_turns
from tokenbus_scheduler.planner.scheduled_step import ScheduledStep
from tokenbus_scheduler.sequence import Sequence, num_blocks_for
from tokenbus_scheduler.tenant import Tenant

MAX_NEW_SEQUENCE_TOKENS = 1 << 20  # A step admits no more once its new sequences are this long, which bounds its size.


class BatchBuilder:
    """`steps_in_flight` is the group's own queue, which is only read here."""

    def __init__(
        self,
        capacity: Capacity,
        assigned: AssignedSequences,
        cache: PrefixCache,
        images: ImageCache,
        steps_in_flight: deque[ScheduledStep],
    ) -> None:
        # The scheduler's core empties these three lists once it has sent the group's steps.
        self.started: list[Sequence] = []  # Admitted for the first time, to any group.
        self.preempted: list[Sequence] = []
        self.recomputing: list[tuple[Sequence, int]] = []  # Admitted with this many tokens to compute a second time.
        self.num_unscheduled_tokens = 0  # What the last step left of the running prefills.

        self._capacity = capacity
        self._assigned = assigned
        self._running = assigned.running
        self._waiting = assigned.waiting
        self._cache = cache
        self._pool = cache.pool
        self._max_seq_len = cache.max_seq_len
        self._images = images
        self._steps_in_flight = steps_in_flight
        # For the step being built: the tenants from the fewest blocks for their weight to the most. Empty for just one.
        self._tenant_ranks: dict[Tenant, int] = {}
        self._prefill_clock = VirtualClock()

    def fill(self, step: ScheduledStep) -> None:
        """Add decodes and prefill chunks to an empty step, and allocate their blocks. The step may stay empty."""
        self._rank_tenants()
        if isolated := self._assigned.find_isolated():
            if not self._steps_in_flight:
                self._schedule_isolated(isolated, step)
            return
        if self._tenant_ranks:
            self._schedule_tenants(step)
        else:
            self._schedule_running(self._running_in_order(), step)
            if self._waiting:
                self._schedule_waiting(step)
        self._count_unscheduled_tokens()

    def _schedule_running(self, sequences: list[Sequence], step: ScheduledStep) -> None:
        # The loop runs for every row, so it reads and counts through locals.
        token_budget = step.token_budget
        append_sequence_id = step.sequence_ids.append
        append_num_tokens = step.num_scheduled_tokens.append
        for sequence in sequences:
            if not token_budget:
                break
            if sequence.num_computed_tokens < sequence.fast_schedule_until:
                sequence.num_computed_tokens += 1
                token_budget -= 1
                append_sequence_id(sequence.id)
                append_num_tokens(1)
            elif sequence.id in self._running:  # An earlier sequence may have preempted this one.
                step.token_budget = token_budget
                self._schedule_sequence(sequence, step)
                token_budget = step.token_budget
        step.token_budget = token_budget

    def _running_in_order(self) -> list[Sequence]:
        """Decodes before prefills, and each by priority, then by admission.

        A decode's victim is never ahead of it in this order, and a prefill preempts only while the step is empty. So no
        victim is in the step already.
        """
        sequences = list(self._running.values())
        if self._assigned.num_prioritized:
            sequences.sort(key=attrgetter("priority"))
        # No sequence is admitted until every earlier prefill is scheduled, or cut for a snapshot. So without a state
        # cache only the youngest can be in prefill, and the order of admission already puts the decodes first.
        if self._assigned.num_prioritized or self._cache.state_cache:
            sequences.sort(key=lambda sequence: sequence.num_unscheduled_tokens > 1)
        return sequences

    def _schedule_waiting(self, step: ScheduledStep) -> None:
        for sequence in sorted(self._waiting, key=attrgetter("queue_key")):
            if not self._admit_if_allowed(sequence, step):
                break

    def _rank_tenants(self) -> None:
        self._tenant_ranks = {}
        if len(self._assigned.tenants) > 1:
            tenants = sorted(self._assigned.tenants, key=lambda tenant: tenant.num_blocks / tenant.weight)
            self._tenant_ranks = {tenant: rank for rank, tenant in enumerate(tenants)}

    def _schedule_tenants(self, step: ScheduledStep) -> None:
        """Schedule the decodes, and then let the tenants take turns at the rest of the budget.

        The decodes are in the order of `_preemption_key`, so no victim is in the step already.
        """
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        for sequence in sorted(self._running.values(), key=self._preemption_key):
            is_prefill = len(sequence.token_ids) - sequence.num_computed_tokens > 1
            (prefills if is_prefill else decodes).append(sequence)
        self._schedule_running(decodes, step)

        prefills += sorted(self._waiting, key=attrgetter("queue_key"))
        is_admitting = True
        for sequence in in_turns(prefills, step, self._prefill_clock):
            if sequence in self._waiting:
                is_admitting = is_admitting and self._admit_if_allowed(sequence, step)
            elif sequence.id in self._running:
                self._schedule_sequence(sequence, step)

    def _schedule_isolated(self, sequence: Sequence, step: ScheduledStep) -> None:
        """Give the sequence a step of its own, so that a further crash counts against no other."""
        step.is_isolated = True
        if sequence.images:
            self._clear_encoder_for(sequence)
        if sequence in self._waiting:
            # If blocks are short with no sequence running, a fetch holds them, and the sequence waits for its end.
            while self._has_images(sequence) and not self._admit(sequence, step) and self._running:
                self._preempt(self._choose_victim())
        else:
            self._schedule_sequence(sequence, step)

    def _clear_encoder_for(self, isolated: Sequence) -> None:
        """Release the other sequences' images. Those sequences stand still, so they would never make room."""
        for other in self._images.holders():
            if other is isolated:
                continue
            if other in self._waiting:
                self._images.release(other)
            else:
                self._preempt(other)

    def _admit_if_allowed(self, sequence: Sequence, step: ScheduledStep) -> bool:
        """Returns whether later sequences may be admitted. They pass only one that waits for a fetch or an image."""
        if sequence in self._assigned.fetching or not self._has_images(sequence):
            return True
        if not step.token_budget or step.num_new_tokens >= MAX_NEW_SEQUENCE_TOKENS or self.preempted:
            return False
        if step.lacks_window_blocks:
            return False
        step.grammar = step.grammar or sequence.grammar
        if sequence.grammar not in (None, step.grammar):
            return False
        if not self._admit(sequence, step):
            return False
        step.num_new_tokens += len(sequence.token_ids)
        return True

    def _has_images(self, sequence: Sequence) -> bool:
        """Whether every image that the waiting sequence would compute is encoded. The others are ordered."""
        return not sequence.images or self._images.acquire(sequence, self._cache.num_hit_tokens(sequence))

    def _admit(self, sequence: Sequence, step: ScheduledStep) -> bool:
        """Move a waiting sequence to the running ones and schedule its first chunk. False if it must wait."""
        if sequence.is_embedding and len(sequence.token_ids) > step.token_budget:
            return False
        num_computed_before = min(sequence.num_computed_tokens, len(sequence.token_ids) - 1)
        sequence.num_ever_computed_tokens = max(sequence.num_ever_computed_tokens, num_computed_before)
        if not self._cache.admit(sequence):
            return False
        if sequence.num_computed_tokens < sequence.num_ever_computed_tokens:
            self.recomputing.append((sequence, sequence.num_ever_computed_tokens - sequence.num_computed_tokens))
        self._assigned.set_running(sequence)
        sequence.admitted_len = len(sequence.token_ids)
        sequence.fast_schedule_until = 0
        sequence.fast_append_until = 0
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(sequence.num_computed_tokens, sequence.num_prompt_tokens)
            self.started.append(sequence)
        image_ids = self._images.ids_of(sequence) if sequence.images else []
        step.new_sequences.append(sequence.to_new_sequence(image_ids))
        self._schedule_sequence(sequence, step)
        return True

    def _schedule_sequence(self, sequence: Sequence, step: ScheduledStep) -> None:
        """Add a running sequence's next prefill chunk or decode to the step, if it can have one."""
        start = sequence.num_computed_tokens
        num_unscheduled = len(sequence.token_ids) - start
        at_max_len = start + 1 >= sequence.max_len or start + 1 >= self._max_seq_len
        if num_unscheduled <= 0 and at_max_len:
            return  # The sequence's last token, or the last that fits in this group, is in flight.
        # A decode need not wait for the last result, since the worker feeds the token that it sampled back itself.
        num_tokens = min(num_unscheduled, step.token_budget) if num_unscheduled > 1 else 1
        if sequence.images:
            num_tokens = self._end_of_image(sequence, start + num_tokens) - start
        window_cache = self._cache.window_cache
        if window_cache and not self._make_window_room(sequence, window_cache, step):
            return
        needs_block = start + num_tokens > len(sequence.block_table) * BLOCK_SIZE
        if needs_block:
            if not self._pool.num_free and not self._preempt_for(sequence, self._pool):
                return
            step.append_block(sequence, self._pool.allocate())
        if window_cache:
            num_tokens = self._allocate_window_blocks(sequence, num_tokens, window_cache, step)
        if self._cache.state_cache and sequence.cacheable:
            num_tokens = self._cache.state_cache.prepare_chunk(sequence, num_tokens)

        end = start + num_tokens
        sequence.num_computed_tokens = end
        step.token_budget = max(0, step.token_budget - num_tokens)
        if sequence.images and start < sequence.admitted_len <= end:
            self._images.release(sequence)
        step.sequence_ids.append(sequence.id)
        step.num_scheduled_tokens.append(num_tokens)
        if num_unscheduled > 0:  # A worker writes every step's KV in order, so scheduled is as good as computed.
            self._cache.cache_full_blocks(sequence, end)
        prefill_is_scheduled = num_unscheduled <= num_tokens
        holds_a_chunk_of_window_blocks = window_cache and num_tokens > 1  # The next decode's slow path releases them.
        if prefill_is_scheduled and not holds_a_chunk_of_window_blocks:
            sequence.fast_schedule_until = sequence.fast_path_end(end, self._max_seq_len)

    def _end_of_image(self, sequence: Sequence, end: int) -> int:
        """Where an image's tokens attend both ways, a chunk goes on to the image's end, whatever the budget."""
        image = sequence.image_around(end) if self._capacity.two_way_image_tokens else None
        return image.end if image else end

    def _make_window_room(self, sequence: Sequence, window_cache: WindowCache, step: ScheduledStep) -> bool:
        """Whether the sliding-window layers have blocks for the sequence's shortest chunk, or can get them."""
        window_cache.slide(sequence)
        min_end = self._end_of_image(sequence, sequence.num_computed_tokens + 1)
        num_blocks = num_blocks_for(min_end - sequence.window_table_end)
        if num_blocks <= window_cache.pool.num_free:
            return True
        is_prefill = sequence.num_unscheduled_tokens > 1
        # A prefill's victim could be in the step already, so a prefill preempts only if nothing else can go on.
        if is_prefill and (step.sequence_ids or self._steps_in_flight):
            step.lacks_window_blocks = True
            return False
        return self._preempt_for(sequence, window_cache.pool, num_blocks)

    def _allocate_window_blocks(
        self, sequence: Sequence, num_tokens: int, window_cache: WindowCache, step: ScheduledStep
    ) -> int:
        """Returns for how many of the sequence's next `num_tokens` tokens the sliding-window layers have blocks."""
        start = sequence.num_computed_tokens
        # A chunk leaves a block for each other sequence, so that their decodes need not preempt it.
        pool = window_cache.pool
        num_spare_blocks = window_cache.num_spare_blocks(len(self._running) - 1) or min(1, pool.num_free)
        end = min(start + num_tokens, sequence.window_table_end + num_spare_blocks * BLOCK_SIZE)
        if self._capacity.two_way_image_tokens and (image := sequence.image_around(end)):
            # A chunk that begins with an image takes all of it, for which `_make_window_room` has freed the blocks.
            end = image.start if start < image.start else image.end
        step.lacks_window_blocks |= end < start + num_tokens
        step.extend_window_table(sequence, end, pool)
        return end - start

    def _preempt_for(self, sequence: Sequence, pool: BlockPool, num_blocks: int = 1) -> bool:
        """Preempt until the blocks are free for the sequence. False if it must wait, or is preempted itself."""
        if any(sequence.id in step.num_lookahead_tokens for step in self._steps_in_flight):
            return False  # The sequence may need no block once its unused lookahead is rolled back.
        while pool.num_free < num_blocks:
            victim = self._choose_victim()
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _choose_victim(self) -> Sequence:
        """The least urgent sequence, and of those the youngest, of the tenant with the most blocks."""
        youngest_first = reversed(self._running.values())
        are_all_equal = not self._assigned.num_prioritized and not self._tenant_ranks
        return next(youngest_first) if are_all_equal else max(youngest_first, key=self._preemption_key)

    def _preemption_key(self, sequence: Sequence) -> tuple[int, int]:
        """The sequence with the highest key is preempted first."""
        return self._tenant_ranks.get(sequence.tenant, 0), sequence.priority

    def _preempt(self, victim: Sequence) -> None:
        self._assigned.remove(victim)
        self.preempted.append(victim)

    def _count_unscheduled_tokens(self) -> None:
        max_num_prefills = None if self._cache.state_cache or self._tenant_ranks else 1  # See _running_in_order.
        youngest = itertools.islice(reversed(self._running.values()), max_num_prefills)
        self.num_unscheduled_tokens = sum([sequence.num_unscheduled_tokens for sequence in youngest])
