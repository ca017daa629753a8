"""A model small enough to simulate, the tokenizer and worker that run it, and what its replies must be.

Its KV cells really live in blocks, and each token depends on every cell before it. So a block that is shared wrongly,
freed too soon or never written changes the text.
"""

from tokenbus_common.messages import (
    BLOCK_TOKENS,
    HUB,
    Encode,
    Meet,
    Offer,
    Ready,
    Step,
    StepResult,
    Submit,
    Welcome,
)
from tokenbus_common.shell import Core

END, POISON = 0, 255
LETTERS = [b"a", b"b", b" ", b"ab", b"\xc3", b"\xa9", b"\xe2\x82", b"\xac"]  # some are parts of characters


class Spelling(dict):
    special = frozenset()

    def __missing__(self, token):
        return LETTERS[token % len(LETTERS)]


def next_token(cells, seed):
    return hash((seed, *cells)) % 97


def expected_reply(ask):
    """Tokens, text and finish reason, worked out with no blocks and no incremental decoding."""
    cells, tokens, sampling = [], [], ask.sampling

    def text(some):
        return b"".join(Spelling()[token] for token in some).decode(errors="replace")

    for token in ask.prompt:
        cells.append(hash((*cells[-1:], token)))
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
            return [(HUB, Submit(route=message.route, stop_tokens=[END], patience=message.patience, **ask))]
        return [(HUB, Ready())]


class FakeWorker(Core):
    def __init__(self, group, rank, ranks, capacity):
        self.offer = Offer(group=group, rank=rank, ranks=ranks, weights="0", arithmetic=str(ranks))
        self.capacity = capacity
        self.reset(0)

    def reset(self, now):
        self.memory, self.sequences, self.next_step = {}, {}, 0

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
        self.next_step += 1
        for each in step.leaves:
            del self.sequences[each]
        for join in step.joins:
            self.sequences[join.sequence] = {**dict(join), "stopped": False}
        for each, block in zip(step.grown, step.new_blocks, strict=True):
            self.sequences[each]["blocks"].append(block)
        assert len(self.sequences) <= self.capacity.batch_size

        def place(sequence, position):
            block = sequence["blocks"][position // BLOCK_TOKENS]
            assert block < self.capacity.blocks
            return block, position % BLOCK_TOKENS

        for each, count in zip(step.sequences, step.counts, strict=True):
            sequence = self.sequences[each]
            for position in range(sequence["computed"], sequence["computed"] + count):
                if sequence["tokens"][position] == POISON:
                    raise Crash
                before = [self.memory[place(sequence, position - 1)]] if position else []
                self.memory[place(sequence, position)] = hash((*before, sequence["tokens"][position]))
            sequence["computed"] += count
        result = StepResult(number=step.number, sequences=[], tokens=[], stopped=[])
        for each in step.sequences:
            sequence = self.sequences[each]
            if sequence["computed"] == len(sequence["tokens"]):
                cells = [self.memory[place(sequence, position)] for position in range(sequence["computed"])]
                sequence["tokens"].append(token := next_token(cells, sequence["sampling"].seed))
                if not sequence["stopped"]:
                    result.sequences.append(each)
                    result.tokens.append(token)
                    sequence["stopped"] = token == END
                    result.stopped.extend([each] * sequence["stopped"])
        return result
