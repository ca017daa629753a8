"""The logits of the built-in families, compared with those of transformers."""

import pytest
import torch
import transformers

from tests.models import (
    EXPERT_PARAMETERS,
    FAMILY_SETTINGS,
    TINY,
    cpu,
    exact_cpu_backend,
    loader_for,
    logits_of,
    our_logits,
    save_adapter,
    save_tiny_model,
    transformers_logits,
)
from tests.published import CONFIGS, publish, publish_mxfp4_experts
from tests.worker.models.helpers import TOKEN_IDS, assert_logits_match_transformers, edit_config
from tests.worker.workers import start_new_worker
from tokenbus_worker.backends.batch import NO_ADAPTER
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.models import FAMILIES
from tokenbus_worker.models.moe import MoeConfig
from tokenbus_worker.weights.lora import LoraAdapters

SIZES_WITH_WHOLE_GROUPS = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}


def test_every_family_has_test_settings():
    assert FAMILY_SETTINGS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("family", FAMILY_SETTINGS)
def test_logits_match_transformers(tmp_path, family):
    save_tiny_model(tmp_path, family, **FAMILY_SETTINGS[family])
    assert_logits_match_transformers(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True, "dtype": torch.float16, "hidden_act": "gelu"},
        {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32, "shard_size": "100KB"},
    ],
    ids=["tied-embeddings", "biases-and-several-files"],
)
def test_llama_variants_match_transformers(tmp_path, settings):
    save_tiny_model(tmp_path, "llama", **settings)
    assert_logits_match_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1}),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "enable_moe_block": False, "attention_k_eq_v": False}),
        ("glm4_moe", {"use_qk_norm": False, "norm_topk_prob": False}),
        ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}),
    ],
)
def test_a_family_matches_transformers_with_its_options_turned_off(tmp_path, family, settings):
    save_tiny_model(tmp_path, family, **FAMILY_SETTINGS[family] | settings)
    assert_logits_match_transformers(tmp_path)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "granitemoehybrid"])
def test_an_adapter_matches_peft_for_its_own_tokens_alone(tmp_path, family):
    folder = save_tiny_model(tmp_path / "model", family, **FAMILY_SETTINGS[family])
    targets = r".*(self_attn\.\w+_proj\w*|per_layer_input_gate|mamba\.in_proj|shared_mlp\.\w+_linear)"
    save_adapter(tmp_path / "other", folder, seed=1, target_modules=targets, r=3)
    tuned = save_adapter(tmp_path / "tuned", folder, target_modules=targets)
    token_ids = TOKEN_IDS[:40]
    config, loader = loader_for(
        folder, exact_cpu_backend(), adapters=LoraAdapters({name: tmp_path / name for name in ("other", "tuned")})
    )
    model = config.build(loader)
    loader.adapters.check_all_used(loader.checkpoint)
    expected = {1: tuned(torch.tensor([token_ids])).logits[0], NO_ADAPTER: transformers_logits(folder, token_ids)}
    for adapter_index, logits in expected.items():
        assert (logits_of(model, token_ids, adapter_index) - logits).abs().amax(1).quantile(0.9) < 3e-2


def interpreted_triton_backend():
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is on only where there is no GPU")
    return pytest.importorskip("tokenbus_worker.backends.triton").TritonBackend(cpu(), torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILY_SETTINGS)
def test_every_backend_matches_peft_with_an_adapter_on_every_layer(tmp_path, family):
    folder = save_tiny_model(tmp_path / "model", family, **FAMILY_SETTINGS[family])
    parameters = EXPERT_PARAMETERS if issubclass(FAMILIES[family], MoeConfig) else None
    tuned = save_adapter(tmp_path / "tuned", folder, target_modules="all-linear", target_parameters=parameters)
    token_ids = TOKEN_IDS[:6]  # The interpreter is slow.
    expected = tuned(torch.tensor([token_ids])).logits[0]
    assert (expected - transformers_logits(folder, token_ids)).abs().max() > 0.1

    for backend in (ReferenceBackend(cpu(), torch.float32), exact_cpu_backend(), interpreted_triton_backend()):
        config, loader = loader_for(folder, backend, adapters=LoraAdapters({"tuned": tmp_path / "tuned"}))
        model = config.build(loader)
        loader.adapters.check_all_used(loader.checkpoint)
        assert (logits_of(model, token_ids, adapter_index=0) - expected).abs().max() < 3e-2, backend.name


def test_gpt_oss_in_mxfp4_matches_transformers_dequantized_experts(tmp_path):
    source = save_tiny_model(tmp_path / "source", "gpt_oss", **FAMILY_SETTINGS["gpt_oss"] | SIZES_WITH_WHOLE_GROUPS)
    publish_mxfp4_experts(source, tmp_path / "quantized", tmp_path / "dequantized")
    assert_logits_match_transformers(tmp_path / "quantized", transformers_folder=tmp_path / "dequantized")
    assert start_new_worker(tmp_path / "quantized").capacity.num_blocks > 0


def test_model_optimizer_s_own_config_file_is_read(tmp_path):
    source = save_tiny_model(tmp_path / "source", **SIZES_WITH_WHOLE_GROUPS)
    folder = tmp_path / "quantized"
    publish(source, folder, tmp_path / "dequantized", CONFIGS["modelopt-fp8"])
    edit_config(folder, quantization_config=None)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert_logits_match_transformers(folder, transformers_folder=tmp_path / "dequantized")


def test_qwen3_vl_s_text_model_runs_as_qwen3(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "deepstack_visual_indexes": []}
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 4, 4], "mrope_interleaved": True}
    config = transformers.Qwen3VLConfig(text_config=TINY | {"rope_parameters": rope}, vision_config=vision)
    model = transformers.Qwen3VLForConditionalGeneration(config).requires_grad_(False)
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([TOKEN_IDS])).logits[0]
    assert (our_logits(tmp_path, exact_cpu_backend(), TOKEN_IDS) - expected).abs().max() < 3e-2


def test_a_mistral_with_layer_types_runs_as_a_ministral(tmp_path):
    save_tiny_model(tmp_path, "ministral", sliding_window=9, layer_types=["full_attention", "sliding_attention"])
    edit_config(tmp_path, model_type="mistral")
    assert_logits_match_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("qwen3_moe", "awq"),
        ("phi3", "gptq-act-order"),
        ("lfm2", "fp8-block"),
        ("deepseek_v3", "fp8-block"),
        ("glm4_moe", "modelopt-nvfp4"),
    ],
)
def test_a_quantized_checkpoint_matches_its_dequantized_copy(tmp_path, family, variant):
    settings = FAMILY_SETTINGS[family] | ({} if family == "deepseek_v3" else SIZES_WITH_WHOLE_GROUPS)
    source = save_tiny_model(tmp_path / "source", family, **settings)
    publish(source, tmp_path / "quantized", tmp_path / "dequantized", CONFIGS[variant])
    assert_logits_match_transformers(tmp_path / "quantized", transformers_folder=tmp_path / "dequantized")
