"""Embedding models and rerankers of every kind, against transformers on small random models."""

import json
from unittest import mock

import pytest
import torch
import transformers

from tests.models import FAMILY_SETTINGS, TINY
from tests.worker.workers import welcome_for
from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.steps import NewSequence, Step
from tokenbus_common.settings import ModelSource, RankSettings, WorkerSettings
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.devices import open_device
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.models.bert import Bert
from tokenbus_worker.startup.context import WorkerContext
from tokenbus_worker.startup.embedding import build_embedding_runner

PAD_TOKEN_ID = 1
ENCODER = {
    "vocab_size": 333,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 310,
    "initializer_range": 0.15,
    "pad_token_id": PAD_TOKEN_ID,
}
PROMPTS = [[5, 9, 7], list(range(20, 320)), [8, PAD_TOKEN_ID, *range(40, 58)]]
NUM_SECOND_SEGMENT_TOKENS = 2


def save_model(folder, auto_class, model_type, settings):
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    for parameter in model.requires_grad_(False).parameters():
        if parameter.dim() == 1:
            parameter += torch.randn_like(parameter) / 4
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text("{}")
    return model


def save_embedder(folder, model_type, settings, pooling_mode="mean", include_prompt=True):
    model = save_model(folder, transformers.AutoModel, model_type, settings)
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"pooling_mode": pooling_mode, "include_prompt": include_prompt}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return model


def build_runner(folder, device="cpu", **flags):
    settings = WorkerSettings(device=device, threads=2, **flags)
    parallel_group = ParallelGroup(RankSettings(), "gloo")
    context = WorkerContext(
        source=ModelSource(), settings=settings, device=open_device(settings), parallel_group=parallel_group
    )
    return build_embedding_runner(ModelFiles(str(folder), None), welcome_for(folder).model, context)


def run_step(runner, prompts, **sequence_fields):
    sequences = [
        NewSequence(
            sequence_id=index,
            token_ids=prompt,
            num_prompt_tokens=len(prompt),
            num_computed_tokens=0,
            block_table=[],
            sampling=SamplingParams(),
            stop_token_ids=[],
            **sequence_fields,
        )
        for index, prompt in enumerate(prompts)
    ]
    empty = {
        name: [] for name in ("removed_ids", "new_block_owners", "new_blocks", "sequence_ids", "num_scheduled_tokens")
    }
    return runner.launch(Step(number=0, new_sequences=sequences, **empty)).wait_result()


def run(runner, prompts, **sequence_fields):
    embeddings = run_step(runner, prompts, **sequence_fields).embeddings
    return torch.tensor([embeddings[index] for index in range(len(prompts))])


def hidden_states(model, prompt):
    return model(input_ids=torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt), dtype=torch.long))[0][0]


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_an_encoder_matches_transformers_with_the_same_bits_in_any_batch(tmp_path, model_type):
    model = save_embedder(tmp_path, model_type, ENCODER)
    runner, runs_on = build_runner(tmp_path)
    assert runs_on.startswith("cpu/")
    alone = torch.cat([run(runner, [prompt]) for prompt in PROMPTS])
    expected = torch.stack([hidden_states(model, prompt).mean(0) for prompt in PROMPTS])
    torch.testing.assert_close(alone, expected, atol=3e-3, rtol=0)
    assert torch.equal(run(runner, PROMPTS), alone)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-3), ("float16", 3e-2)])
def test_an_encoder_on_the_triton_backend_matches_transformers(tmp_path, dtype, tolerance):
    pytest.importorskip("triton")
    model = save_embedder(tmp_path, "bert", ENCODER)
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    runner, runs_on = build_runner(tmp_path, device, backend="triton", dtype=dtype)
    assert runs_on == "triton"
    expected = torch.stack([hidden_states(model, prompt).mean(0) for prompt in PROMPTS])
    torch.testing.assert_close(run(runner, PROMPTS), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("include_prompt", "first_pooled"), [(True, 0), (False, 3)])
def test_the_model_s_prompt_is_pooled_only_if_it_is_included(tmp_path, include_prompt, first_pooled):
    model = save_embedder(tmp_path, "bert", ENCODER, include_prompt=include_prompt)
    result = run_step(build_runner(tmp_path)[0], PROMPTS, num_instruction_tokens=3)
    expected = hidden_states(model, PROMPTS[2])[first_pooled:].mean(0)
    torch.testing.assert_close(torch.tensor(result.embeddings[2]), expected, atol=3e-3, rtol=0)
    assert ("no token after the prompt" in result.failures.get(0, "")) == (not include_prompt)


def test_ever_larger_steps_allocate_the_kv_cache_a_few_times(tmp_path):
    save_embedder(tmp_path, "bert", ENCODER)
    runner, _ = build_runner(tmp_path)
    with mock.patch.object(Bert, "allocate", autospec=True, side_effect=Bert.allocate) as allocate:
        for num_seqs in range(1, 17):
            run(runner, PROMPTS[:1] * num_seqs)
    assert [call.args[1].num_blocks for call in allocate.call_args_list] == [1, 2, 4, 8, 16]


def test_a_quantized_encoder_stays_near_the_original(tmp_path):
    save_embedder(tmp_path, "bert", ENCODER)
    exact = run(build_runner(tmp_path)[0], PROMPTS)
    error = (run(build_runner(tmp_path, quantize="int8")[0], PROMPTS) - exact).norm() / exact.norm()
    assert 1e-4 < error < 3e-2


@pytest.mark.parametrize("family", ["qwen3", "mistral", "lfm2", "granite"])
def test_a_decoder_gives_its_last_token_s_hidden_state(tmp_path, family):
    model = save_embedder(tmp_path, family, TINY | FAMILY_SETTINGS[family], pooling_mode="lasttoken")
    runner, runs_on = build_runner(tmp_path)
    assert runs_on.startswith("cpu/")
    expected = torch.stack([hidden_states(model, prompt)[-1] for prompt in PROMPTS])
    for _ in range(2):  # The second step finds the first one's keys, values and states in the cache.
        torch.testing.assert_close(run(runner, PROMPTS), expected, atol=2e-2, rtol=0)


def test_another_encoder_runs_on_transformers_and_cannot_be_quantized(tmp_path):
    model = save_embedder(tmp_path, "electra", ENCODER)
    runner, runs_on = build_runner(tmp_path)
    assert runs_on == "transformers"
    expected = torch.stack([hidden_states(model, prompt).mean(0) for prompt in PROMPTS])
    torch.testing.assert_close(run(runner, PROMPTS), expected, atol=1e-4, rtol=0)
    with pytest.raises(FatalError, match=r"--quantize .* transformers' modelling code"):
        build_runner(tmp_path, quantize="int8")


@pytest.mark.parametrize(("model_type", "num_token_types"), [("bert", 2), ("xlm-roberta", 1), ("electra", 2)])
def test_a_reranker_gives_the_sigmoid_of_its_logit(tmp_path, model_type, num_token_types):
    settings = ENCODER | {"num_labels": 1, "type_vocab_size": num_token_types}
    model = save_model(tmp_path, transformers.AutoModelForSequenceClassification, model_type, settings)
    scores = run(build_runner(tmp_path)[0], PROMPTS, num_second_segment_tokens=NUM_SECOND_SEGMENT_TOKENS)
    for prompt, score in zip(PROMPTS, scores, strict=True):
        token_types = torch.zeros(1, len(prompt), dtype=torch.long)
        token_types[0, -NUM_SECOND_SEGMENT_TOKENS:] = num_token_types - 1
        logit = model(torch.tensor([prompt]), token_type_ids=token_types).logits[0]
        torch.testing.assert_close(score, logit.sigmoid(), atol=2e-3, rtol=0)


def test_a_classifier_with_several_labels_is_refused_as_such(tmp_path):
    save_model(tmp_path, transformers.AutoModelForSequenceClassification, "bert", ENCODER | {"num_labels": 3})
    with pytest.raises(FatalError, match="a classifier with 3 labels"):
        welcome_for(tmp_path)


def test_an_encoder_with_no_pooling_is_refused_as_such(tmp_path):
    save_model(tmp_path, transformers.AutoModel, "bert", ENCODER)
    with pytest.raises(FatalError, match=r"is an encoder.*modules\.json"):
        welcome_for(tmp_path)


def test_kernels_that_are_wrong_for_an_encoder_are_refused(tmp_path, monkeypatch):
    save_embedder(tmp_path, "bert", ENCODER)
    monkeypatch.setattr(CpuBackend, "activate", lambda backend, x, factor, activation: x)
    with pytest.raises(FatalError, match="--disable-custom-kernels"):
        build_runner(tmp_path)
