"""Continuous batching with chunked prefill, for one worker group.

Each step has a token budget. Every decoding sequence gets one token first; prompts take what is left, and go on in
the next step if they do not fit.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterator
from operator import attrgetter

from tokenbus_common.fairness import VirtualClock
from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.kv_transfer import CacheKind
from tokenbus_common.protocol.steps import BLOCK_SIZE, Step, StepResult
from tokenbus_scheduler.image_cache import ImageCache
from tokenbus_scheduler.kv_cache.block_pool import BlockPool
from tokenbus_scheduler.kv_cache.cache_sync import CacheSync
from tokenbus_scheduler.kv_cache.prefix_cache import PrefillCost, PrefixCache
from tokenbus_scheduler.kv_cache.window_cache import WindowCache
from tokenbus_scheduler.planner.group_info import GroupInfo
from tokenbus_scheduler.planner.lookahead import roll_back_unused_lookahead, schedule_lookahead
from tokenbus_scheduler.planner.prefill_turns import in_turns
from tokenbus_scheduler.planner.scheduled_step import ScheduledStep
from tokenbus_scheduler.planner.step_time import StepTime, StepTimeModel
from tokenbus_scheduler.planner.token_budget import TokenBudget
from tokenbus_scheduler.sequence import Sequence, num_blocks_for
from tokenbus_scheduler.tenant import Tenant

MAX_STEPS_IN_FLIGHT = 2
MAX_STEPS_PER_MULTI_STEP = 16  # More would save little, and hold more blocks for lookahead.
MAX_NEW_SEQUENCE_TOKENS = 1 << 20  # A step admits no more once its new sequences are this long, which bounds its size.
SHARING_COST_TOKENS = 16  # What placement charges, in prefill tokens, for each sequence that a group already has.


class GroupScheduler:
    """Builds a group's steps from the sequences that are assigned to it."""

    def __init__(self, info: GroupInfo, capacity: Capacity) -> None:
        self.info = info
        self.name = info.name
        self.member_ids = info.member_ids
        self.numerics_id = info.numerics_id
        self.capacity = capacity
        self.cache = PrefixCache(capacity)
        self.cache_sync = CacheSync(self.cache, num_ranks=len(info.member_ids))
        self.images = ImageCache(capacity.num_image_tokens, info.member_ids)
        self.is_draining = False  # It takes no further sequence.
        self.max_seq_len = self.cache.max_seq_len
        self.pool = self.cache.pool
        self.free_slots = capacity.max_batch_size
        self.running: dict[int, Sequence] = {}  # By sequence id, in the order of admission.
        self.waiting: dict[Sequence, PrefillCost] = {}  # Assigned, and admitted as soon as a step has budget left.
        self.fetching: dict[Sequence, set[int]] = {}  # Those of the waiting ones that wait for fetches, with their ids.
        # How many running and waiting sequences each tenant has. No count is zero.
        self.tenants: Counter[Tenant] = Counter()
        # The caller of next_steps empties these three lists.
        self.started: list[Sequence] = []  # Admitted for the first time, to any group.
        self.preempted: list[Sequence] = []
        self.recomputing: list[tuple[Sequence, int]] = []  # Admitted with this many tokens to compute a second time.
        # These two let a tick skip the groups in which nothing has happened.
        self.needs_scheduling = False
        self.last_refused: Sequence | None = None  # For lack of blocks, since the group last changed.

        self._token_budget = TokenBudget(capacity)
        self._steps_in_flight: deque[ScheduledStep] = deque()
        self._removed_ids: list[int] = []  # The workers learn of these with the next step.
        self._sequence_ids = itertools.count()
        self._num_sent_steps = 0
        self._may_have_isolated = False
        self._num_prioritized = 0  # Sequences with a priority other than 0. Without any, no step sorts by priority.
        # For the step being built: the tenants from the fewest blocks for their weight to the most. Empty for just one.
        self._tenant_ranks: dict[Tenant, int] = {}
        self._prefill_clock = VirtualClock()

        # The group's speed and the work ahead of a new sequence, for placement.
        self.step_time = StepTimeModel()
        self._last_result_time = 0.0
        self._num_in_flight_tokens = 0
        self._num_unscheduled_tokens = 0
        self._num_waiting_tokens = 0
        self._num_waiting_blocks = 0
        self._num_waiting_window_blocks = 0

    @property
    def num_available_blocks(self) -> int:
        return self.pool.num_free - self._num_reserved_blocks()

    @property
    def has_free_slot(self) -> bool:
        return self.free_slots > 0 and not self.is_draining

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting and not self._steps_in_flight

    def has_step_from(self, time: float) -> bool:
        """Whether a step that was sent by this time is still in flight."""
        return bool(self._steps_in_flight) and self._steps_in_flight[0].sent_time <= time

    def block_bytes(self, kind: CacheKind) -> int:
        return self.capacity.block_bytes if kind == "full" else self.capacity.other_block_bytes

    def seconds_in_flight(self, step_time: StepTime) -> float:
        """The time that the steps in flight take."""
        num_steps = len(self._steps_in_flight)
        return step_time.seconds_per_step * num_steps + step_time.seconds_per_token * self._num_in_flight_tokens

    def can_run(self, sequence: Sequence) -> bool:
        """Once the group has nothing else to do."""
        lacks_encoder = bool(sequence.images) and not self.capacity.num_image_tokens
        return sequence.required_len <= self.max_seq_len and not lacks_encoder

    def can_take(self, sequence: Sequence) -> bool:
        return not self.is_draining and self.can_run(sequence)

    def prefill_cost(self, sequence: Sequence) -> PrefillCost | None:
        """What the sequence would need here. None if it does not fit."""
        cost = self.cache.estimate_cost(sequence)
        has_blocks = cost.num_blocks <= self.num_available_blocks
        if window_cache := self.cache.window_cache:
            num_spare_blocks = window_cache.num_spare_blocks(len(self.running))
            has_blocks &= self._num_waiting_window_blocks + cost.num_window_blocks <= num_spare_blocks
        if not has_blocks or not self.can_run(sequence):
            self.last_refused = sequence
            return None
        return cost

    def placement_cost(self, cost: PrefillCost, step_time: StepTime) -> float:
        """The seconds until a new sequence with this prefill would have its first token here."""
        num_prefill_tokens = self._num_unscheduled_tokens + self._num_waiting_tokens + cost.num_tokens
        num_prefill_steps = 1 + (num_prefill_tokens - 1) // self._token_budget.num_tokens
        num_sequences = len(self.running) + len(self.waiting)
        num_tokens = num_prefill_tokens + SHARING_COST_TOKENS * num_sequences
        seconds = step_time.seconds_per_step * num_prefill_steps + step_time.seconds_per_token * num_tokens
        return self.seconds_in_flight(step_time) + seconds

    def assign(self, sequence: Sequence) -> None:
        self._add_waiting(sequence, self.cache.estimate_cost(sequence))
        if sequence.is_isolated:  # A crash count rises only while its sequence is between two groups.
            self._may_have_isolated = True
        if sequence.priority:
            self._num_prioritized += 1
        self.tenants[sequence.tenant] += 1
        self.free_slots -= 1
        self.needs_scheduling = True

    def remove(self, sequence: Sequence) -> None:
        """The sequence's blocks are free at once: their next owner writes in a later step than any in flight."""
        if sequence in self.waiting:
            self._remove_waiting(sequence)
        else:
            del self.running[sequence.id]
            self._removed_ids.append(sequence.id)
            self.cache.release(sequence)
            sequence.fast_schedule_until = 0  # _schedule_running may yet come to a sequence that it has preempted.
        if sequence.images:
            self.images.release(sequence)
        if sequence.priority:
            self._num_prioritized -= 1
        self.tenants[sequence.tenant] -= 1
        if not self.tenants[sequence.tenant]:
            del self.tenants[sequence.tenant]
        self.free_slots += 1
        self.wake()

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
                self._add_waiting(sequence, self.cache.estimate_cost(sequence))
        self.wake()

    def wake(self) -> None:
        """Schedule the group at the next tick, and look again at a sequence that it has refused."""
        self.needs_scheduling = True
        self.last_refused = None

    def announce_hashes(self) -> int:
        """Tell the workers of every hash at once. Returns after how many steps they hold all those blocks."""
        self.cache_sync.is_urgent = True
        self.needs_scheduling = True
        return self._num_sent_steps + 1

    def update_from_result(self, result: StepResult, now: float) -> None:
        """Retire the oldest step in flight. The caller appends the sampled tokens."""
        step = self._steps_in_flight.popleft()
        self._num_in_flight_tokens -= step.num_tokens
        if step.num_lookahead_tokens:
            roll_back_unused_lookahead(step, self.running, result)
        start_time = max(step.sent_time, self._last_result_time)
        self.step_time.record(step.num_tokens, (now - start_time) / result.num_steps)
        self._last_result_time = now
        self.needs_scheduling = True

    def append_token(self, sequence: Sequence, token_id: int) -> None:
        """Append a sampled token that lies outside the sequence's fast path."""
        seq_len = len(sequence.token_ids)
        if seq_len % BLOCK_SIZE == 0:
            self.cache.cache_full_blocks(sequence, seq_len)
            sequence.tenant.num_blocks += 1
        if not sequence.is_decoding:
            self.cache.write_through(sequence)
        sequence.token_ids.append(token_id)
        sequence.crash_count = 0
        sequence.numerics_id = self.numerics_id
        sequence.fast_append_until = self._fast_path_end(sequence, seq_len + 1)

    def sequences_in_flight(self) -> list[Sequence]:
        sequence_ids = set()
        for step in self._steps_in_flight:
            sequence_ids.update(step.sequence_ids)
        computing = [sequence for sequence in self.running.values() if sequence.id in sequence_ids]
        return computing + self.images.requesters()

    def reset_prefix_cache(self, epoch: int) -> int:
        """Returns how many blocks were cached."""
        for sequence in self.running.values():
            sequence.cacheable = False  # All that the sequence computes from here on depends on the forgotten blocks.
        self.needs_scheduling = True
        self.cache_sync.set_epoch(epoch)
        return self.cache.reset_hashes()

    def next_steps(self, now: float) -> Iterator[Step]:
        """Schedule steps until the work runs out or MAX_STEPS_IN_FLIGHT are in flight."""
        self.needs_scheduling = False
        self.last_refused = None
        if self.cache_sync.is_urgent and self.info.kv_format:
            yield self._step_without_batch()
        while len(self._steps_in_flight) < MAX_STEPS_IN_FLIGHT and (step := self.schedule(now)):
            yield step
        has_last_hashes = not self._steps_in_flight and self.info.kv_format and self.cache_sync.has_update
        if has_last_hashes or self.images.has_update:
            yield self._step_without_batch()

    def schedule(self, now: float) -> Step | None:
        """Build the batch of the next step. None if nothing can be computed before another result is in."""
        if self._steps_in_flight and self._steps_in_flight[0].is_isolated:
            return None
        if self._steps_in_flight and self._steps_in_flight[-1].max_steps > 1 and not self.waiting:
            return None  # A further step would cut the multi-step short, which only a new sequence is worth.
        self._token_budget.update(now)
        step = ScheduledStep(token_budget=self._token_budget.num_tokens, sent_time=now)
        self._rank_tenants()
        isolated = self._find_isolated()
        if isolated is None:
            if self._tenant_ranks:
                self._schedule_tenants(step)
            else:
                self._schedule_running(self._running_in_order(), step)
                if self.waiting:
                    self._schedule_waiting(step)
            self._count_unscheduled_tokens()
        elif not self._steps_in_flight:
            self._schedule_isolated(isolated, step)
        if not step.sequence_ids:
            return None

        step.num_tokens = sum(step.num_scheduled_tokens)
        if not step.is_isolated:
            step.max_steps = self._max_steps(step)
            schedule_lookahead(step, self.running, self.capacity, self.cache, self._num_reserved_blocks())
        self._steps_in_flight.append(step)
        self._num_in_flight_tokens += step.num_tokens
        removed_ids = self._removed_ids
        self._removed_ids = []
        return self._to_message(step, removed_ids)

    def _step_without_batch(self) -> Step:
        return self._to_message(ScheduledStep(token_budget=0, sent_time=0), removed_ids=[])

    def _to_message(self, step: ScheduledStep, removed_ids: list[int]) -> Step:
        step.cache_update = self.cache_sync.take_update() if self.info.kv_format else None
        step.image_update = self.images.take_update()
        self._num_sent_steps += 1
        return step.to_message(self._num_sent_steps - 1, removed_ids, self.cache)

    def _max_steps(self, step: ScheduledStep) -> int:
        """How often the worker may repeat the step: more than once only if that holds no sequence up."""
        num_steps = self.step_time.num_steps_within(self.capacity.multi_step_seconds, step.num_tokens)
        if num_steps <= 1 or self.waiting:
            return 1
        has_one_token_of_each = step.num_tokens == len(step.sequence_ids) == len(self.running)
        awaits_first_token = any(not sequence.output_started for sequence in self.running.values())
        if not has_one_token_of_each or awaits_first_token:
            return 1
        return min(num_steps, MAX_STEPS_PER_MULTI_STEP)

    def _rank_tenants(self) -> None:
        self._tenant_ranks = {}
        if len(self.tenants) > 1:
            tenants = sorted(self.tenants, key=lambda tenant: tenant.num_blocks / tenant.weight)
            self._tenant_ranks = {tenant: rank for rank, tenant in enumerate(tenants)}

    def _preemption_key(self, sequence: Sequence) -> tuple[int, int]:
        """The sequence with the highest key is preempted first."""
        return self._tenant_ranks.get(sequence.tenant, 0), sequence.priority

    def _schedule_tenants(self, step: ScheduledStep) -> None:
        """Schedule the decodes, and then let the tenants take turns at the rest of the budget.

        The decodes are in the order of `_preemption_key`, so no victim is in the step already.
        """
        decodes: list[Sequence] = []
        prefills: list[Sequence] = []
        for sequence in sorted(self.running.values(), key=self._preemption_key):
            is_prefill = len(sequence.token_ids) - sequence.num_computed_tokens > 1
            (prefills if is_prefill else decodes).append(sequence)
        self._schedule_running(decodes, step)

        prefills += sorted(self.waiting, key=attrgetter("queue_key"))
        is_admitting = True
        for sequence in in_turns(prefills, step, self._prefill_clock):
            if sequence in self.waiting:
                is_admitting = is_admitting and self._admit_if_allowed(sequence, step)
            elif sequence.id in self.running:
                self._schedule_sequence(sequence, step)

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
            elif sequence.id in self.running:  # An earlier sequence may have preempted this one.
                step.token_budget = token_budget
                self._schedule_sequence(sequence, step)
                token_budget = step.token_budget
        step.token_budget = token_budget

    def _running_in_order(self) -> list[Sequence]:
        """Decodes before prefills, and each by priority, then by admission.

        A decode's victim is never ahead of it in this order, and a prefill preempts only while the step is empty. So no
        victim is in the step already.
        """
        sequences = list(self.running.values())
        if self._num_prioritized:
            sequences.sort(key=attrgetter("priority"))
        # No sequence is admitted until every earlier prefill is scheduled, or cut for a snapshot. So without a state
        # cache only the youngest can be in prefill, and the order of admission already puts the decodes first.
        if self._num_prioritized or self.cache.state_cache:
            sequences.sort(key=lambda sequence: sequence.num_unscheduled_tokens > 1)
        return sequences

    def _schedule_waiting(self, step: ScheduledStep) -> None:
        for sequence in sorted(self.waiting, key=attrgetter("queue_key")):
            if not self._admit_if_allowed(sequence, step):
                break

    def _admit_if_allowed(self, sequence: Sequence, step: ScheduledStep) -> bool:
        """False if the sequence must wait, and no later one may pass it, as it may while it fetches or encodes."""
        if sequence in self.fetching or not self._has_images(sequence):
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
        return not sequence.images or self.images.acquire(sequence, self.cache.num_hit_tokens(sequence))

    def _find_isolated(self) -> Sequence | None:
        if self._may_have_isolated:
            for sequence in itertools.chain(self.running.values(), self.waiting):
                if sequence.is_isolated:
                    return sequence
        self._may_have_isolated = False
        return None

    def _schedule_isolated(self, sequence: Sequence, step: ScheduledStep) -> None:
        """Give the sequence a step of its own, so that a further crash counts against no other."""
        step.is_isolated = True
        if sequence.images:
            self._clear_encoder_for(sequence)
        if sequence in self.waiting:
            # With none running, a fetch holds the blocks.
            while self._has_images(sequence) and not self._admit(sequence, step) and self.running:
                self._preempt()
        else:
            self._schedule_sequence(sequence, step)

    def _clear_encoder_for(self, isolated: Sequence) -> None:
        """No other sequence goes on meanwhile, so none would ever give up the room that its images hold."""
        for other in self.images.holders():
            if other is isolated:
                continue
            if other in self.waiting:
                self.images.release(other)
            else:
                self.remove(other)
                self.preempted.append(other)

    def _admit(self, sequence: Sequence, step: ScheduledStep) -> bool:
        """Move a waiting sequence to the running ones and schedule its first chunk. False if it must wait."""
        if sequence.is_embedding and len(sequence.token_ids) > step.token_budget:
            return False
        num_computed_before = min(sequence.num_computed_tokens, len(sequence.token_ids) - 1)
        sequence.num_ever_computed_tokens = max(sequence.num_ever_computed_tokens, num_computed_before)
        if not self.cache.admit(sequence):
            return False
        if sequence.num_computed_tokens < sequence.num_ever_computed_tokens:
            self.recomputing.append((sequence, sequence.num_ever_computed_tokens - sequence.num_computed_tokens))
        self._remove_waiting(sequence)
        sequence.id = next(self._sequence_ids)
        sequence.admitted_len = len(sequence.token_ids)
        sequence.fast_schedule_until = 0
        sequence.fast_append_until = 0
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(sequence.num_computed_tokens, sequence.num_prompt_tokens)
            self.started.append(sequence)
        self.running[sequence.id] = sequence
        step.new_sequences.append(sequence.to_new_sequence(self.images.ids_of(sequence) if sequence.images else []))
        self._schedule_sequence(sequence, step)
        return True

    def _schedule_sequence(self, sequence: Sequence, step: ScheduledStep) -> None:
        """Add a running sequence's next prefill chunk or decode to the step, if it can have one."""
        start = sequence.num_computed_tokens
        num_unscheduled = len(sequence.token_ids) - start
        at_max_len = start + 1 >= sequence.max_len or start + 1 >= self.max_seq_len
        if num_unscheduled <= 0 and at_max_len:
            return  # The sequence's last token, or the last that fits in this group, is in flight.
        # A decode need not wait for the last result, since the worker feeds the token that it sampled back itself.
        num_tokens = min(num_unscheduled, step.token_budget) if num_unscheduled > 1 else 1
        if sequence.images:
            num_tokens = self._end_of_image(sequence, start + num_tokens) - start
        window_cache = self.cache.window_cache
        if window_cache and not self._make_window_room(sequence, window_cache, step):
            return
        needs_block = start + num_tokens > len(sequence.block_table) * BLOCK_SIZE
        if needs_block:
            if not self.pool.num_free and not self._preempt_for(sequence, self.pool):
                return
            step.append_block(sequence, self.pool.allocate())
        if window_cache:
            num_tokens = self._allocate_window_blocks(sequence, num_tokens, window_cache, step)
        if self.cache.state_cache and sequence.cacheable:
            num_tokens = self.cache.state_cache.prepare_chunk(sequence, num_tokens)

        end = start + num_tokens
        sequence.num_computed_tokens = end
        step.token_budget = max(0, step.token_budget - num_tokens)
        if sequence.images and start < sequence.admitted_len <= end:
            self.images.release(sequence)
        step.sequence_ids.append(sequence.id)
        step.num_scheduled_tokens.append(num_tokens)
        if num_unscheduled > 0:  # A worker writes every step's KV in order, so scheduled is as good as computed.
            self.cache.cache_full_blocks(sequence, end)
        prefill_is_scheduled = num_unscheduled <= num_tokens
        holds_a_chunk_of_window_blocks = window_cache and num_tokens > 1  # The next decode's slow path releases them.
        if prefill_is_scheduled and not holds_a_chunk_of_window_blocks:
            sequence.fast_schedule_until = self._fast_path_end(sequence, end)

    def _end_of_image(self, sequence: Sequence, end: int) -> int:
        """Where an image's tokens attend both ways, a chunk goes on to the image's end, whatever the budget."""
        image = sequence.image_around(end) if self.capacity.two_way_image_tokens else None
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
        num_spare_blocks = window_cache.num_spare_blocks(len(self.running) - 1) or min(1, pool.num_free)
        end = min(start + num_tokens, sequence.window_table_end + num_spare_blocks * BLOCK_SIZE)
        if self.capacity.two_way_image_tokens and (image := sequence.image_around(end)):
            end = image.start if start < image.start else image.end  # `_make_window_room` has seen to the latter.
        step.lacks_window_blocks |= end < start + num_tokens
        step.extend_window_table(sequence, end, pool)
        return end - start

    def _preempt_for(self, sequence: Sequence, pool: BlockPool, num_blocks: int = 1) -> bool:
        """Preempt until the blocks are free for the sequence. False if it must wait, or is preempted itself."""
        if any(sequence.id in step.num_lookahead_tokens for step in self._steps_in_flight):
            return False  # The sequence may need no block once its unused lookahead is rolled back.
        while pool.num_free < num_blocks:
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        """Preempt the least urgent sequence, and of those the youngest, of the tenant with the most blocks."""
        youngest_first = reversed(self.running.values())
        are_all_equal = not self._num_prioritized and not self._tenant_ranks
        victim = next(youngest_first) if are_all_equal else max(youngest_first, key=self._preemption_key)
        self.remove(victim)
        self.preempted.append(victim)
        return victim

    def _add_waiting(self, sequence: Sequence, cost: PrefillCost) -> None:
        self.waiting[sequence] = cost
        self._num_waiting_blocks += cost.num_blocks
        self._num_waiting_window_blocks += cost.num_window_blocks
        self._num_waiting_tokens += cost.num_tokens

    def _remove_waiting(self, sequence: Sequence) -> None:
        self.fetching.pop(sequence, None)
        cost = self.waiting.pop(sequence)
        self._num_waiting_blocks -= cost.num_blocks
        self._num_waiting_window_blocks -= cost.num_window_blocks
        self._num_waiting_tokens -= cost.num_tokens

    def _count_unscheduled_tokens(self) -> None:
        max_num_prefills = None if self.cache.state_cache or self._tenant_ranks else 1  # See _running_in_order.
        youngest = itertools.islice(reversed(self.running.values()), max_num_prefills)
        self._num_unscheduled_tokens = sum([sequence.num_unscheduled_tokens for sequence in youngest])

    def _num_reserved_blocks(self) -> int:
        """The blocks of the waiting sequences, and the one that each running sequence may need soon."""
        return self._num_waiting_blocks + len(self.running)

    def _fast_path_end(self, sequence: Sequence, num_tokens: int) -> int:
        """The first length from `num_tokens` on at which a block is full or the sequence is about to end."""
        return min(num_blocks_for(num_tokens) * BLOCK_SIZE, sequence.max_len - 1, self.max_seq_len - 1)
