"""Dummy steps, which check a worker's kernels, warm them up and profile memory before any request comes."""

import itertools

from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.steps import BLOCK_SIZE, NewSequence, Step
from tokenbus_worker.arithmetic import cdiv

# These parameters take the costly paths of sampling.
DUMMY_SAMPLING = SamplingParams(temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}, seed=0)
TOKEN_ID_STRIDE = 7919  # a prime, which spreads a prompt's tokens over the vocabulary


def dummy_steps(prompt_lens: list[int], vocab_size: int, num_blocks: int) -> tuple[Step, Step]:
    """A prefill step for all but the last token of every prompt, and a decode step for the last tokens.

    The sequences use `num_blocks` blocks of each kind and as many state slots, and share them if there are too few.
    """
    block_ids = itertools.cycle(reversed(range(num_blocks)))
    new_sequences = []
    for sequence_id, prompt_len in enumerate(prompt_lens):
        token_ids = [(sequence_id + TOKEN_ID_STRIDE * position) % vocab_size for position in range(prompt_len)]
        block_table = list(itertools.islice(block_ids, cdiv(prompt_len, BLOCK_SIZE)))
        new_sequences.append(
            NewSequence(
                sequence_id=sequence_id,
                token_ids=token_ids,
                num_prompt_tokens=prompt_len,
                num_computed_tokens=0,
                block_table=block_table,
                window_block_table=block_table,
                sampling=DUMMY_SAMPLING,
                stop_token_ids=[],
                state_slot=sequence_id % num_blocks,
            )
        )
    prefill = _step(0, new_sequences, num_scheduled_tokens=[prompt_len - 1 for prompt_len in prompt_lens])
    decode = _step(1, new_sequences=[], num_scheduled_tokens=[1] * len(prompt_lens))
    return prefill, decode


def _step(number: int, new_sequences: list[NewSequence], num_scheduled_tokens: list[int]) -> Step:
    return Step(
        number=number,
        removed_ids=[],
        new_sequences=new_sequences,
        new_block_owners=[],
        new_blocks=[],
        sequence_ids=list(range(len(num_scheduled_tokens))),
        num_scheduled_tokens=num_scheduled_tokens,
    )
