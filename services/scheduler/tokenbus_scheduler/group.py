"""One worker group as the scheduler sees it: its sequences, its blocks, and the planning of its steps.

There are no prefill and decode phases. Each sequence's `computed` chases its length, under one budget for a step.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from tokenbus_common.messages import BLOCK_TOKENS, Capacity, Join, Step
from tokenbus_scheduler.blocks import BlockPool
from tokenbus_scheduler.sequence import Sequence, blocks_for

STEPS_IN_FLIGHT = 2
JOIN_TOKENS = 1 << 20  # a step takes no more joins once they carry this many tokens, which bounds its size
STEP_COST = 16  # what a step, or a stream that shares it, costs in prompt tokens; only for comparing groups


@dataclass
class _Plan:
    budget: int
    sent: float = 0.0
    tokens: int = 0
    joins: list[Join] = field(default_factory=list)
    grown: list[int] = field(default_factory=list)
    new_blocks: list[int] = field(default_factory=list)
    sequences: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    alone: bool = False


class Group:
    def __init__(self, name: str, ranks: list[str], arithmetic: str, capacity: Capacity) -> None:
        self.name, self.ranks, self.arithmetic, self.capacity = name, ranks, arithmetic, capacity
        self.pool = BlockPool(capacity.blocks)
        self.max_length = capacity.blocks * BLOCK_TOKENS
        self.running: dict[int, Sequence] = {}  # by id, the longest-running first
        self.waiting: dict[Sequence, None] = {}  # placed here, to join as soon as a step has room
        self.preempted: list[Sequence] = []  # for the scheduler to collect
        self.started: list[Sequence] = []  # likewise: those that have joined a group for the first time
        self.seconds_per_token: float | None = None
        self._flights: deque[_Plan] = deque()
        self._leaves: list[int] = []
        self._ids, self._numbers = itertools.count(), itertools.count()
        self._waiting_blocks = self._waiting_tokens = self._unsent_tokens = 0
        self._last_result = 0.0

    def bid(self, sequence: Sequence) -> int | None:
        """The work, in tokens, that stands between the sequence and its first token here. None if it has no room."""
        seats = len(self.running) + len(self.waiting)
        if seats >= self.capacity.batch_size or sequence.need > self.max_length:
            return None
        blocks, tokens = self._cost(sequence, self._hits(sequence))
        if blocks + self._waiting_blocks + len(self.running) > self.pool.free:  # each stream may need a block soon
            return None
        ahead = sum(flight.tokens for flight in self._flights) + self._unsent_tokens + self._waiting_tokens
        return ahead + tokens + STEP_COST * seats

    def place(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        blocks, tokens = sequence.pending_cost = self._cost(sequence, self._hits(sequence))
        self._waiting_blocks += blocks
        self._waiting_tokens += tokens

    def remove(self, sequence: Sequence) -> None:
        """Its blocks are free at once: whoever takes them writes in a later step than any that it is still in."""
        if sequence in self.waiting:
            del self.waiting[sequence]
            self._waiting_blocks -= sequence.pending_cost[0]
            self._waiting_tokens -= sequence.pending_cost[1]
        else:
            del self.running[sequence.id]
            self._leaves.append(sequence.id)
            self.pool.release(sequence.table)

    def plan(self, now: float) -> Step | None:
        """The next step, if there is work and room in flight for it."""
        if len(self._flights) >= STEPS_IN_FLIGHT or (self._flights and self._flights[0].alone):
            return None
        plan = _Plan(self.capacity.batch_tokens, now)
        suspect = next((each for each in itertools.chain(self.running.values(), self.waiting) if each.suspect), None)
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
            self._fill(plan)
        if not plan.sequences:
            return None
        plan.tokens = self.capacity.batch_tokens - plan.budget
        self._flights.append(plan)
        leaves, self._leaves = self._leaves, []
        return Step(
            number=next(self._numbers),
            leaves=leaves,
            joins=plan.joins,
            grown=plan.grown,
            new_blocks=plan.new_blocks,
            sequences=plan.sequences,
            counts=plan.counts,
        )

    def land(self, now: float) -> None:
        """The oldest step in flight is done."""
        flight = self._flights.popleft()
        pace = (now - max(flight.sent, self._last_result)) / (flight.tokens + STEP_COST)
        self.seconds_per_token = 0.9 * (self.seconds_per_token or pace) + 0.1 * pace
        self._last_result = now

    def extend(self, sequence: Sequence, token: int) -> None:
        if len(sequence.tokens) % BLOCK_TOKENS == 0:
            self._name_blocks(sequence, len(sequence.tokens))
        sequence.tokens.append(token)

    def in_flight(self) -> set[Sequence]:
        return {self.running[each] for flight in self._flights for each in flight.sequences if each in self.running}

    def _fill(self, plan: _Plan) -> None:
        # Only the youngest can be in mid-prompt, since nothing joins until every earlier prompt is sent. So the
        # order of age puts running streams first.
        for sequence in list(self.running.values()):
            if not plan.budget or sequence.id not in self.running:
                break
            self._advance(sequence, plan)
        carried, grammar = 0, None
        while self.waiting and plan.budget and carried < JOIN_TOKENS and not self.preempted:
            sequence = min(self.waiting, key=attrgetter("turn"))
            grammar = grammar or sequence.grammar  # a worker compiles it between two steps, so one at a time
            if sequence.grammar not in (None, grammar) or not self._join(sequence, plan):
                break
            carried += len(sequence.tokens)
        youngest = next(reversed(self.running.values()), None)
        self._unsent_tokens = max(0, len(youngest.tokens) - youngest.computed) if youngest else 0

    def _advance(self, sequence: Sequence, plan: _Plan) -> None:
        known = len(sequence.tokens) - sequence.computed
        if known <= 0 and not sequence.limit > sequence.computed + 1 < self.max_length:
            return  # its last token, or the last that fits here, is in flight
        count = min(known, plan.budget) if known > 1 else 1  # past what is known, the worker feeds its own token back
        if sequence.computed + count > len(sequence.table) * BLOCK_TOKENS:
            while not self.pool.free:
                if self._preempt() is sequence:
                    return
            sequence.table.append(self.pool.take())
            plan.grown.append(sequence.id)
            plan.new_blocks.append(sequence.table[-1])
        sequence.computed += count
        plan.budget -= count
        plan.sequences.append(sequence.id)
        plan.counts.append(count)
        if known > 0:  # a worker writes every step's KV, in order, so sent is as good as computed
            self._name_blocks(sequence, sequence.computed)

    def _join(self, sequence: Sequence, plan: _Plan) -> bool:
        hits, length = self._hits(sequence), blocks_for(len(sequence.tokens))
        if self.pool.cost(hits, length) > self.pool.free or (sequence.embeds and len(sequence.tokens) > plan.budget):
            return False
        self.remove(sequence)
        self.pool.share(hits)
        sequence.table = hits + [self.pool.take() for _ in range(length - len(hits))]
        sequence.id, sequence.computed, sequence.named = next(self._ids), len(hits) * BLOCK_TOKENS, len(hits)
        sequence.prompt_scores = []
        if sequence.cached_tokens is None:
            self.started.append(sequence)
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        self.running[sequence.id] = sequence
        plan.joins.append(
            Join(
                sequence=sequence.id,
                tokens=sequence.tokens,
                prompt_length=sequence.prompt_length,
                computed=sequence.computed,
                blocks=sequence.table,
                sampling=sequence.sampling,
                stop_tokens=sequence.stop_tokens,
                grammar=sequence.grammar,
                score_prompt=sequence.scores_prompt,
            )
        )
        self._advance(sequence, plan)
        return True

    def _preempt(self) -> Sequence:
        youngest = next(reversed(self.running.values()))
        self.remove(youngest)
        self.preempted.append(youngest)
        return youngest

    def _hits(self, sequence: Sequence) -> list[int]:
        if sequence.embeds or sequence.scores_prompt:  # the cache has no logits
            return []
        return self.pool.lookup(sequence.keys(len(sequence.tokens) - 1))  # the last token is computed, for its logits

    def _cost(self, sequence: Sequence, hits: list[int]) -> tuple[int, int]:
        length = len(sequence.tokens)
        return self.pool.cost(hits, blocks_for(length)), length - len(hits) * BLOCK_TOKENS

    def _name_blocks(self, sequence: Sequence, tokens: int) -> None:
        if tokens // BLOCK_TOKENS > sequence.named and not sequence.embeds:
            keys = sequence.keys(tokens)
            for index in range(sequence.named, len(keys)):
                self.pool.name(sequence.table[index], keys[index])
            sequence.named = len(keys)
