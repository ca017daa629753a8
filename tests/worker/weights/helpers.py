"""Small checkpoints for the tests of `weights`, and the invariants of a `QuantizedWeight`."""

import torch
from safetensors.torch import save_file

from tests.published import CONFIGS, quantize
from tokenbus_worker.weights.checkpoint import SafetensorsCheckpoint
from tokenbus_worker.weights.quantization.weight import GROUP_SIZES


def seeded_randn(*shape):
    """The same values whenever the shape is the same."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


LM_HEAD = seeded_randn(3, 5).bfloat16()


def save_checkpoint(folder, tensors, quantization_config=None, dtype=None):
    """Save the tensors as a new file in `folder`, and open that file."""
    num_files = len(list(folder.iterdir()))
    path = folder / f"{num_files}.safetensors"
    save_file(tensors, path)
    return SafetensorsCheckpoint([path], dtype, quantization_config)


def save_quantized_checkpoint(folder, variant, weight, config_changes=None, tensor_changes=None):
    """A checkpoint with `weight` as the quantized layer "up_proj", and with an unquantized "lm_head".

    `variant` is a key of CONFIGS. `tensor_changes` replaces the layer's tensors by suffix, and a None removes one.
    """
    layer_tensors, _ = quantize(weight, CONFIGS[variant])
    layer_tensors |= tensor_changes or {}
    tensors = {f"up_proj.{suffix}": tensor for suffix, tensor in layer_tensors.items() if tensor is not None}
    tensors["lm_head.weight"] = LM_HEAD
    return save_checkpoint(folder, tensors, CONFIGS[variant] | (config_changes or {}))


def load_quantized(folder, variant, weight):
    """The `QuantizedWeight` that results from storing `weight` in a format and reading it back."""
    return save_quantized_checkpoint(folder, variant, weight).linear("up_proj", *weight.shape)


def assert_valid_layout(weight):
    assert weight.group_size in GROUP_SIZES
    assert weight.qweight.dtype == torch.uint8
    assert weight.qweight.shape[1] == weight.scales.shape[1] * weight.group_size
    if weight.quant_type in ("fp4", "fp8"):
        assert weight.scales.dtype == torch.float32
        assert weight.zeros is None
    else:
        assert weight.scales.dtype == torch.float16
        assert weight.zeros.dtype == torch.float16
    if weight.quant_type == "int4":
        assert weight.qweight.max() < 16
    if weight.input_perm is not None:
        assert weight.input_perm.dtype == torch.int32
        features = weight.input_perm[weight.input_perm >= 0]
        assert sorted(features.tolist()) == list(range(weight.in_features))
