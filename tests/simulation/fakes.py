"""A model small enough to simulate, the tokenizer and worker that run it, and what its replies must be.

Its KV cells really live in blocks, and each token depends on every cell before it. So a block that is shared wrongly,
freed too soon, swapped out of turn or never written changes the text. With a state cache, a cell is computed from the
recurrent state and not from the cell before, so a wrong snapshot changes it too.
"""

import random

from tests.cards import with_adapters
from tokenbus_common.bus.service_loop import Core
from tokenbus_common.protocol.control import HUB, InitProcessGroup, Ready, RegisterRank, Welcome
from tokenbus_common.protocol.scheduling import Encode, Submit
from tokenbus_common.protocol.steps import BLOCK_SIZE, Step, StepResult

ADAPTED = with_adapters(a="a", b="b")
END, POISON = 0, 255
LETTERS = [b"a", b"b", b" ", b"ab", b"\xc3", b"\xa9", b"\xe2\x82", b"\xac"]  # some are parts of characters


class Spelling(dict):
    special = frozenset()

    def __missing__(self, token):
        return LETTERS[token % len(LETTERS)]


def next_token(cells, seed):
    return hash((seed, *cells)) % 97


def adapter_of(sampling):
    """The seed stands in for the name of a model."""
    return [None, 0, 1][sampling.seed // 3]


def first_state(adapter):
    return -7 if adapter is None else adapter


def expected_reply(ask):
    """Tokens, text and finish reason, worked out with no blocks and no incremental decoding."""
    cells, tokens, sampling = [], [], ask.sampling

    def text(some):
        return b"".join(Spelling()[token] for token in some).decode(errors="replace")

    for token in ask.prompt:
        cells.append(hash((cells[-1] if cells else first_state(adapter_of(sampling)), token)))
    while len(tokens) < sampling.max_tokens:
        tokens.append(next_token(cells, sampling.seed))
        cells.append(hash((cells[-1], tokens[-1])))
        if tokens[-1] == END:
            return tokens, text(tokens[:-1]), "stop"
        if starts := [text(tokens).index(stop) for stop in sampling.stop if stop in text(tokens)]:
            return tokens, text(tokens)[: min(starts)], "stop"
    return tokens, text(tokens), "length"


class Crash(Exception):
    pass


class FakeTokenizer(Core):
    def receive(self, sender, message, now):
        if isinstance(message, Encode):
            ask = {
                "prompt_token_ids": message.request.prompt,
                "output_token_ids": message.request.output,
                "sampling": message.request.sampling,
            }
            ask["adapter_index"] = adapter_of(message.request.sampling)
            return [
                (
                    HUB,
                    Submit(route=message.route, stop_token_ids=[END], recovery_timeout=message.recovery_timeout, **ask),
                )
            ]
        return [(HUB, Ready())]


class FakeWorker(Core):
    def __init__(self, group, rank, ranks, capacity, seen):
        self.offer = RegisterRank(group=group, rank=rank, world_size=ranks, weights_digest="0", numerics_id=str(ranks))
        self.capacity, self.seen = capacity, seen
        self.reset(0)

    def reset(self, now):
        self.device, self.host, self.states, self.sequences, self.next_step = {}, {}, {}, {}, 0
        self.rng = random.Random(self.offer.group)  # the ranks of a group draft alike

    def receive(self, sender, message, now):
        match message:
            case Welcome():
                return [(HUB, self.offer)]
            case InitProcessGroup():
                return [(HUB, Ready(capacity=self.capacity))]
            case Step():
                result = self.run(message)
                return [] if self.offer.rank else [(HUB, result)]

    def run(self, step):
        assert step.number == self.next_step
        assert sum(step.num_scheduled_tokens) <= self.capacity.max_batch_tokens
        assert not step.max_draft_tokens or sum(step.num_scheduled_tokens) < self.capacity.draft_rows
        self.next_step += 1
        self.apply(step)
        for each, count in zip(step.sequence_ids, step.num_scheduled_tokens, strict=True):
            sequence = self.sequences[each]
            assert count > 0
            for token in sequence["tokens"][sequence["computed"] :][:count]:
                self.compute(sequence, token)
            if allowed := step.max_draft_tokens.get(each):
                assert (count, sequence["computed"]) == (1, len(sequence["tokens"]))
                assert allowed <= self.capacity.max_draft_tokens
                assert sequence["computed"] + allowed <= len(sequence["blocks"]) * BLOCK_SIZE
        result = StepResult(number=step.number, sequence_ids=[], token_ids=[], stopped_ids=[], num_draft_tokens={})
        for each in step.sequence_ids:
            if self.sequences[each]["computed"] == len(self.sequences[each]["tokens"]):
                self.sample(each, step.max_draft_tokens.get(each, 0), result)
        return result

    def apply(self, step):
        for each in step.removed_ids:
            del self.sequences[each]
        for join in step.new_sequences:
            self.sequences[join.sequence_id] = {**dict(join), "stopped": False}
        for each, block in zip(step.new_block_owners, step.new_blocks, strict=True):
            self.sequences[each]["blocks"].append(block)
        assert len(self.sequences) <= self.capacity.max_batch_size
        for swaps, source, target, size in (
            (step.swaps_out, self.device, self.host, self.capacity.num_host_blocks),
            (step.swaps_in, self.host, self.device, self.capacity.num_blocks),
        ):
            assert len({to for _, to in swaps if to < size}) == len(swaps)
            target.update({to: list(source[block]) for block, to in swaps})
        for place, to in step.state_copies:
            assert to < self.capacity.num_state_slots
            self.states[to] = self.states[place]
        self.seen["swapped in"] += len(step.swaps_in)
        self.seen["resumed"] += sum(
            bool(self.capacity.num_state_slots and join.num_computed_tokens) for join in step.new_sequences
        )

    def block(self, sequence, position):
        block = sequence["blocks"][position // BLOCK_SIZE]
        assert block < self.capacity.num_blocks
        return self.device.setdefault(block, [0] * BLOCK_SIZE)

    def compute(self, sequence, token):
        position = sequence["computed"]
        if token == POISON:
            raise Crash
        if position == 0:
            before = first_state(sequence["adapter_index"])
        elif self.capacity.num_state_slots:
            before = self.states[sequence["state"]]
        else:
            before = self.block(sequence, position - 1)[(position - 1) % BLOCK_SIZE]
        self.block(sequence, position)[position % BLOCK_SIZE] = self.states[sequence["state"]] = hash((before, token))
        sequence["computed"] += 1

    def sample(self, each, allowed, result):
        sequence = self.sequences[each]
        assert len(sequence["tokens"]) + allowed < sequence["prompt_length"] + sequence["sampling"].max_tokens
        drafted = self.rng.choice([allowed, self.rng.randint(0, allowed)]) if allowed else 0
        accepted = self.rng.choice([drafted, self.rng.randint(0, drafted)]) if drafted else 0
        for position in range(sequence["computed"], sequence["computed"] + drafted):  # what wrong drafts leave behind
            self.block(sequence, position)[position % BLOCK_SIZE] = 0
        if drafted:
            result.num_draft_tokens[each] = drafted
        for index in range(1 + accepted):
            if index:
                self.compute(sequence, sequence["tokens"][-1])
                self.seen["accepted"] += 1
            starts = range(0, sequence["computed"], BLOCK_SIZE)
            cells = [cell for start in starts for cell in self.block(sequence, start)][: sequence["computed"]]
            sequence["tokens"].append(token := next_token(cells, sequence["sampling"].seed))
            if not sequence["stopped"]:
                result.sequence_ids.append(each)
                result.token_ids.append(token)
                sequence["stopped"] = token == END
                result.stopped_ids.extend([each] * sequence["stopped"])
            if sequence["stopped"]:
                break
