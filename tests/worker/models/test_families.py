"""The logits of the built-in families, compared with those of transformers."""

import pytest
import torch

from tests.models import FAMILY_SETTINGS, save_tiny_model
from tests.published import CONFIGS, publish
from tests.worker.models.helpers import assert_logits_match_transformers, edit_config
from tokenbus_worker.models import FAMILIES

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


def test_a_mistral_with_layer_types_runs_as_a_ministral(tmp_path):
    save_tiny_model(tmp_path, "ministral", sliding_window=9, layer_types=["full_attention", "sliding_attention"])
    edit_config(tmp_path, model_type="mistral")
    assert_logits_match_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "variant"), [("qwen3_moe", "awq"), ("phi3", "gptq-act-order"), ("lfm2", "fp8-block")]
)
def test_a_quantized_checkpoint_matches_its_dequantized_copy(tmp_path, family, variant):
    settings = FAMILY_SETTINGS[family] | SIZES_WITH_WHOLE_GROUPS
    source = save_tiny_model(tmp_path / "source", family, **settings)
    publish(source, tmp_path / "quantized", tmp_path / "dequantized", CONFIGS[variant])
    assert_logits_match_transformers(tmp_path / "quantized", transformers_folder=tmp_path / "dequantized")
