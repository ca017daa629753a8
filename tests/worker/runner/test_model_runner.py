"""Whole steps: a sequence's result does not depend on the rest of the batch."""

import pytest
import torch

from tests.models import cpu
from tests.worker.steps import TOKEN_IDS, make_step, new_sequence, runner_for
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.settings import ModelSettings
from tokenbus_common.text.grammars.compiler import GrammarCompiler
from tokenbus_worker.backends.cpu import CpuBackend, instruction_sets

CHUNK_SIZE = 37


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("prompt_len", [1, 17, 256, 257, 600])
def test_logits_have_the_same_bits_in_any_batch_chunking_and_graph(tiny_model, instruction_set, prompt_len):
    def last_logits(chunk_lens, num_threads, other_ids=(), graph_sizes=()):
        """Sequence 0 is last in every step, after the sequences of `other_ids`."""
        runner = runner_for(tiny_model, CpuBackend(cpu(num_threads), instruction_set), graph_sizes)
        new_sequences = [new_sequence(other_id, TOKEN_IDS[other_id:]) for other_id in other_ids]
        new_sequences.append(new_sequence(0, TOKEN_IDS[:prompt_len]))
        other_chunk_lens = {other_id: 1 if graph_sizes else other_id for other_id in other_ids}
        for chunk_len in chunk_lens:
            logits = runner.compute(make_step({**other_chunk_lens, 0: chunk_len}, new_sequences))
            new_sequences = []
        return logits[-1]

    expected = last_logits([prompt_len], num_threads=1)
    chunked = [min(CHUNK_SIZE, prompt_len - start) for start in range(0, prompt_len, CHUNK_SIZE)]
    prefill_then_decode = [prompt_len - 1, 1] if prompt_len > 1 else [1]
    assert torch.equal(expected, last_logits(chunked, num_threads=3, other_ids=[1, 2, 3]))
    assert torch.equal(expected, last_logits(prefill_then_decode, num_threads=2, other_ids=[3]))
    # Mixed batches are captured on first use.
    assert torch.equal(expected, last_logits(chunked, num_threads=2, other_ids=[2], graph_sizes=[1]))
    assert torch.equal(expected, last_logits(prefill_then_decode, num_threads=4, graph_sizes=[1]))
    # The decode step is padded to the graph's size.
    assert torch.equal(expected, last_logits(prefill_then_decode, num_threads=2, graph_sizes=[3]))


def test_a_grammar_that_fails_midway_ends_only_its_own_sequence(tiny_model):
    files = ModelFiles(str(tiny_model), None)
    runner = runner_for(tiny_model, CpuBackend(cpu()))
    runner.grammar_compiler = GrammarCompiler(files, read_model_info(files, "", ModelSettings()))
    off_grammar = new_sequence(0, [1, 2], num_prompt_tokens=1, grammar='start: "abc"')
    result = runner.launch(make_step({0: 2, 1: 1}, [off_grammar, new_sequence(1, [1])])).wait_result()
    assert result.sequence_ids == [1]
    assert list(result.failures) == [0]
