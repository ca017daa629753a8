"""Decoders that run through the transformers fallback, compared with transformers alone."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file
from structlog.testing import capture_logs

from tests.models import (
    TINY,
    cpu,
    exact_cpu_backend,
    loader_for,
    make_batch,
    our_logits,
    save_tiny_model,
    transformers_logits,
)
from tests.published import CONFIGS, publish
from tests.worker.models.helpers import copy_with_config
from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_worker.backends.batch import NO_ADAPTER
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.layers.interface import CacheSizes
from tokenbus_worker.models import FAMILIES, read_model_config
from tokenbus_worker.startup.selfcheck import check_kernels
from tokenbus_worker.weights.checkpoint import RandomCheckpoint
from tokenbus_worker.weights.lora import LoraAdapters

TOKEN_IDS = list(range(5, 285, 7))
TOLERANCE = 3e-3  # Of the relative error of the logits.
MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 24, "qk_nope_head_dim": 8, "v_head_dim": 12}
REMOTE_CODE = """
from transformers import Olmo2Config, Olmo2ForCausalLM

class CustomConfig(Olmo2Config):
    model_type = "custom"

class CustomModel(Olmo2ForCausalLM):
    config_class = CustomConfig

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = 2 * output.logits
        return output
"""


@pytest.fixture(scope="module")
def backend():
    return exact_cpu_backend(threads=1)


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("olmo"), "olmo2")


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def build_model(folder, backend, random_weights=False):
    config, loader = loader_for(folder, backend)
    if random_weights:
        loader = replace(loader, checkpoint=RandomCheckpoint(torch.bfloat16, torch.device("cpu")))
    return config.build(loader)


def hf_logits(hf_model):
    with torch.no_grad():
        return hf_model(torch.tensor([TOKEN_IDS])).logits[0]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        pytest.param("olmo2", {}, id="plain"),
        pytest.param(
            "gemma2",
            {"sliding_window": 9, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
            id="sliding-window-and-softcaps",
        ),
        pytest.param(
            "cohere",
            {"logit_scale": 0.3, "tie_word_embeddings": True},
            id="multipliers-and-tied-embeddings",
        ),
        pytest.param("phi", {}, id="lm-head-with-bias"),
        pytest.param("opt", {"ffn_dim": 64, "word_embed_proj_dim": 48}, id="learned-positions-and-nested-base-model"),
        pytest.param("phimoe", {**MOE, "sliding_window": 9}, id="renamed-experts-and-window-only-in-the-mask"),
        pytest.param("flex_olmo", {"num_experts": 4, "num_experts_per_tok": 2, "pad_token_id": 0}, id="fused-experts"),
        pytest.param(
            "deepseek_v2", {**MLA, "first_k_dense_replace": 2, "num_key_value_heads": 6}, id="keys-wider-than-values"
        ),
    ],
)
def test_logits_match_transformers(tmp_path, backend, model_type, settings):
    save_tiny_model(tmp_path, model_type, **settings)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32", attn_implementation="eager")
    assert relative_error(our_logits(tmp_path, backend, TOKEN_IDS), hf_logits(hf_model)) < TOLERANCE


@pytest.mark.parametrize("rope_type", ["dynamic", "yarn", "llama3"])
def test_rope_flags_apply_at_max_seq_len(olmo, tmp_path, backend, rope_type):
    overrides = {"rope_type": rope_type, "factor": 4.0, "original_max_position_embeddings": 16}
    rope = {**overrides, "rope_theta": 10000.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    unscaled = copy_with_config(olmo, tmp_path / "unscaled", max_position_embeddings=16)
    scaled = copy_with_config(unscaled, tmp_path / "scaled", rope_parameters=rope)
    actual = our_logits(unscaled, backend, TOKEN_IDS, rope_overrides=overrides)
    assert relative_error(actual, transformers_logits(scaled, TOKEN_IDS)) < TOLERANCE


def test_logits_are_batch_invariant(olmo, backend):
    num_slots = 3
    config, loader = loader_for(olmo, backend, max_seq_len=BLOCK_SIZE)
    model = config.build(loader)
    model.allocate(CacheSizes(num_slots, num_window_blocks=0, num_state_slots=1))
    # Every slot has different token ids, and one block whose id is the slot's.
    rows = [[*TOKEN_IDS[slot : slot + BLOCK_SIZE], slot] for slot in range(num_slots)]
    slot_table = torch.tensor(rows, dtype=torch.int32)

    def step(**sequences):
        return model.logits(model(make_batch(slot_table, BLOCK_SIZE, **sequences)))

    decoded_alone = [step(slots=[1], num_computed=[position], num_scheduled=[1]) for position in range(7)]
    batched = step(slots=[0, 1, 2], num_computed=[0, 0, 0], num_scheduled=[5, 7, 3])
    _, prefilled_in_a_batch, _ = batched.split([5, 7, 3])
    assert torch.equal(prefilled_in_a_batch, torch.cat(decoded_alone))


def test_an_adapter_applies_only_to_the_tokens_that_choose_it(olmo, tmp_path, backend):
    layer_name = "model.layers.1.mlp.up_proj"
    lora_a = torch.randn(4, TINY["hidden_size"]) / 4
    lora_b = torch.randn(TINY["intermediate_size"], 4) / 4
    tensors = {f"{layer_name}.lora_A.weight": lora_a, f"{layer_name}.lora_B.weight": lora_b}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 4}')
    adapters = LoraAdapters({"mine": tmp_path})
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(olmo, dtype="float32").requires_grad_(False)

    without_adapter = our_logits(olmo, backend, TOKEN_IDS, adapter_index=NO_ADAPTER, adapters=adapters)
    assert relative_error(without_adapter, hf_logits(hf_model)) < TOLERANCE

    hf_model.get_submodule(layer_name).weight += lora_b @ lora_a
    with_adapter = our_logits(olmo, backend, TOKEN_IDS, adapter_index=0, adapters=adapters)
    assert relative_error(with_adapter, hf_logits(hf_model)) < TOLERANCE


def test_quantize_applies_to_the_linear_layers(olmo, backend):
    quantized_logits = our_logits(olmo, backend, TOKEN_IDS, quantize="int8")
    assert TOLERANCE < relative_error(quantized_logits, transformers_logits(olmo, TOKEN_IDS)) < 0.1


def test_a_quantized_checkpoint_matches_its_dequantized_copy(olmo, tmp_path, backend):
    publish(olmo, tmp_path / "quantized", tmp_path / "dequantized", CONFIGS["gptq-act-order"])
    actual = our_logits(tmp_path / "quantized", backend, TOKEN_IDS)
    assert relative_error(actual, transformers_logits(tmp_path / "dequantized", TOKEN_IDS)) < 5e-3


def test_the_weight_count_the_kernel_self_check_and_random_weights_work(olmo, backend):
    config, loader = loader_for(olmo, backend)
    assert config.num_weights() == pytest.approx(loader.checkpoint.num_weights(), rel=0.02)
    check_kernels(config, loader)
    assert build_model(olmo, backend, random_weights=True).vocab_size == TINY["vocab_size"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "an encoder and a decoder"),
        ({"model_type": "vit"}, "no causal language model"),
        ({"model_type": "unheard_of"}, "knows it"),
        ({"model_type": "bloom"}, "ALiBi.*attention interface"),
        ({"model_type": "mamba"}, "recurrent or convolutional state"),
        ({"model_type": "llama4_text"}, "chunked attention"),
        ({"is_causal": False}, "not causal"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
)
def test_an_unsupported_model_is_refused_with_the_cause(olmo, tmp_path, backend, changes, message):
    folder = copy_with_config(olmo, tmp_path / "model", **changes)
    model_type = changes.get("model_type", "olmo2")
    with pytest.raises(FatalError, match=f"model_type {model_type} .*({message})"):
        build_model(folder, backend, random_weights=model_type != "olmo2")


def test_tensor_parallelism_is_refused(olmo, backend):
    config, loader = loader_for(olmo, backend)
    with pytest.raises(FatalError, match="--tensor-parallel"):
        config.build(replace(loader, parallel_group=SimpleNamespace(world_size=2)))


def test_a_deep_model_passes_the_eager_check_where_products_are_rounded(tmp_path):
    folder = save_tiny_model(tmp_path, "olmo2", num_hidden_layers=12, hidden_size=256, initializer_range=0.02)
    config, loader = loader_for(folder, CpuBackend(cpu(1)), quantize="int4")
    assert config.build(loader).vocab_size == TINY["vocab_size"]


@pytest.mark.parametrize("has_precise_inputs", [True, False])
def test_a_model_that_mixes_tokens_outside_attention_fails_the_eager_check(olmo, has_precise_inputs, monkeypatch):
    backend = CpuBackend(cpu(1), has_precise_inputs=has_precise_inputs)
    mlp_class = transformers.models.olmo2.modeling_olmo2.Olmo2MLP
    monkeypatch.setattr(mlp_class, "forward", lambda self, x: x.cumsum(1))
    with pytest.raises(FatalError, match="its logits differ"):
        our_logits(olmo, backend, TOKEN_IDS)


def test_remote_code_runs_only_when_trusted(olmo, tmp_path, backend, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    auto_map = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomModel"}

    # transformers knows this model type, so the model loads without running its remote code.
    known_type = copy_with_config(olmo, tmp_path / "known", auto_map=auto_map)
    (known_type / "custom.py").write_text("raise SystemExit")
    config, loader = loader_for(known_type, backend)
    plain_model = config.build(loader)

    custom_type = copy_with_config(olmo, tmp_path / "custom", model_type="custom", auto_map=auto_map)
    (custom_type / "custom.py").write_text(REMOTE_CODE)
    with pytest.raises(FatalError, match="--trust-remote-code"):
        read_model_config(ModelFiles(str(custom_type), None))
    custom_model = read_model_config(ModelFiles(str(custom_type), None), trust_remote_code=True).build(loader)
    hidden_states = torch.randn(3, TINY["hidden_size"])
    assert torch.equal(custom_model.logits(hidden_states), 2 * plain_model.logits(hidden_states))


def test_a_built_in_family_is_preferred_to_remote_code(olmo, tmp_path):
    auto_map = {"AutoModelForCausalLM": "custom.CustomModel"}
    folder = copy_with_config(olmo, tmp_path / "model", model_type="phi3", auto_map=auto_map)
    with capture_logs() as log_lines:
        config = read_model_config(ModelFiles(str(folder), None), trust_remote_code=True)
    assert type(config) is FAMILIES["phi3"]
    assert log_lines[0]["model_type"] == "phi3"
