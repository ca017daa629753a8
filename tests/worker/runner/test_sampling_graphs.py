"""A decode step that is sampled inside its graph gives the tokens of a runner that has no graphs."""

import pytest
import torch

from tests.models import FAMILY_SETTINGS, cpu, save_adapter, save_tiny_model
from tests.worker.steps import CACHE_SIZES, TOKEN_IDS, generate, make_step, new_sequence, runner_for
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.runner.sampling_graphs import SamplingGraphs
from tokenbus_worker.runner.spec_decode.decoder import SpecDecoder
from tokenbus_worker.weights.lora import LoraAdapters

SAMPLING = [
    {"seed": 1},
    {"temperature": 0},
    {"seed": 2**63, "temperature": 1.5, "top_k": 20},
    {"seed": 4, "top_p": 0.7, "min_p": 0.1},
]


@pytest.fixture
def replayed_rows(monkeypatch):
    """The number of rows of every step that is sampled inside a graph."""
    decode = SamplingGraphs.decode
    row_counts = []

    def count_and_decode(graphs, sequences, positions):
        row_counts.append(len(sequences))
        return decode(graphs, sequences, positions)

    monkeypatch.setattr(SamplingGraphs, "decode", count_and_decode)
    return row_counts


def with_and_without_graphs(folder, **loader_options):
    return [runner_for(folder, CpuBackend(cpu(1)), graph_sizes, **loader_options) for graph_sizes in ([1], [])]


def run(runner, steps):
    """The token ids of every step. As in a worker, only the launch is in inference mode."""
    token_ids = []
    for step in steps:
        with torch.inference_mode():
            in_flight = runner.launch(step)
        token_ids.append(in_flight.wait_result().token_ids)
    return token_ids


def decodes(*sequence_ids):
    return [make_step(dict.fromkeys(sequence_ids, 1))] * 3


def changing_batch(adapter_indices=(None,) * 4):
    """Sequences change their rows, sit steps out, and give their slots to others."""
    sequences = []
    for index, (sampling, adapter_index) in enumerate(zip(SAMPLING, adapter_indices, strict=True)):
        sequence = new_sequence(index, TOKEN_IDS[index : index + 10], **sampling)
        sequences.append(sequence.model_copy(update={"adapter_index": adapter_index}))
    first_prefill = make_step({0: 10, 1: 10}, sequences[:2])
    # The graph of two rows next sees the same slots, with other sequences in them.
    second_prefill = make_step({2: 10, 3: 10}, sequences[2:]).model_copy(update={"removed_ids": [0, 1]})
    return [first_prefill, *decodes(0, 1), *decodes(0), *decodes(1), *decodes(1, 0), second_prefill, *decodes(2, 3)]


@pytest.mark.parametrize("family", ["llama", "mixtral", "lfm2", "qwen3_5_text"])
def test_a_changing_batch_gets_the_same_tokens(tmp_path, replayed_rows, family):
    graphed, eager = with_and_without_graphs(save_tiny_model(tmp_path, family, **FAMILY_SETTINGS[family]))
    assert run(graphed, changing_batch()) == run(eager, changing_batch())
    assert replayed_rows == [2] * 3 + [1] * 6 + [2] * 6


@pytest.mark.parametrize(
    ("family", "targets"), [("llama", ["v_proj", "down_proj"]), ("mixtral", ["w1", "w2", "w3", "gate"])]
)
def test_every_row_has_its_own_adapter(tmp_path, family, targets):
    model_folder = save_tiny_model(tmp_path / "model", family, **FAMILY_SETTINGS[family])
    folders = {name: tmp_path / name for name in "ab"}
    for seed, folder in enumerate(folders.values()):
        save_adapter(folder, model_folder, seed, target_modules=targets)
    graphed, eager = with_and_without_graphs(model_folder, adapters=LoraAdapters(folders))
    steps = changing_batch(adapter_indices=[0, None, 1, 0])
    expected = run(eager, steps)
    assert run(graphed, steps) == expected
    eager.clear_sequences()
    assert run(eager, changing_batch()) != expected


def test_draft_tokens_are_verified_inside_the_graph(tiny_model, replayed_rows):
    graphed, eager = with_and_without_graphs(tiny_model)
    prompt = TOKEN_IDS[:10]
    sequence = new_sequence(0, prompt, seed=1)
    expected = generate(eager, sequence, num_steps=12)

    def draft_with_a_wrong_third_token(requests, token_budget):
        num_output_tokens = len(requests[0].context) - len(prompt)
        first, second, third = expected[num_output_tokens:][:3]
        return [[first, second, int(third == 0)]]

    graphed.spec_decoder = SpecDecoder(cpu(1), graphed.slot_table, draft_with_a_wrong_third_token, 3, 16)
    decode = make_step({0: 1}).model_copy(update={"num_lookahead_tokens": {0: 3}})
    token_ids = run(graphed, [make_step({0: len(prompt)}, [sequence]), decode, decode, decode])
    assert token_ids == [expected[:1], expected[1:4], expected[4:7], expected[7:10]]
    assert replayed_rows == [4, 4, 4]


@pytest.mark.parametrize("sampling", [{"logprobs": 0}, {"logit_bias": {5: 100}}])
def test_one_sequence_that_needs_its_logits_keeps_its_steps_out_of_the_graph(tiny_model, replayed_rows, sampling):
    graphed, eager = with_and_without_graphs(tiny_model)
    sequences = [new_sequence(0, [1, 2], seed=1), new_sequence(1, [3, 4], seed=2, **sampling)]
    steps = [make_step({0: 2, 1: 2}, sequences), *decodes(0), *decodes(0, 1), *decodes(0)]
    assert run(graphed, steps) == run(eager, steps)
    assert replayed_rows == [1] * 6


def test_capped_logits_stay_out_of_the_graph(tmp_path, replayed_rows):
    graphed, eager = with_and_without_graphs(save_tiny_model(tmp_path, "gemma3_text", **FAMILY_SETTINGS["gemma3_text"]))
    assert run(graphed, changing_batch()) == run(eager, changing_batch())
    assert replayed_rows == []


def test_no_graph_outlives_the_kv_cache_that_it_was_captured_on(tiny_model):
    graphed, eager = with_and_without_graphs(tiny_model)
    generate(graphed, new_sequence(0, TOKEN_IDS[20:30]), num_steps=2)
    graphed.allocate_cache(CACHE_SIZES)
    sequence = new_sequence(0, TOKEN_IDS[:10], seed=1)
    assert generate(graphed, sequence, num_steps=8) == generate(eager, sequence, num_steps=8)
