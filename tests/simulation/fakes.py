"""The tokenizer, the vocabulary and the worker that serve the toy model.

The worker's KV really lives in blocks. So a block that is shared wrongly, freed too soon, swapped out of turn or never
written changes the text. With a state cache, a position's KV is computed from the recurrent state and not from the KV
before it, so a wrong snapshot changes the text too. With sliding-window layers, every position reads its window from
their blocks, which must hold what the others do.
"""

import random
from collections import deque
from dataclasses import dataclass

from tests.simulation import toy_model
from tests.simulation.violations import Fault, require
from tokenbus_common.bus.service_loop import Core
from tokenbus_common.protocol.control import HUB, InitProcessGroup, Ready, RegisterRank, Welcome
from tokenbus_common.protocol.scheduling import Encode, Failed, Submit
from tokenbus_common.protocol.steps import BLOCK_SIZE, NewSequence, Step, StepResult
from tokenbus_worker.multi_step import MultiStep

GARBAGE_KV = 0


class FakeTokenBytes(dict):
    special = frozenset()

    def special_outside(self, markers):
        return self.special

    def __missing__(self, token_id):
        return toy_model.token_bytes(token_id)


class FakeTokenizer(Core):
    """The simulation's prompts are token ids already."""

    def receive(self, sender, message, now):
        match message:
            case Welcome():
                return [(HUB, Ready())]
            case Encode(request=request):
                if request.adapter_digest and request.adapter_digest != message.adapter.digest:
                    return [
                        (message.route.gateway, Failed(attempt=message.route.attempt, code="unavailable", message=""))
                    ]
                submit = Submit(
                    route=message.route,
                    prompt_token_ids=request.prompt,
                    output_token_ids=request.output,
                    sampling=request.sampling,
                    stop_token_ids=[toy_model.EOS_TOKEN_ID],
                    recovery_timeout=message.recovery_timeout,
                    adapter=message.adapter,
                )
                return [(HUB, submit)]
        return []


class WorkerCrashError(Exception):
    """The worker has computed the poison token."""


@dataclass
class WorkerSequence:
    admitted_as: NewSequence
    token_ids: list[int]
    block_table: list[int]
    window_block_table: list[int | None]
    num_computed_tokens: int
    adapter_digest: str | None
    stopped: bool = False


def require_valid(condition, detail):
    require(condition, Fault.INVALID_STEP, detail)


def read(memory, index, name):
    require(index in memory, Fault.UNWRITTEN_MEMORY, name)
    return memory[index]


class FakeWorker(Core):
    """Checks every step against the protocol, and counts the features that the steps use in `coverage`."""

    def __init__(self, group, rank, world_size, capacity, coverage):
        self.registration = RegisterRank(
            group=group, rank=rank, world_size=world_size, weights_digest="0", numerics_id=str(world_size)
        )
        self.capacity = capacity
        self.coverage = coverage
        self.reset(now=0)

    def reset(self, now):
        self.device_blocks = {}
        self.host_blocks = {}
        self.window_blocks = {}
        self.host_window_blocks = {}
        self.states = {}
        self.sequences = {}
        self.next_step_number = 0
        self.queued = deque()
        self.multi_step = None
        self.rng = random.Random(self.registration.group)  # The ranks of a group must draft alike.

    def receive(self, sender, message, now):
        match message:
            case Welcome(model=model):
                listed = [] if model.max_loras else model.adapters
                self.adapter_digests = {slot: adapter.digest for slot, adapter in enumerate(listed)}
                return [(HUB, self.registration)]
            case InitProcessGroup():
                return [(HUB, Ready(capacity=self.capacity))]
            case Step():
                require_valid(message.number == self.next_step_number, "it came out of order")
                self.next_step_number += 1
                self.queued.append(message)
        return []

    def tick(self, now):
        if self.multi_step and self.queued:
            self.coverage["cut a multi-step short"] += 1
            return self.end_multi_step()
        if self.queued:
            step = self.queued.popleft()
            if step.max_steps == 1:
                result = StepResult(number=step.number, sequence_ids=[], token_ids=[], stopped_ids=[])
                self.run_step(step, result)
                return [(HUB, result)] if self.registration.rank == 0 else []
            self.multi_step = MultiStep(step)
        if self.multi_step:
            self.run_step(self.multi_step.next_step, self.multi_step.result)
            if not self.multi_step.advance():
                return self.end_multi_step()
            self.coverage["went on in a multi-step"] += 1
        return []

    def end_multi_step(self):
        result = self.multi_step.final_result()
        self.multi_step = None
        return [(HUB, result)]

    def run_step(self, step, result):
        num_step_tokens = sum(step.num_scheduled_tokens)
        require_valid(num_step_tokens <= self.capacity.max_batch_tokens, "it has too many tokens")
        if step.max_steps > 1:
            require_valid(self.capacity.multi_step_seconds, "the worker runs no multi-steps")
            require_valid(set(step.num_lookahead_tokens) == set(step.sequence_ids), "a sequence cannot go on")
        self.update_sequences(step)
        self.make_copies(step)

        for sequence_id, num_tokens in zip(step.sequence_ids, step.num_scheduled_tokens, strict=True):
            require_valid(num_tokens > 0, "a sequence has no tokens")
            sequence = self.sequence(sequence_id)
            start = sequence.num_computed_tokens
            for token_id in sequence.token_ids[start : start + num_tokens]:
                self.compute(sequence, token_id)
            if sequence_id in step.num_lookahead_tokens:
                self.check_lookahead(sequence, num_tokens, step.num_lookahead_tokens[sequence_id])

        max_draft_tokens = self.capacity.max_draft_tokens if num_step_tokens < self.capacity.draft_rows else 0
        for sequence_id in step.sequence_ids:
            sequence = self.sequence(sequence_id)
            if sequence.num_computed_tokens == len(sequence.token_ids):
                num_lookahead_tokens = step.num_lookahead_tokens.get(sequence_id, 0)
                self.decode(sequence, min(num_lookahead_tokens, max_draft_tokens), result)

    def sequence(self, sequence_id):
        require_valid(sequence_id in self.sequences, "it names a sequence that the worker does not hold")
        return self.sequences[sequence_id]

    def adapter_in(self, slot):
        require(slot is None or slot in self.adapter_digests, Fault.WRONG_ADAPTER, "its slot is not filled")
        return self.adapter_digests.get(slot)

    def update_sequences(self, step):
        for sequence_id in step.removed_ids:
            self.sequence(sequence_id)
            del self.sequences[sequence_id]
        for new in step.new_sequences:
            self.sequences[new.sequence_id] = WorkerSequence(
                admitted_as=new,
                token_ids=new.token_ids,
                block_table=new.block_table,
                window_block_table=[None] * new.first_window_block + new.window_block_table,
                num_computed_tokens=new.num_computed_tokens,
                adapter_digest=self.adapter_in(new.adapter_index),
            )
            if self.capacity.num_state_slots and new.num_computed_tokens:
                self.coverage["resumed from a snapshot"] += 1
            if new.first_window_block:
                self.coverage["resumed from a window"] += 1
        for sequence_id, block in zip(step.new_window_block_owners, step.new_window_blocks, strict=True):
            self.sequence(sequence_id).window_block_table.append(block)
        for sequence_id, block in zip(step.new_block_owners, step.new_blocks, strict=True):
            self.sequence(sequence_id).block_table.append(block)
        require_valid(len(self.sequences) <= self.capacity.max_batch_size, "it has too many sequences")

    def make_copies(self, step):
        self.check_destinations(step.swaps_out, self.capacity.num_host_blocks)
        for block, host_block in step.swaps_out:
            self.host_blocks[host_block] = list(read(self.device_blocks, block, "a device block"))
        self.check_destinations(step.swaps_in, self.capacity.num_blocks)
        for host_block, block in step.swaps_in:
            self.device_blocks[block] = list(read(self.host_blocks, host_block, "a host block"))
            self.coverage["swapped in"] += 1
        self.check_destinations(step.window_swaps_out, self.capacity.num_host_blocks)
        for block, host_block in step.window_swaps_out:
            self.host_window_blocks[host_block] = list(read(self.window_blocks, block, "a window block"))
        self.check_destinations(step.window_swaps_in, self.capacity.num_window_blocks)
        for host_block, block in step.window_swaps_in:
            self.window_blocks[block] = list(read(self.host_window_blocks, host_block, "a host block"))
            self.coverage["swapped a window in"] += 1
        for source, destination in step.state_copies:
            require_valid(destination < self.capacity.num_state_slots, "a state slot is out of range")
            self.states[destination] = read(self.states, source, "a state slot")

    def check_destinations(self, swaps, num_blocks):
        destinations = {destination for _, destination in swaps}
        require_valid(len(destinations) == len(swaps), "two swaps write one block")
        require_valid(all(block < num_blocks for block in destinations), "a swap is out of range")

    def check_lookahead(self, sequence, num_tokens, num_lookahead_tokens):
        is_decode = num_tokens == 1 and sequence.num_computed_tokens == len(sequence.token_ids)
        require_valid(is_decode, "a prefill has lookahead")
        require_valid(num_lookahead_tokens >= 0, "it runs past its lookahead")
        end = sequence.num_computed_tokens + num_lookahead_tokens
        require_valid(end <= len(sequence.block_table) * BLOCK_SIZE, "the lookahead has no block")

    def block_at(self, sequence, position):
        require_valid(position < len(sequence.block_table) * BLOCK_SIZE, "a position has no block")
        block = sequence.block_table[position // BLOCK_SIZE]
        require_valid(block < self.capacity.num_blocks, "a block is out of range")
        return self.device_blocks.setdefault(block, [GARBAGE_KV] * BLOCK_SIZE)

    def window_block_at(self, sequence, position):
        table = sequence.window_block_table
        require_valid(position < len(table) * BLOCK_SIZE, "a position has no window block")
        block = table[position // BLOCK_SIZE]
        require_valid(block is not None and block < self.capacity.num_window_blocks, "a window block is out of range")
        return self.window_blocks.setdefault(block, [GARBAGE_KV] * BLOCK_SIZE)

    def write(self, sequence, position, kv):
        self.block_at(sequence, position)[position % BLOCK_SIZE] = kv
        if self.capacity.num_window_blocks:
            self.window_block_at(sequence, position)[position % BLOCK_SIZE] = kv

    def check_window(self, sequence, position):
        window_start = max(0, position + 1 - self.capacity.sliding_window)
        for block_start in range(window_start - window_start % BLOCK_SIZE, position, BLOCK_SIZE):
            visible = slice(max(0, window_start - block_start), position - block_start)
            is_intact = (
                self.window_block_at(sequence, block_start)[visible] == self.block_at(sequence, block_start)[visible]
            )
            require(is_intact, Fault.WRONG_WINDOW, f"at position {position}")

    def compute(self, sequence, token_id):
        if token_id == toy_model.POISON_TOKEN_ID:
            raise WorkerCrashError
        position = sequence.num_computed_tokens
        state_slot = sequence.admitted_as.state_slot
        adapter_digest = self.adapter_in(sequence.admitted_as.adapter_index)
        require(adapter_digest == sequence.adapter_digest, Fault.WRONG_ADAPTER, "its slot was overwritten")
        if position == 0:
            previous_kv = toy_model.initial_state(adapter_digest)
        elif self.capacity.num_state_slots:
            previous_kv = read(self.states, state_slot, "a state slot")
        else:
            previous_kv = self.block_at(sequence, position - 1)[(position - 1) % BLOCK_SIZE]
        kv = toy_model.compute_kv(previous_kv, token_id)
        if self.capacity.num_window_blocks:
            self.check_window(sequence, position)
        self.write(sequence, position, kv)
        self.states[state_slot] = kv
        sequence.num_computed_tokens += 1

    def decode(self, sequence, max_draft_tokens, result):
        """Sample a token, and one more for each of a random number of accepted draft tokens."""
        new = sequence.admitted_as
        max_len = new.num_prompt_tokens + new.sampling.max_tokens
        require_valid(len(sequence.token_ids) + max_draft_tokens < max_len, "it runs past max_tokens")
        num_drafted = self.all_or_some(max_draft_tokens)
        num_accepted = self.all_or_some(num_drafted)
        if num_drafted:
            result.num_draft_tokens[new.sequence_id] = result.num_draft_tokens.get(new.sequence_id, 0) + num_drafted
        # Rejected draft tokens leave their KV behind.
        for position in range(sequence.num_computed_tokens, sequence.num_computed_tokens + num_drafted):
            self.write(sequence, position, GARBAGE_KV)

        self.sample(sequence, result)
        for _ in range(num_accepted):
            if sequence.stopped:
                break
            self.compute(sequence, sequence.token_ids[-1])
            self.sample(sequence, result)
            self.coverage["accepted a draft"] += 1

    def all_or_some(self, limit):
        if not limit:
            return 0
        return self.rng.choice([limit, self.rng.randint(0, limit)])

    def sample(self, sequence, result):
        kv = []
        for position in range(0, sequence.num_computed_tokens, BLOCK_SIZE):
            kv += self.block_at(sequence, position)
        token_id = toy_model.sample_token(kv[: sequence.num_computed_tokens], sequence.admitted_as.sampling.seed)
        sequence.token_ids.append(token_id)
        if sequence.stopped:  # The step was sent before the scheduler knew of the stop token.
            return
        result.sequence_ids.append(sequence.admitted_as.sequence_id)
        result.token_ids.append(token_id)
        if token_id == toy_model.EOS_TOKEN_ID:
            sequence.stopped = True
            result.stopped_ids.append(sequence.admitted_as.sequence_id)
