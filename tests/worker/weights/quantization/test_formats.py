"""The formats of quantized checkpoints, compared with the independent writers in `tests.published`."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.published import (
    CONFIGS,
    compressed_config,
    compressed_fp8_config,
    compressed_int_config,
    in_features_for,
    publish,
    quantize,
)
from tests.worker.weights.helpers import assert_valid_layout, load_quantized, save_quantized_checkpoint, seeded_randn
from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.checkpoint import SafetensorsCheckpoint
from tokenbus_worker.weights.quantization.formats import choose_format


@pytest.mark.parametrize("variant", CONFIGS)
def test_a_quantized_layer_is_read_exactly(tmp_path, variant):
    original = seeded_randn(40, in_features_for(variant))
    original[3] = original[3].abs()  # This row's zeros are 0, which GPTQ stores as -1.
    _, expected = quantize(original, CONFIGS[variant])
    assert (expected - original).norm() < 0.15 * original.norm()

    weight = load_quantized(tmp_path, variant, original)
    assert_valid_layout(weight)
    assert torch.equal(weight.dequantize(), expected)


def test_a_published_model_has_the_values_of_its_dequantized_copy(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_text("{}")
    tensors = {"up_proj.weight": seeded_randn(8, 64), "lm_head.weight": seeded_randn(3, 5)}
    save_file(tensors, source / "model.safetensors")
    publish(source, tmp_path / "quantized", tmp_path / "dequantized", CONFIGS["awq"])

    config = json.loads((tmp_path / "quantized/config.json").read_text())
    quantized = SafetensorsCheckpoint([tmp_path / "quantized/model.safetensors"], None, config["quantization_config"])
    dequantized = SafetensorsCheckpoint([tmp_path / "dequantized/model.safetensors"], None)
    assert torch.equal(quantized.linear("up_proj", 8, 64).dequantize(), dequantized.linear("up_proj", 8, 64))


@pytest.mark.parametrize(
    ("quantization_config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        (CONFIGS["awq"] | {"version": "gemv"}, "version"),
        (CONFIGS["awq"] | {"bits": 8}, "bits"),
        (CONFIGS["awq"] | {"zero_point": False}, "zero_point"),
        (CONFIGS["gptq"] | {"bits": 3}, "bits"),
        (CONFIGS["gptq"] | {"group_size": 0}, "group_size"),
        (CONFIGS["gptq"] | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (CONFIGS["gptq-v2"] | {"format": "gptq"}, "disagree"),
        (CONFIGS["gptq"] | {"dynamic": {"+:.*up": {"bits": 8}}}, "dynamic"),
        (CONFIGS["fp8"] | {"fmt": "e5m2"}, "fmt"),
        (CONFIGS["compressed-int4"] | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (CONFIGS["compressed-int4"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed_config("nvfp4-pack-quantized", strategy="channel"), "format"),
        (compressed_config("naive-quantized", strategy="channel", num_bits=4), "format"),
        (compressed_config("nvfp4-pack-quantized", type="float", num_bits=4, strategy="channel"), "tensor_group"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo"),
        (compressed_fp8_config(strategy="block"), "block_structure"),
        (compressed_int_config(2, strategy="channel"), "num_bits"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(quantization_config, message):
    with pytest.raises(FatalError, match=message):
        choose_format(quantization_config)


@pytest.mark.parametrize(
    "quantization_config",
    [
        CONFIGS["gptq"] | {"dynamic": {"-:.*gate": {}}, "is_marlin_format": False, "damp_percent": 0.1},
        CONFIGS["compressed-int4"] | {"transform_config": {}, "sparsity_config": {}, "ignore": ["lm_head"]},
    ],
)
def test_settings_without_effect_are_accepted(quantization_config):
    assert choose_format(quantization_config).quant_type == "int4"


@pytest.mark.parametrize(
    ("variant", "config_changes", "tensor_changes", "message"),
    [
        ("awq", {"group_size": 64}, {}, "up_proj.qzeros has the shape"),
        ("awq", {}, {"scales": torch.full((2, 8), 1e6)}, "fp16"),
        ("awq", {}, {"act.scales": torch.ones(8)}, "up_proj.act.scales"),
        ("gptq-act-order", {}, {"g_idx": None}, "lack up_proj.g_idx"),
        ("gptq", {}, {"g_idx": torch.full((64,), 2)}, "g_idx names groups"),
        ("fp8", {}, {"weight_scale": None}, "lack up_proj.weight_scale"),
        ("fp8", {}, {"weight": torch.zeros(8, 64, dtype=torch.float8_e5m2)}, "e5m2"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tmp_path, variant, config_changes, tensor_changes, message):
    weight = seeded_randn(8, 64)
    with pytest.raises(FatalError, match=message):
        save_quantized_checkpoint(tmp_path, variant, weight, config_changes, tensor_changes).linear("up_proj", 8, 64)
