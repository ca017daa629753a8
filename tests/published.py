"""Writes quantized checkpoints in the formats that quantization tools publish, with none of the worker's code."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

FP8_MAX = 448
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_PACK_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
PER_CHANNEL = -1  # The group_size that makes a whole row one group.


def compressed_config(compression_format, **scheme):
    group = {"targets": ["Linear"], "weights": scheme}
    return {"quant_method": "compressed-tensors", "format": compression_format, "config_groups": {"group_0": group}}


def compressed_int_config(bits, **scheme):
    return compressed_config("pack-quantized", type="int", num_bits=bits, **scheme)


def compressed_fp8_config(**scheme):
    return compressed_config("float-quantized", type="float", num_bits=8, **scheme)


# A quantization_config for every variant of every format.
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    "gptq-act-order": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True},
    "gptq-8": {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": False},
    "gptq-v2": {"quant_method": "gptq", "bits": 4, "group_size": 24, "sym": False, "checkpoint_format": "gptq_v2"},
    "gptq-v2-8": {"quant_method": "gptq", "bits": 8, "group_size": 64, "sym": True, "format": "gptq_v2"},
    "fp8": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8-block": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 64]},
    "fbgemm": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
    "compressed-fp8-tensor": compressed_fp8_config(strategy="tensor"),
    "compressed-fp8-channel": compressed_fp8_config(strategy="channel"),
    "compressed-fp8-block": compressed_fp8_config(strategy="block", block_structure=[32, 32]),
    "compressed-int4": compressed_int_config(4, strategy="group", group_size=32, symmetric=False),
    "compressed-int4-act-order": compressed_int_config(4, strategy="group", group_size=16, actorder="group"),
    "compressed-int8": compressed_int_config(8, strategy="channel"),
    "compressed-w8a8": compressed_config("int-quantized", type="int", num_bits=8, strategy="channel"),
    "compressed-w8a8-zeros": compressed_config(
        "int-quantized", num_bits=8, type="int", strategy="channel", symmetric=False
    ),
    "compressed-nvfp4": compressed_config(
        "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
    ),
    "modelopt-fp8": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "modelopt-nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def in_features_for(variant):
    """A size that ends inside a group, in the formats that allow it."""
    return 176 if "nvfp4" in variant else 168


def publish(source: Path, quantized_folder: Path, dequantized_folder: Path, quantization_config: dict):
    """Copy a saved model twice: with its projections quantized, and with the same values in fp32."""
    quantized = {}
    dequantized = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        layer_name = name.removesuffix(".weight")
        if tensor.ndim == 2 and layer_name.endswith("_proj"):
            layer_tensors, dequantized[name] = quantize(tensor, quantization_config)
            quantized |= {f"{layer_name}.{suffix}": value for suffix, value in layer_tensors.items()}
        else:
            quantized[name] = tensor
            dequantized[name] = tensor.float()
    _copy_with_weights(source, quantized_folder, quantized, quantization_config)
    _copy_with_weights(source, dequantized_folder, dequantized)


def publish_mxfp4_experts(source: Path, quantized_folder: Path, dequantized_folder: Path):
    """Copy a saved gpt-oss twice: with random MXFP4 experts, and with what transformers dequantizes them to."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    quantized = load_file(source / "model.safetensors")
    dequantized = dict(quantized)
    for name in [name for name in quantized if name.endswith("_proj")]:
        num_experts, in_features, out_features = quantized.pop(name).shape
        grid = (num_experts, out_features, in_features // 32)
        blocks = quantized[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        scales = quantized[f"{name}_scales"] = torch.randint(121, 124, grid, dtype=torch.uint8)
        dequantized[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    _copy_with_weights(source, quantized_folder, quantized, {"quant_method": "mxfp4"})
    _copy_with_weights(source, dequantized_folder, dequantized)


def quantize(weight, quantization_config):
    """Returns a layer's stored tensors by suffix, and the dequantized weight that they stand for."""
    writers = {
        "awq": _write_awq,
        "gptq": _write_gptq,
        "fp8": _write_fp8,
        "fbgemm_fp8": _write_fbgemm_fp8,
        "compressed-tensors": _write_compressed_tensors,
        "modelopt": _write_modelopt,
    }
    write = writers[quantization_config["quant_method"]]
    tensors, dequantized = write(weight.float(), quantization_config)
    return {suffix: tensor.contiguous() for suffix, tensor in tensors.items()}, dequantized.contiguous()


def _copy_with_weights(source, target, tensors, quantization_config=None):
    shutil.copytree(source, target, dirs_exist_ok=True)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    if quantization_config:
        config = json.loads((source / "config.json").read_text())
        (target / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


@dataclass(frozen=True)
class _IntWeight:
    qweight: Tensor  # [out_features, in_features], unpacked
    scales: Tensor  # [out_features, num_groups]
    zeros: Tensor  # [out_features, num_groups], unpacked
    g_idx: Tensor  # [in_features]
    dequantized: Tensor


@dataclass(frozen=True)
class _Fp8Weight:
    qweight: Tensor  # [out_features, in_features]
    scales: Tensor  # [num_row_blocks, num_column_blocks]
    dequantized: Tensor


def _quantize_int(weight, *, bits, group_size, symmetric, act_order=False):
    in_features = weight.shape[1]
    max_code = 2**bits - 1
    if group_size == PER_CHANNEL:
        group_size = in_features
    g_idx = torch.arange(in_features) // group_size
    if act_order:
        # Layers that share an input have the same order in a real checkpoint, so the seed is the input's size.
        generator = torch.Generator().manual_seed(in_features)
        g_idx = g_idx[torch.randperm(in_features, generator=generator)]

    groups = [weight[:, g_idx == group_id] for group_id in range(g_idx.max() + 1)]
    minimum = torch.stack([group.amin(1) for group in groups], dim=1).clamp(max=0)
    maximum = torch.stack([group.amax(1) for group in groups], dim=1).clamp(min=0)
    value_range = 2 * maximum.maximum(-minimum) if symmetric else maximum - minimum
    scales = (value_range / max_code).half().clamp(min=1e-7)
    zeros = torch.full_like(minimum, 2 ** (bits - 1)) if symmetric else (-minimum / scales).round().clamp(0, max_code)
    qweight = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, max_code)
    dequantized = (qweight - zeros[:, g_idx]) * scales[:, g_idx]
    return _IntWeight(qweight=qweight, scales=scales, zeros=zeros, g_idx=g_idx.int(), dequantized=dequantized)


def _quantize_fp8(weight, block_shape):
    block_rows, block_columns = block_shape
    num_row_blocks = math.ceil(weight.shape[0] / block_rows)
    num_column_blocks = math.ceil(weight.shape[1] / block_columns)
    qweight = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
    scales = torch.empty(num_row_blocks, num_column_blocks)
    dequantized = torch.empty_like(weight)
    for i in range(num_row_blocks):
        rows = slice(i * block_rows, (i + 1) * block_rows)
        for j in range(num_column_blocks):
            columns = slice(j * block_columns, (j + 1) * block_columns)
            scales[i, j] = weight[rows, columns].abs().max().clamp(min=1e-12) / FP8_MAX
            qweight[rows, columns] = weight[rows, columns] / scales[i, j]
            dequantized[rows, columns] = qweight[rows, columns].float() * scales[i, j]
    return _Fp8Weight(qweight=qweight, scales=scales, dequantized=dequantized)


def _quantize_nvfp4(weight):
    """Returns the packed codes, the groups' scales in fp8, the global scale, and the dequantized weight."""
    groups = weight.unflatten(1, (-1, 16))
    global_scale = 2 ** (weight.abs().max() / (6 * FP8_MAX)).log2().ceil()  # A power of two has an exact inverse.
    group_scales = (groups.abs().amax(2) / (6 * global_scale)).to(torch.float8_e4m3fn)
    levels = E2M1_VALUES * (group_scales.float() * global_scale)[..., None]
    codes = (groups[..., None] - levels[:, :, None]).abs().argmin(3)
    dequantized = levels.gather(2, codes).flatten(1)
    codes = codes.flatten(1).byte()
    return codes[:, 0::2] + 16 * codes[:, 1::2], group_scales, global_scale, dequantized


def _pack(values, bits, order=None):
    """Pack every row into int32 words. `order` lists which of a word's values go in its fields, lowest first."""
    pack_factor = 32 // bits
    num_words = math.ceil(values.shape[1] / pack_factor)
    words = torch.zeros(len(values), num_words, dtype=torch.int64)
    for field, offset in enumerate(order or range(pack_factor)):
        field_values = values[:, offset::pack_factor].long()
        words[:, : field_values.shape[1]] += field_values * 2 ** (bits * field)
    return words.int()


def _write_awq(weight, config):
    quantized = _quantize_int(weight, bits=4, group_size=config["group_size"], symmetric=False)
    tensors = {
        "qweight": _pack(quantized.qweight.T, bits=4, order=AWQ_PACK_ORDER),
        "qzeros": _pack(quantized.zeros.T, bits=4, order=AWQ_PACK_ORDER),
        "scales": quantized.scales.T,
    }
    return tensors, quantized.dequantized


def _write_gptq(weight, config):
    bits = config["bits"]
    quantized = _quantize_int(
        weight, bits=bits, group_size=config["group_size"], symmetric=config["sym"], act_order=config.get("desc_act")
    )
    is_v2 = "gptq_v2" in config.values()
    stored_zeros = quantized.zeros if is_v2 else quantized.zeros - 1
    tensors = {
        "qweight": _pack(quantized.qweight, bits).T,
        "qzeros": _pack(stored_zeros.T, bits),
        "scales": quantized.scales.T,
        "g_idx": quantized.g_idx,
    }
    return tensors, quantized.dequantized


def _write_fp8(weight, config):
    quantized = _quantize_fp8(weight, config.get("weight_block_size", weight.shape))
    tensors = {"weight": quantized.qweight}
    if "weight_block_size" in config:
        tensors["weight_scale_inv"] = quantized.scales
    else:
        tensors["weight_scale"] = quantized.scales[0, 0]
        tensors["input_scale"] = torch.tensor(0.5)
    return tensors, quantized.dequantized


def _write_fbgemm_fp8(weight, config):
    quantized = _quantize_fp8(weight, block_shape=(1, weight.shape[1]))
    return {"weight": quantized.qweight, "weight_scale": quantized.scales}, quantized.dequantized


def _write_modelopt(weight, config):
    if config["quant_algo"] == "FP8":
        return _write_fp8(weight, config)
    packed, group_scales, global_scale, dequantized = _quantize_nvfp4(weight)
    return {"weight": packed, "weight_scale": group_scales, "weight_scale_2": global_scale}, dequantized


def _write_compressed_w8a8(weight, scheme):
    symmetric = scheme.get("symmetric", True)
    quantized = _quantize_int(weight, bits=8, group_size=PER_CHANNEL, symmetric=symmetric)
    tensors = {"weight": (quantized.qweight - 128).char(), "weight_scale": quantized.scales}
    if not symmetric:
        tensors["weight_zero_point"] = (quantized.zeros - 128).char()
    return tensors, quantized.dequantized


def _write_compressed_tensors(weight, config):
    scheme = config["config_groups"]["group_0"]["weights"]
    if config["format"] == "int-quantized":
        return _write_compressed_w8a8(weight, scheme)
    if config["format"] == "nvfp4-pack-quantized":
        packed, group_scales, global_scale, dequantized = _quantize_nvfp4(weight)
        return {
            "weight_packed": packed,
            "weight_scale": group_scales,
            "weight_global_scale": 1 / global_scale[None],
        }, dequantized
    if scheme["type"] == "float":
        return _write_compressed_fp8(weight, scheme)
    return _write_compressed_int(weight, scheme)


def _write_compressed_fp8(weight, scheme):
    block_shapes = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": scheme.get("block_structure")}
    quantized = _quantize_fp8(weight, block_shapes[scheme["strategy"]])
    scales = quantized.scales[0] if scheme["strategy"] == "tensor" else quantized.scales
    return {"weight": quantized.qweight, "weight_scale": scales}, quantized.dequantized


def _write_compressed_int(weight, scheme):
    bits = scheme["num_bits"]
    group_size = scheme.get("group_size", PER_CHANNEL)
    symmetric = scheme.get("symmetric", True)
    act_order = "actorder" in scheme
    quantized = _quantize_int(weight, bits=bits, group_size=group_size, symmetric=symmetric, act_order=act_order)
    tensors = {
        "weight_packed": _pack(quantized.qweight, bits),
        "weight_scale": quantized.scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = _pack(quantized.zeros.T, bits).T
    if act_order:
        tensors["weight_g_idx"] = quantized.g_idx
    return tensors, quantized.dequantized
