"""Made-up steps, for checking, measuring and warming a worker up before any request comes."""

import itertools
from collections.abc import Iterator

from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.steps import BLOCK_SIZE, NewSequence, Step

DEMANDING = SamplingParams(temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}, seed=0)


def dummy_steps(
    lengths: list[int], vocabulary: int, blocks: int, sampling: SamplingParams = DEMANDING
) -> Iterator[Step]:
    """Prompts of these lengths but for their last tokens, and then those. They share that many blocks and states."""
    numbers = itertools.cycle(reversed(range(blocks)))
    joins = [
        NewSequence(
            sequence_id=sequence,
            token_ids=[(sequence + 7919 * position) % vocabulary for position in range(length)],
            num_prompt_tokens=length,
            num_computed_tokens=0,
            block_table=list(itertools.islice(numbers, -(-length // BLOCK_SIZE))),
            sampling=sampling,
            stop_token_ids=[],
            state_slot=sequence % blocks,
        )
        for sequence, length in enumerate(lengths)
    ]
    everyone = list(range(len(lengths)))
    for number, counts in enumerate([[length - 1 for length in lengths], [1] * len(lengths)]):
        yield Step(
            number=number,
            removed_ids=[],
            new_sequences=[] if number else joins,
            new_block_owners=[],
            new_blocks=[],
            sequence_ids=everyone,
            num_scheduled_tokens=counts,
        )
