"""`--load-format random` follows a quantization_config."""

import pytest
import torch

from tokenbus_worker.weights.checkpoint import RandomCheckpoint
from tokenbus_worker.weights.quantization.weight import QuantizedWeight
from tokenbus_worker.weights.sharding import select_columns

LAYER = "model.layers.0.mlp.down_proj"
# A config, its type, and the number of distinct scales in a matrix of 256 by 512, where chance cannot repeat one.
CONFIGS = {
    "fp8 by tensor": ({"quant_method": "fp8"}, "fp8", 1),
    "fp8 by channel": ({"quant_method": "fbgemm_fp8"}, "fp8", 256),
    "fp8 by block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8", 8),
    "mxfp4": ({"quant_method": "mxfp4"}, "fp4", None),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "fp4", None),
    "awq": ({"quant_method": "awq"}, "int4", None),
    "gptq": ({"quant_method": "gptq", "bits": 8, "desc_act": True}, "int8", None),
}


def linear(config, name=LAYER, device="cpu"):
    return RandomCheckpoint(torch.bfloat16, torch.device(device), config).linear(name, 256, 512)


@pytest.mark.parametrize("name", CONFIGS)
def test_weights_have_the_type_and_the_scales_of_the_config(name):
    config, quant_type, num_scales = CONFIGS[name]
    weight = linear(config)
    assert weight.quant_type == quant_type
    assert weight.has_channel_scales == (name in ("fp8 by tensor", "fp8 by channel"))
    assert (weight.input_perm is not None) == (name == "gptq")
    assert (weight.scales.dtype == torch.float8_e8m0fnu) == (name == "mxfp4")
    if num_scales:
        assert len(weight.scales.unique()) == num_scales
    values = weight.dequantize()
    assert 0.4 < values.std() * 512**0.5 < 1.6
    assert torch.equal(values, linear(config).dequantize())


@pytest.mark.parametrize("name", ["fp8 by channel", "fp8 by block", "mxfp4", "awq"])
def test_weights_are_made_and_sharded_without_reading_the_device(name):
    weight = linear(CONFIGS[name][0], device="meta")
    shard = select_columns(weight, range(256, 512))
    assert shard.qweight.is_meta
    assert shard.shape == (256, 256)
    assert shard.has_channel_scales == weight.has_channel_scales


@pytest.mark.parametrize(
    "setting",
    [
        {"modules_to_not_convert": ["model.layers.*.self_attn"]},
        {"modules_to_not_convert": ["q_proj"]},
        {"ignore": ["re:.*self_attn"]},
        {"ignore": ["model.language_model.layers.1.self_attn*"]},
        {"dynamic": {"-:.*attn.*": {}}},
    ],
    ids=str,
)
def test_listed_layers_and_embeddings_and_routers_stay_unquantized(setting):
    config = {"quant_method": "gptq", "bits": 4, **setting}
    for name in ("model.layers.1.self_attn.q_proj", "model.embed_tokens", "lm_head", "model.layers.1.mlp.gate"):
        assert linear(config, name).dtype == torch.bfloat16
    assert isinstance(linear(config, "model.layers.1.mlp.experts.0.gate_proj"), QuantizedWeight)
