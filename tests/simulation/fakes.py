"""A model small enough to simulate, the tokenizer and worker that run it, and what its replies must be.

Its KV cells really live in blocks, and each token depends on every cell before it. So a block that is shared wrongly,
freed too soon, swapped out of turn or never written changes the text. With a state cache, a cell is computed from the
recurrent state and not from the cell before, so a wrong snapshot changes it too.
"""

import random

from tests.cards import with_adapters
from tokenbus_common.bus.service_loop import Core
from tokenbus_common.protocol.control import HUB, Meet, Offer, Ready, Welcome
from tokenbus_common.protocol.scheduling import Encode, Submit
from tokenbus_common.protocol.steps import BLOCK_TOKENS, Step, StepResult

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
            ask = {"prompt": message.ask.prompt, "output": message.ask.output, "sampling": message.ask.sampling}
            ask["adapter"] = adapter_of(message.ask.sampling)
            return [(HUB, Submit(route=message.route, stop_tokens=[END], patience=message.patience, **ask))]
        return [(HUB, Ready())]


class FakeWorker(Core):
    def __init__(self, group, rank, ranks, capacity, seen):
        self.offer = Offer(group=group, rank=rank, ranks=ranks, weights="0", arithmetic=str(ranks))
        self.capacity, self.seen = capacity, seen
        self.reset(0)

    def reset(self, now):
        self.device, self.host, self.states, self.sequences, self.next_step = {}, {}, {}, {}, 0
        self.rng = random.Random(self.offer.group)  # the ranks of a group draft alike

    def receive(self, sender, message, now):
        match message:
            case Welcome():
                return [(HUB, self.offer)]
            case Meet():
                return [(HUB, Ready(capacity=self.capacity))]
            case Step():
                result = self.run(message)
                return [] if self.offer.rank else [(HUB, result)]

    def run(self, step):
        assert step.number == self.next_step
        assert sum(step.counts) <= self.capacity.batch_tokens
        assert not step.drafts or sum(step.counts) < self.capacity.draft_rows
        self.next_step += 1
        self.apply(step)
        for each, count in zip(step.sequences, step.counts, strict=True):
            sequence = self.sequences[each]
            assert count > 0
            for token in sequence["tokens"][sequence["computed"] :][:count]:
                self.compute(sequence, token)
            if allowed := step.drafts.get(each):
                assert (count, sequence["computed"]) == (1, len(sequence["tokens"]))
                assert allowed <= self.capacity.drafts
                assert sequence["computed"] + allowed <= len(sequence["blocks"]) * BLOCK_TOKENS
        result = StepResult(number=step.number, sequences=[], tokens=[], stopped=[], drafted={})
        for each in step.sequences:
            if self.sequences[each]["computed"] == len(self.sequences[each]["tokens"]):
                self.sample(each, step.drafts.get(each, 0), result)
        return result

    def apply(self, step):
        for each in step.leaves:
            del self.sequences[each]
        for join in step.joins:
            self.sequences[join.sequence] = {**dict(join), "stopped": False}
        for each, block in zip(step.grown, step.new_blocks, strict=True):
            self.sequences[each]["blocks"].append(block)
        assert len(self.sequences) <= self.capacity.batch_size
        for swaps, source, target, size in (
            (step.swaps_out, self.device, self.host, self.capacity.host_blocks),
            (step.swaps_in, self.host, self.device, self.capacity.blocks),
        ):
            assert len({to for _, to in swaps if to < size}) == len(swaps)
            target.update({to: list(source[block]) for block, to in swaps})
        for place, to in step.state_copies:
            assert to < self.capacity.states
            self.states[to] = self.states[place]
        self.seen["swapped in"] += len(step.swaps_in)
        self.seen["resumed"] += sum(bool(self.capacity.states and join.computed) for join in step.joins)

    def block(self, sequence, position):
        block = sequence["blocks"][position // BLOCK_TOKENS]
        assert block < self.capacity.blocks
        return self.device.setdefault(block, [0] * BLOCK_TOKENS)

    def compute(self, sequence, token):
        position = sequence["computed"]
        if token == POISON:
            raise Crash
        if position == 0:
            before = first_state(sequence["adapter"])
        elif self.capacity.states:
            before = self.states[sequence["state"]]
        else:
            before = self.block(sequence, position - 1)[(position - 1) % BLOCK_TOKENS]
        self.block(sequence, position)[position % BLOCK_TOKENS] = self.states[sequence["state"]] = hash((before, token))
        sequence["computed"] += 1

    def sample(self, each, allowed, result):
        sequence = self.sequences[each]
        assert len(sequence["tokens"]) + allowed < sequence["prompt_length"] + sequence["sampling"].max_tokens
        drafted = self.rng.choice([allowed, self.rng.randint(0, allowed)]) if allowed else 0
        accepted = self.rng.choice([drafted, self.rng.randint(0, drafted)]) if drafted else 0
        for position in range(sequence["computed"], sequence["computed"] + drafted):  # what wrong drafts leave behind
            self.block(sequence, position)[position % BLOCK_TOKENS] = 0
        if drafted:
            result.drafted[each] = drafted
        for index in range(1 + accepted):
            if index:
                self.compute(sequence, sequence["tokens"][-1])
                self.seen["accepted"] += 1
            starts = range(0, sequence["computed"], BLOCK_TOKENS)
            cells = [cell for start in starts for cell in self.block(sequence, start)][: sequence["computed"]]
            sequence["tokens"].append(token := next_token(cells, sequence["sampling"].seed))
            if not sequence["stopped"]:
                result.sequences.append(each)
                result.tokens.append(token)
                sequence["stopped"] = token == END
                result.stopped.extend([each] * sequence["stopped"])
            if sequence["stopped"]:
                break
