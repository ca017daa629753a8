import json
import shutil

import pytest
import torch
import transformers

from tests.models import FAMILY_SETTINGS, cpu, loader_for, our_logits, save_tiny_model, transformers_logits
from tests.published import CONFIGS, publish
from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.models import FAMILIES

TOKENS = torch.randint(333, (300,), generator=torch.Generator().manual_seed(0)).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LONG_AND_SHORT = {"long_factor": [2.0 + each for each in range(12)], "short_factor": [1.5] * 12}
ROUND_SIZES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_attention_heads": 4}
ROUND_SIZES |= {"num_key_value_heads": 2, "head_dim": 32}


def edit_config(folder, **changes):
    config = {**json.loads((folder / "config.json").read_text()), **changes}
    (folder / "config.json").write_text(
        json.dumps({name: value for name, value in config.items() if value is not None})
    )


def assert_like_transformers(folder, expected=None, **options):
    expected = transformers_logits(folder, TOKENS) if expected is None else expected
    reference = our_logits(folder, ReferenceBackend(cpu(), torch.float32), TOKENS, **options)
    assert (reference - expected).abs().max() < 1e-3
    # The fp16 cache may tip a router's choice for a token here and there.
    assert (our_logits(folder, CpuBackend(cpu()), TOKENS, **options) - expected).abs().amax(1).quantile(0.95) < 3e-2


VARIANTS = {
    **{family: {"family": family, **settings} for family, settings in FAMILY_SETTINGS.items()},
    "tied": {"tie_word_embeddings": True, "dtype": torch.float16, "hidden_act": "gelu"},
    "biased-shards": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32, "shard_size": "100KB"},
    "ministral": {"family": "ministral", "sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_those_of_transformers(tmp_path, variant):
    save_tiny_model(tmp_path, **VARIANTS[variant])
    if variant == "ministral":
        edit_config(tmp_path, model_type="mistral")
    assert_like_transformers(tmp_path)


def test_every_family_has_its_test():
    assert FAMILY_SETTINGS.keys() == FAMILIES.keys()


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", **LLAMA3},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 8, "truncate": False},
        {"rope_type": "longrope", "original_max_position_embeddings": 64, **LONG_AND_SHORT},
        {"rope_type": "longrope", "original_max_position_embeddings": 300, "factor": 2.0, **LONG_AND_SHORT},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_is_that_of_transformers_for_a_sequence_of_the_longest_length(tiny_model, tmp_path, rope):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_config(folder, rope_parameters={"rope_theta": 500.0, **rope}, max_position_embeddings=128)
    assert_like_transformers(folder)


def test_flags_take_the_place_of_the_rope_in_the_config(tiny_model, tmp_path):
    flags = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
    edit_config(folder := shutil.copytree(tiny_model, tmp_path / "model"), rope_parameters={"rope_theta": 1e4, **flags})
    assert_like_transformers(tiny_model, transformers_logits(folder, TOKENS), rope_flags=flags)


def test_an_older_gemma_config_is_read_as_transformers_reads_it(tmp_path):
    ropes = {"rope_theta": 3000.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    save_tiny_model(tmp_path, "gemma3_text", sliding_window=20)
    edit_config(tmp_path, rope_parameters=None, layer_types=None, sliding_window_pattern=2, **ropes)
    assert_like_transformers(tmp_path)


@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "awq"), ("phi3", "gptq-act-order"), ("lfm2", "fp8-block")])
def test_a_published_quantization_gives_the_logits_of_its_values(tmp_path, family, kind):
    source = save_tiny_model(tmp_path / "source", family, **{**FAMILY_SETTINGS[family], **ROUND_SIZES})
    publish(source, tmp_path / "published", tmp_path / "twin", CONFIGS[kind])
    assert_like_transformers(tmp_path / "published", transformers_logits(tmp_path / "twin", TOKENS))


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": None, "rope_theta": 777.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_parameters": None, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": None, "rms_norm_eps": None, "hidden_act": None, "tie_word_embeddings": None},
        {"tie_word_embeddings": True},  # though the checkpoint has a head of its own
    ],
    ids=["old-linear-rope", "old-llama3-rope", "defaults", "wrongly-tied"],
)
def test_a_config_is_read_as_transformers_reads_it(tiny_model, tmp_path, changes):
    edit_config(folder := shutil.copytree(tiny_model, tmp_path / "model"), **changes)
    assert_like_transformers(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_are_those_of_transformers(family):
    given = {
        "vocab_size": 9,
        "hidden_size": 64,
        "intermediate_size": 9,
        "num_hidden_layers": 1,
        "num_attention_heads": 32,
    }
    given |= {"max_position_embeddings": 64}
    ours, theirs = FAMILIES[family].model_validate(given), transformers.AutoConfig.for_model(family, **given)
    derived = {"dtype", "intermediate_size", "layer_types", "rope_parameters", "activation_function"}
    for name in type(ours).model_fields.keys() - derived:
        if hasattr(theirs, name) and getattr(theirs, name) not in (None, []):
            assert getattr(ours, name) == getattr(theirs, name), name
    if rope := getattr(theirs, "rope_parameters", None):
        rope = rope.get("full_attention", rope)
        assert ours.rope_parameters.rope_theta == rope["rope_theta"]
        assert ours.rope_parameters.partial_rotary_factor == rope.get("partial_rotary_factor", 1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_parameters": 3}, "wrong type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 4}, "multiple"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 99}, r"has the shape \(100, 72\)"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tiny_model, tmp_path, changes, cause):
    edit_config(folder := shutil.copytree(tiny_model, tmp_path / "model"), **changes)
    with pytest.raises(FatalError, match=cause):
        our_logits(folder, ReferenceBackend(cpu(), torch.float32), [1, 2])


def test_a_cut_off_weight_file_is_named(tiny_model, tmp_path):
    weights = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(FatalError, match=r"cannot read .*model\.safetensors"):
        loader_for(weights.parent, None)
