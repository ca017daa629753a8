"""Reading config.json as transformers reads it, and refusing the settings that cannot be served."""

import pytest
import torch
import transformers

from tests.models import FAMILY_SETTINGS, cpu, our_logits, save_tiny_model
from tests.worker.models.helpers import LLAMA3_ROPE, assert_logits_match_transformers, copy_with_config, edit_config
from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.models import FAMILIES

REQUIRED_SETTINGS = {
    "vocab_size": 9,
    "hidden_size": 64,
    "intermediate_size": 9,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "max_position_embeddings": 64,
}
# tokenbus holds these settings in another form than transformers does, so their values cannot be compared.
NORMALIZED_SETTINGS = {
    "dtype",
    "intermediate_size",
    "layer_types",
    "no_rope_layers",
    "rope_parameters",
    "activation_function",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_match_transformers(family):
    config = FAMILIES[family].model_validate(REQUIRED_SETTINGS)
    hf_config = transformers.AutoConfig.for_model(family, **REQUIRED_SETTINGS)
    hf_config.allow_global_per_layer_attribute_access = True
    for name in type(config).model_fields.keys() - NORMALIZED_SETTINGS - config.ignored_settings:
        hf_default = getattr(hf_config, name, None)
        if hf_default not in (None, []):
            assert getattr(config, name) == hf_default, name

    if hf_rope := getattr(hf_config, "rope_parameters", None):
        hf_rope = hf_rope.get("full_attention", hf_rope)
        assert config.rope_parameters.rope_theta == hf_rope["rope_theta"]
        assert config.rope_parameters.partial_rotary_factor == hf_rope.get("partial_rotary_factor", 1)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": None, "rope_theta": 777.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_parameters": None, "rope_scaling": LLAMA3_ROPE},
        {"rope_parameters": None, "rms_norm_eps": None, "hidden_act": None, "tie_word_embeddings": None},
        {"tie_word_embeddings": True},
    ],
    ids=["legacy-linear-rope", "legacy-llama3-rope", "defaults", "tied-but-with-a-stored-lm-head"],
)
def test_a_llama_config_is_read_as_transformers_reads_it(tiny_model, tmp_path, changes):
    folder = copy_with_config(tiny_model, tmp_path / "model", **changes)
    assert_logits_match_transformers(folder)


def test_a_legacy_gemma_config_is_read_as_transformers_reads_it(tmp_path):
    save_tiny_model(tmp_path, "gemma3_text", sliding_window=20)
    edit_config(
        tmp_path,
        rope_parameters=None,
        layer_types=None,
        sliding_window_pattern=2,
        rope_theta=3000.0,
        rope_local_base_freq=50.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    assert_logits_match_transformers(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_parameters": 3}, "wrong type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5.0}, "swiglu_limit"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "glm4_moe", "n_group": 3}, "n_group"),
        ({"model_type": "granitemoehybrid", "mamba_n_heads": 9, "mamba_n_groups": 3}, "mamba_n_groups"),
        ({"model_type": "granitemoehybrid", "mamba_n_heads": 9, "time_step_limit": [0, 1]}, "time_step_limit"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"model_type": "gemma4_text", "per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 4}, "multiple"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 99}, r"has the shape \(100, 72\)"),
    ],
)
def test_an_unsupported_config_is_refused_with_the_cause(tiny_model, tmp_path, changes, message):
    folder = copy_with_config(tiny_model, tmp_path / "model", **changes)
    with pytest.raises(FatalError, match=message):
        our_logits(folder, ReferenceBackend(cpu(), torch.float32), [1, 2])


def test_gemma_4_s_global_heads_are_read_from_the_settings_that_published_models_have(tmp_path):
    save_tiny_model(tmp_path, "gemma4_text", **FAMILY_SETTINGS["gemma4_text"])
    edit_config(tmp_path, per_layer_config=None, global_head_dim=40, num_global_key_value_heads=1)
    assert_logits_match_transformers(tmp_path)
