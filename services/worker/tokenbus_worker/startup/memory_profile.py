"""The profile run: the steps and graphs that take the most memory, which the KV cache must leave to them."""

import numpy as np
import torch

from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.request import MAX_TOP_LOGPROBS
from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.batching.graphs import GraphSizes
from tokenbus_worker.batching.slots import slots_of
from tokenbus_worker.runner.model_runner import PROMPT_LOGPROBS_CHUNK_SIZE, ModelRunner
from tokenbus_worker.startup.dummy_steps import DUMMY_SAMPLING, dummy_steps
from tokenbus_worker.startup.limits import BatchLimits

LARGEST_SAMPLING = DUMMY_SAMPLING.model_copy(update={"logprobs": MAX_TOP_LOGPROBS})
MIN_PROMPT_LEN = 2  # one token for the prefill step and one for the decode step


def run_memory_profile(
    runner: ModelRunner, model_info: ModelInfo, limits: BatchLimits, graph_sizes: GraphSizes
) -> None:
    """The graphs stay captured, so that their memory counts. The next `allocate_cache` clears them."""
    runner.capture_graphs(graph_sizes)
    _run_batch(runner, model_info, batch_size=1, prefill_len=min(PROMPT_LOGPROBS_CHUNK_SIZE, limits.max_batch_tokens))
    runner.clear_sequences()
    batch_size = limits.max_batch_size
    _run_batch(runner, model_info, batch_size, prefill_len=cdiv(limits.max_batch_tokens, batch_size))
    _sample_at_longest_context(runner, model_info, num_rows=max(batch_size, limits.max_spec_step_tokens))
    runner.clear_sequences()


def _run_batch(runner: ModelRunner, model_info: ModelInfo, batch_size: int, prefill_len: int) -> None:
    """A prefill with prompt logprobs, and a decode with logprobs."""
    prompt_len = max(MIN_PROMPT_LEN, min(prefill_len + 1, model_info.max_total_tokens - 1))
    prefill, decode = dummy_steps([prompt_len] * batch_size, vocab_size=model_info.vocab_size, num_blocks=1)
    costly = {"sampling": LARGEST_SAMPLING, "wants_prompt_logprobs": True}
    sequences = [sequence.model_copy(update=costly) for sequence in prefill.new_sequences]
    for step in prefill.model_copy(update={"new_sequences": sequences}), decode:
        runner.launch(step).wait_result()


def _sample_at_longest_context(runner: ModelRunner, model_info: ModelInfo, num_rows: int) -> None:
    """Penalties take memory in proportion to a batch's longest context, whatever its tokens are."""
    rows = [next(iter(runner.slot_table.sequences.values()))] * num_rows
    logits = runner.slot_table.token_ids.new_zeros(num_rows, model_info.vocab_size, dtype=torch.float32)
    runner.sampler.sample(logits, rows, slots_of(rows), np.full(num_rows, model_info.max_total_tokens - 1))
