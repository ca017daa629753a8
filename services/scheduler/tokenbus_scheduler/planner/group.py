"""One worker group as the scheduler sees it: whether a sequence fits, the steps in flight, and the next steps."""

from collections import deque
from collections.abc import Iterator

from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.kv_transfer import CacheKind
from tokenbus_common.protocol.steps import BLOCK_SIZE, Step, StepResult
from tokenbus_scheduler.image_cache import ImageCache
from tokenbus_scheduler.kv_cache.cache_sync import CacheSync
from tokenbus_scheduler.kv_cache.prefix_cache import PrefillCost, PrefixCache
from tokenbus_scheduler.planner.assigned import AssignedSequences
from tokenbus_scheduler.planner.batch_builder import BatchBuilder
from tokenbus_scheduler.planner.group_info import GroupInfo
from tokenbus_scheduler.planner.lookahead import roll_back_unused_lookahead, schedule_lookahead
from tokenbus_scheduler.planner.scheduled_step import ScheduledStep
from tokenbus_scheduler.planner.step_time import StepTime, StepTimeModel
from tokenbus_scheduler.planner.token_budget import TokenBudget
from tokenbus_scheduler.sequence import Sequence

MAX_STEPS_IN_FLIGHT = 2
MAX_STEPS_PER_MULTI_STEP = 16  # More would save little, and hold more blocks for lookahead.
SHARING_COST_TOKENS = 16  # What placement charges, in prefill tokens, for each sequence that a group already has.


class GroupScheduler:
    """Sends a group its steps, and takes their results. `assigned` has its sequences, and `builder` fills each step."""

    def __init__(self, info: GroupInfo, capacity: Capacity) -> None:
        self.info = info
        self.name = info.name
        self.member_ids = info.member_ids
        self.numerics_id = info.numerics_id
        self.capacity = capacity
        self.cache = PrefixCache(capacity)
        self.cache_sync = CacheSync(self.cache, num_ranks=len(info.member_ids))
        self.images = ImageCache(capacity.num_image_tokens, info.member_ids)
        self.max_seq_len = self.cache.max_seq_len
        self.pool = self.cache.pool
        self.assigned = AssignedSequences(capacity.max_batch_size, self.cache, self.images)
        self.running = self.assigned.running
        self.waiting = self.assigned.waiting
        self.step_time = StepTimeModel()
        self.is_draining = False  # It takes no further sequence.
        # These two let a tick skip the groups in which nothing has happened.
        self.needs_scheduling = False
        self.last_refused: Sequence | None = None  # For lack of blocks, since the group last changed.

        self._token_budget = TokenBudget(capacity)
        self._steps_in_flight: deque[ScheduledStep] = deque()
        self._num_in_flight_tokens = 0
        self._num_sent_steps = 0
        self._last_result_time = 0.0
        self.builder = BatchBuilder(capacity, self.assigned, self.cache, self.images, self._steps_in_flight)

    @property
    def num_available_blocks(self) -> int:
        return self.pool.num_free - self.assigned.num_reserved_blocks

    @property
    def has_free_slot(self) -> bool:
        return self.assigned.free_slots > 0 and not self.is_draining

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
        """Whether the group could run the sequence if it had no other."""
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
            has_blocks &= self.assigned.num_waiting_window_blocks + cost.num_window_blocks <= num_spare_blocks
        if not has_blocks or not self.can_run(sequence):
            self.last_refused = sequence
            return None
        return cost

    def placement_cost(self, cost: PrefillCost, step_time: StepTime) -> float:
        """The seconds until a new sequence with this prefill would have its first token here."""
        num_prefill_tokens = self.builder.num_unscheduled_tokens + self.assigned.num_waiting_tokens + cost.num_tokens
        num_prefill_steps = 1 + (num_prefill_tokens - 1) // self._token_budget.num_tokens
        num_sequences = len(self.running) + len(self.waiting)
        num_tokens = num_prefill_tokens + SHARING_COST_TOKENS * num_sequences
        seconds = step_time.seconds_per_step * num_prefill_steps + step_time.seconds_per_token * num_tokens
        return self.seconds_in_flight(step_time) + seconds

    def assign(self, sequence: Sequence) -> None:
        self.assigned.add(sequence)
        self.needs_scheduling = True

    def remove(self, sequence: Sequence) -> None:
        self.assigned.remove(sequence)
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
        sequence.fast_append_until = sequence.fast_path_end(seq_len + 1, self.max_seq_len)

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
        self.builder.fill(step)
        if self.builder.preempted:
            self.wake()
        if not step.sequence_ids:
            return None

        step.num_tokens = sum(step.num_scheduled_tokens)
        if not step.is_isolated:
            step.max_steps = self._max_steps(step)
            schedule_lookahead(step, self.running, self.capacity, self.cache, self.assigned.num_reserved_blocks)
        self._steps_in_flight.append(step)
        self._num_in_flight_tokens += step.num_tokens
        return self._to_message(step, self.assigned.take_removed_ids())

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
