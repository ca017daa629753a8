"""Driving a model runner with hand-made steps, with no scheduler."""

import torch

from tests.models import TINY, loader_for
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.steps import NewSequence, Step
from tokenbus_common.settings import SharedSettings
from tokenbus_worker.batching.graphs import GraphSizes
from tokenbus_worker.layers.interface import CacheSizes
from tokenbus_worker.runner.model_runner import ModelRunner

MAX_BATCH_SIZE = 4
BLOCKS_PER_SEQ = 40
TOKEN_IDS = torch.randint(TINY["vocab_size"], (600,), generator=torch.Generator().manual_seed(0)).tolist()
CACHE_SIZES = CacheSizes(
    MAX_BATCH_SIZE * BLOCKS_PER_SEQ, MAX_BATCH_SIZE * BLOCKS_PER_SEQ, num_state_slots=MAX_BATCH_SIZE
)


def runner_for(folder, backend, graph_sizes=(), max_mixed_tokens=0, **loader_options):
    config, loader = loader_for(folder, backend, **loader_options)
    runner = ModelRunner(loader, config.build(loader), MAX_BATCH_SIZE, SharedSettings())
    runner.allocate_cache(CACHE_SIZES)
    runner.capture_graphs(GraphSizes(list(graph_sizes), max_mixed_tokens))
    return runner


def new_sequence(sequence_id, token_ids, stop_token_ids=(), num_prompt_tokens=None, grammar=None, **sampling):
    first_block = BLOCKS_PER_SEQ * sequence_id
    return NewSequence(
        sequence_id=sequence_id,
        token_ids=token_ids,
        num_prompt_tokens=num_prompt_tokens or len(token_ids),
        num_computed_tokens=0,
        block_table=list(range(first_block, first_block + BLOCKS_PER_SEQ)),
        window_block_table=list(range(first_block, first_block + BLOCKS_PER_SEQ)),
        sampling=SamplingParams(**sampling),
        stop_token_ids=stop_token_ids,
        grammar=grammar,
        state_slot=sequence_id,
    )


def make_step(num_tokens_by_id, new_sequences=()):
    return Step(
        number=0,
        removed_ids=[],
        new_sequences=new_sequences,
        new_block_owners=[],
        new_blocks=[],
        sequence_ids=list(num_tokens_by_id),
        num_scheduled_tokens=list(num_tokens_by_id.values()),
    )


def generate(runner, sequence, num_steps):
    """The token ids that a lone sequence gets from one prefill step and then decode steps."""
    runner.clear_sequences()
    prefill = make_step({sequence.sequence_id: len(sequence.token_ids)}, [sequence])
    decode = make_step({sequence.sequence_id: 1})
    token_ids = []
    for step in [prefill] + [decode] * (num_steps - 1):
        token_ids += runner.launch(step).wait_result().token_ids
    return token_ids
