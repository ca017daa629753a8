"""Made-up steps, for checking, measuring and warming a worker up before any request comes."""

import itertools
from collections.abc import Iterator

from tokenbus_common.protocol.request import Sampling
from tokenbus_common.protocol.steps import BLOCK_TOKENS, Join, Step

DEMANDING = Sampling(temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}, seed=0)


def rehearsal(lengths: list[int], vocabulary: int, blocks: int, sampling: Sampling = DEMANDING) -> Iterator[Step]:
    """Prompts of these lengths but for their last tokens, and then those. They share that many blocks and states."""
    numbers = itertools.cycle(reversed(range(blocks)))
    joins = [
        Join(
            sequence=sequence,
            tokens=[(sequence + 7919 * position) % vocabulary for position in range(length)],
            prompt_length=length,
            computed=0,
            blocks=list(itertools.islice(numbers, -(-length // BLOCK_TOKENS))),
            sampling=sampling,
            stop_tokens=[],
            state=sequence % blocks,
        )
        for sequence, length in enumerate(lengths)
    ]
    everyone = list(range(len(lengths)))
    for number, counts in enumerate([[length - 1 for length in lengths], [1] * len(lengths)]):
        yield Step(
            number=number,
            leaves=[],
            joins=[] if number else joins,
            grown=[],
            new_blocks=[],
            sequences=everyone,
            counts=counts,
        )
