"""Writes quantized checkpoints as their makers publish them, with none of the worker's code."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def compressed(layout, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


def packed(bits, **weights):
    return compressed("pack-quantized", type="int", num_bits=bits, **weights)


def floats(**weights):
    return compressed("float-quantized", type="float", num_bits=8, **weights)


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
    "compressed-fp8-tensor": floats(strategy="tensor"),
    "compressed-fp8-channel": floats(strategy="channel"),
    "compressed-fp8-block": floats(strategy="block", block_structure=[32, 32]),
    "compressed-int4": packed(4, strategy="group", group_size=32, symmetric=False),
    "compressed-int4-act-order": packed(4, strategy="group", group_size=16, actorder="group"),
    "compressed-int8": packed(8, strategy="channel"),
}


def publish(source: Path, target: Path, twin: Path, config: dict, chosen=lambda layer: layer.endswith("_proj")):
    """Copies a saved model twice: quantized to `target`, and with the same values in fp32 to `twin`."""
    stored, plain = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        layer = name.removesuffix(".weight")
        if tensor.ndim == 2 and chosen(layer):
            parts, plain[name] = quantize(tensor, config)
            stored |= {f"{layer}.{part}": value for part, value in parts.items()}
        else:
            stored[name], plain[name] = tensor, tensor.float()
    for folder, tensors in ((target, stored), (twin, plain)):
        shutil.copytree(source, folder, dirs_exist_ok=True)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))


def quantize(weight, config):
    """A layer's stored tensors by their last names, and the matrix that they stand for."""
    writers = {"awq": _awq, "gptq": _gptq, "fp8": _fp8, "fbgemm_fp8": _fbgemm, "compressed-tensors": _compressed}
    parts, dense = writers[config["quant_method"]](weight.float(), config)
    return {part: value.contiguous() for part, value in parts.items()}, dense.contiguous()


def _pack(codes, bits, order=None):
    """Along each row. `order` says which of a word's codes goes in each of its fields."""
    order = order or range(32 // bits)
    words = torch.zeros(len(codes), -(-codes.shape[1] // len(order)), dtype=torch.int64)
    for field, index in enumerate(order):
        column = codes[:, index :: len(order)].long()
        words[:, : column.shape[1]] += column * 2 ** (bits * field)
    return words.int()


def _round(weight, bits, size, symmetric, shuffled=False):
    inputs, top = weight.shape[1], 2**bits - 1
    owners = torch.arange(inputs) // (size if size > 0 else inputs)
    if shuffled:  # alike for all layers of one width, as it is for those that share an input
        owners = owners[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    groups = [weight[:, owners == group] for group in range(owners.max() + 1)]
    low = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    high = torch.stack([group.amax(1) for group in groups], 1).clamp(min=0)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).half().clamp(min=1e-7)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = (weight / scales[:, owners] + zeros[:, owners]).round().clamp(0, top)
    return codes, scales, zeros, owners.int(), (codes - zeros[:, owners]) * scales[:, owners]


def _awq(weight, config):
    codes, scales, zeros, _, dense = _round(weight, 4, config["group_size"], False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _pack(codes.T, 4, order), "qzeros": _pack(zeros.T, 4, order), "scales": scales.T}, dense


def _gptq(weight, config):
    bits = config["bits"]
    codes, scales, zeros, owners, dense = _round(
        weight, bits, config["group_size"], config["sym"], config.get("desc_act")
    )
    zeros -= int("gptq_v2" not in config.values())
    return {"qweight": _pack(codes, bits).T, "qzeros": _pack(zeros.T, bits), "scales": scales.T, "g_idx": owners}, dense


def _blocks(weight, rows, columns):
    codes, dense = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(-(-len(weight) // rows), -(-weight.shape[1] // columns))
    for i in range(len(scales)):
        for j in range(scales.shape[1]):
            block = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
            scales[i, j] = weight[block].abs().max().clamp(min=1e-12) / 448
            codes[block] = weight[block] / scales[i, j]
            dense[block] = codes[block].float() * scales[i, j]
    return codes, scales, dense


def _fp8(weight, config):
    codes, scales, dense = _blocks(weight, *config.get("weight_block_size", weight.shape))
    if "weight_block_size" in config:
        return {"weight": codes, "weight_scale_inv": scales}, dense
    return {"weight": codes, "weight_scale": scales[0, 0], "input_scale": torch.tensor(0.5)}, dense


def _fbgemm(weight, config):
    codes, scales, dense = _blocks(weight, 1, weight.shape[1])
    return {"weight": codes, "weight_scale": scales}, dense


def _compressed(weight, config):
    scheme = config["config_groups"]["group_0"]["weights"]
    if scheme["type"] == "float":
        blocks = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": scheme.get("block_structure")}
        codes, scales, dense = _blocks(weight, *blocks[scheme["strategy"]])
        return {"weight": codes, "weight_scale": scales[0] if scheme["strategy"] == "tensor" else scales}, dense
    bits, symmetric, shuffled = scheme["num_bits"], scheme.get("symmetric", True), "actorder" in scheme
    codes, scales, zeros, owners, dense = _round(weight, bits, scheme.get("group_size", -1), symmetric, shuffled)
    parts = {"weight_packed": _pack(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    parts |= {} if symmetric else {"weight_zero_point": _pack(zeros.T, bits).T}
    return parts | ({"weight_g_idx": owners} if shuffled else {}), dense
