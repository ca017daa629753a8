"""One worker group as the scheduler sees it: its sequences, and the planning of its steps.

There are no prefill and decode phases. Each sequence's `computed` chases its length, under one budget for a step.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from operator import attrgetter

from tokenbus_common.protocol.control import Capacity
from tokenbus_common.protocol.steps import BLOCK_SIZE, Step, StepResult
from tokenbus_scheduler.kv_cache.prefix_cache import PrefixCache
from tokenbus_scheduler.planner.scheduled_step import ScheduledStep
from tokenbus_scheduler.planner.spec_decode import allow_drafts, settle_drafts
from tokenbus_scheduler.sequence import Sequence, blocks_for

STEPS_IN_FLIGHT = 2
JOIN_TOKENS = 1 << 20  # a step takes no more joins once they carry this many tokens, which bounds its size
STEP_COST = 16  # what a step, or a stream that shares it, costs in prompt tokens; only for comparing groups


class GroupScheduler:
    def __init__(self, name: str, ranks: list[str], arithmetic: str, capacity: Capacity) -> None:
        self.name, self.ranks, self.numerics_id, self.capacity = name, ranks, arithmetic, capacity
        self.cache = PrefixCache(capacity)
        self.pool = self.cache.pool
        self.max_seq_len = capacity.num_blocks * BLOCK_SIZE
        self.running: dict[int, Sequence] = {}  # by id, the longest-running first
        self.waiting: dict[Sequence, None] = {}  # placed here, to join as soon as a step has room
        self.preempted: list[Sequence] = []  # for the scheduler to collect
        self.started: list[Sequence] = []  # likewise: those that have joined a group for the first time
        self.seconds_per_token: float | None = None
        self.free_slots = capacity.max_batch_size
        # These two spare a tick the groups in which nothing has happened.
        self.changed = False  # since it was last asked for steps
        self.refused: Sequence | None = None  # for want of room, since it last changed
        self._may_have_suspects = False
        self._flights: deque[ScheduledStep] = deque()
        self._leaves: list[int] = []
        self._ids, self._numbers = itertools.count(), itertools.count()
        self._waiting_blocks = self._waiting_tokens = self._unsent_tokens = self._flying_tokens = 0
        self._last_result = 0.0

    def placement_cost(self, sequence: Sequence) -> int | None:
        """The work, in tokens, that stands between the sequence and its first token here. None if it has no room."""
        blocks, tokens = self.cache.cost(sequence)
        reserved = self._waiting_blocks + len(self.running)  # each stream may need a block soon
        if blocks + reserved > self.pool.free or sequence.required_len > self.max_seq_len:
            self.refused = sequence
            return None
        ahead = self._flying_tokens + self._unsent_tokens + self._waiting_tokens
        return ahead + tokens + STEP_COST * (len(self.running) + len(self.waiting))

    def assign(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        blocks, tokens = sequence.pending_cost = self.cache.cost(sequence)
        self._waiting_blocks += blocks
        self._waiting_tokens += tokens
        self._may_have_suspects |= sequence.is_isolated  # it gets strikes only between two groups
        self.free_slots -= 1
        self.changed = True

    def remove(self, sequence: Sequence) -> None:
        """Its blocks are free at once: whoever takes them writes in a later step than any that it is still in."""
        if sequence in self.waiting:
            self._end_wait(sequence)
        else:
            del self.running[sequence.id]
            self._leaves.append(sequence.id)
            self.cache.release(sequence)
            sequence.fast_schedule_until = 0  # a step that is being filled may yet come to it
        self.free_slots += 1
        self.changed, self.refused = True, None

    def steps(self, now: float) -> Iterator[Step]:
        """As many as there is work and room in flight for."""
        self.changed, self.refused = False, None
        while len(self._flights) < STEPS_IN_FLIGHT and (step := self.schedule(now)):
            yield step

    def update_from_result(self, result: StepResult, now: float) -> None:
        """The oldest step in flight is done."""
        flight = self._flights.popleft()
        self._flying_tokens -= flight.tokens
        if flight.drafts:
            settle_drafts(flight, self.running, result)
        pace = (now - max(flight.sent, self._last_result)) / (flight.tokens + STEP_COST)
        self.seconds_per_token = 0.9 * (self.seconds_per_token or pace) + 0.1 * pace
        self._last_result, self.changed = now, True

    def extend(self, sequence: Sequence, token: int) -> None:
        length = len(sequence.tokens)
        if length % BLOCK_SIZE == 0:
            self.cache.cache_full_blocks(sequence, length)
        sequence.tokens.append(token)
        sequence.crash_count, sequence.numerics_id = 0, self.numerics_id
        sequence.fast_append_until = self._next_decision(sequence, length + 1)

    def in_flight(self) -> set[Sequence]:
        return {self.running[each] for flight in self._flights for each in flight.sequences if each in self.running}

    def reset_cache(self) -> int:
        for sequence in self.running.values():
            sequence.cacheable = False  # all that it computes from here on depends on what is being forgotten
        self.changed = True
        return self.cache.reset_hashes()

    def schedule(self, now: float) -> Step | None:
        if self._flights and self._flights[0].alone:
            return None
        plan, suspect = ScheduledStep(self.capacity.max_batch_tokens, now), self._suspect()
        if suspect and self._flights:
            return None
        if suspect:
            plan.alone = True
            if suspect in self.waiting:
                while not self._join(suspect, plan):
                    self._preempt()
            else:
                self._advance(suspect, plan)
        else:
            self._schedule_running(plan)
        if not plan.sequences:
            return None
        plan.tokens = self.capacity.max_batch_tokens - plan.budget
        if plan.tokens < self.capacity.draft_rows and not plan.alone:
            allow_drafts(plan, self.running, self.capacity, self.pool, len(self.running) + self._waiting_blocks)
        self._flights.append(plan)
        self._flying_tokens += plan.tokens
        leaves, self._leaves = self._leaves, []
        return plan.step(next(self._numbers), leaves, self.cache)

    def _suspect(self) -> Sequence | None:
        if self._may_have_suspects:
            for sequence in itertools.chain(self.running.values(), self.waiting):
                if sequence.is_isolated:
                    return sequence
        self._may_have_suspects = False
        return None

    def _schedule_running(self, plan: ScheduledStep) -> None:
        # Nothing joins until every earlier prompt is sent or cut for a snapshot. So without states only the youngest
        # can be in mid-prompt, and the order of age puts running streams first.
        order = list(self.running.values())
        if self.cache.states:
            order.sort(key=lambda sequence: sequence.unsent > 1)
        add_row, add_count = plan.sequences.append, plan.counts.append
        for sequence in order:
            if not plan.budget:
                break
            if sequence.num_computed_tokens < sequence.fast_schedule_until:
                sequence.num_computed_tokens += 1
                plan.budget -= 1
                add_row(sequence.id)
                add_count(1)
            elif sequence.id in self.running:
                self._advance(sequence, plan)
        if self.waiting:
            self._schedule_waiting(plan)
        in_prompt = itertools.islice(reversed(self.running.values()), None if self.cache.states else 1)
        self._unsent_tokens = sum([sequence.unsent for sequence in in_prompt])

    def _schedule_waiting(self, plan: ScheduledStep) -> None:
        carried, grammar = 0, None
        for sequence in sorted(self.waiting, key=attrgetter("queue_key")):
            if not plan.budget or carried >= JOIN_TOKENS or self.preempted:
                break
            grammar = grammar or sequence.grammar  # a worker compiles it between two steps, so one at a time
            if sequence.grammar not in (None, grammar) or not self._join(sequence, plan):
                break
            carried += len(sequence.tokens)

    def _advance(self, sequence: Sequence, plan: ScheduledStep) -> None:
        known = len(sequence.tokens) - sequence.num_computed_tokens
        if known <= 0 and not sequence.max_len > sequence.num_computed_tokens + 1 < self.max_seq_len:
            return  # its last token, or the last that fits here, is in flight
        count = min(known, plan.budget) if known > 1 else 1  # past what is known, the worker feeds its own token back
        if sequence.num_computed_tokens + count > len(sequence.block_table) * BLOCK_SIZE:
            if not self.pool.free and any(sequence.id in flight.drafts for flight in self._flights):
                return  # it may need no block, once its drafts are settled
            while not self.pool.free:
                if self._preempt() is sequence:
                    return
            plan.grow(sequence, self.pool.allocate())
        if self.cache.states and sequence.cacheable:
            count = self.cache.states.advance(sequence, count)
        sequence.num_computed_tokens += count
        plan.budget -= count
        plan.sequences.append(sequence.id)
        plan.counts.append(count)
        if known > 0:  # a worker writes every step's KV, in order, so sent is as good as computed
            self.cache.cache_full_blocks(sequence, sequence.num_computed_tokens)
        if (
            known <= count and not self.capacity.max_draft_tokens
        ):  # its prompt is sent, and no result will take a position back
            sequence.fast_schedule_until = self._next_decision(sequence, sequence.num_computed_tokens)

    def _next_decision(self, sequence: Sequence, tokens: int) -> int:
        """The count, from that many tokens on, at which a block is full or the sequence is about to end."""
        return min(blocks_for(tokens) * BLOCK_SIZE, sequence.max_len - 1, self.max_seq_len - 1)

    def _join(self, sequence: Sequence, plan: ScheduledStep) -> bool:
        if (sequence.embeds and len(sequence.tokens) > plan.budget) or not self.cache.admit(sequence):
            return False
        self._end_wait(sequence)
        sequence.id, sequence.prompt_scores = next(self._ids), []
        sequence.fast_schedule_until = sequence.fast_append_until = 0
        if sequence.cached_tokens is None:
            self.started.append(sequence)
            sequence.cached_tokens = min(sequence.num_computed_tokens, sequence.prompt_length)
        self.running[sequence.id] = sequence
        plan.joins.append(sequence.join())
        self._advance(sequence, plan)
        return True

    def _end_wait(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self._waiting_blocks -= sequence.pending_cost[0]
        self._waiting_tokens -= sequence.pending_cost[1]

    def _preempt(self) -> Sequence:
        youngest = next(reversed(self.running.values()))
        self.remove(youngest)
        self.preempted.append(youngest)
        return youngest
