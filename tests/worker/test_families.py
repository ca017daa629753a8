import json
import shutil

import pytest
import torch
import transformers

from tests.models import cpu, loader_for, our_logits, save_tiny_model, transformers_logits
from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.models import FAMILIES

TOKENS = torch.randint(333, (300,), generator=torch.Generator().manual_seed(0)).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def edit_config(folder, **changes):
    config = {**json.loads((folder / "config.json").read_text()), **changes}
    (folder / "config.json").write_text(
        json.dumps({name: value for name, value in config.items() if value is not None})
    )


def assert_like_transformers(folder):
    expected = transformers_logits(folder, TOKENS)
    for backend, tolerance in ((ReferenceBackend(cpu(), torch.float32), 2e-4), (CpuBackend(cpu()), 3e-2)):
        assert (our_logits(folder, backend, TOKENS) - expected).abs().max() < tolerance


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True, "dtype": torch.float16},
        {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32, "shard_size": "100KB"},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA3}},
        {"family": "qwen3", "num_key_value_heads": 1},
    ],
    ids=["plain", "tied", "biased-shards", "llama3-rope", "qwen3"],
)
def test_logits_are_those_of_transformers(tmp_path, settings):
    assert_like_transformers(save_tiny_model(tmp_path, **settings))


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
    ours, theirs = FAMILIES[family].model_validate(given), transformers.AutoConfig.for_model(family, **given)
    for name in (
        "num_key_value_heads",
        "head_dim",
        "hidden_act",
        "rms_norm_eps",
        "attention_bias",
        "tie_word_embeddings",
    ):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.rope_parameters.rope_theta == theirs.rope_parameters["rope_theta"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "t5"}, "model_type t5"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "qwen3", "use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 4}, "multiple"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 99}, r"has the shape \(100, 72\)"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tiny_model, tmp_path, changes, cause):
    edit_config(folder := shutil.copytree(tiny_model, tmp_path / "model"), **changes)
    with pytest.raises(FatalError, match=cause):
        our_logits(folder, ReferenceBackend(cpu(), torch.float32), [1])


def test_a_cut_off_weight_file_is_named(tiny_model, tmp_path):
    weights = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(FatalError, match=r"cannot read .*model\.safetensors"):
        loader_for(weights.parent, None)
