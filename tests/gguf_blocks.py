"""Random matrices in GGUF's quantized types. gguf can read every type, but rounds to only a few."""

from functools import cache

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from tokenbus_worker.weights.gguf.blocks import unpack


def dequantize(type_name, rows):
    with np.errstate(all="ignore"):
        return quants.dequantize(rows, GGMLQuantizationType[type_name])


@cache
def plausible_blocks(type_name):
    """Those of many blocks of random bytes whose weights are of a usual size, and near 0 on average."""
    _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    blocks = np.random.default_rng(0).integers(256, size=(20000, block_bytes), dtype=np.uint8)
    weights = np.nan_to_num(dequantize(type_name, blocks), nan=9).clip(-9, 9)
    spread = weights.std(1)
    return blocks[(spread > 0.02) & (spread < 0.1) & (abs(weights.mean(1)) < spread)]


def random_rows(type_name, *shape, seed=0):
    """The stored bytes of a tensor of that shape."""
    block_size, _ = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    blocks = np.random.default_rng(seed).choice(plausible_blocks(type_name), np.prod(shape) // block_size)
    return blocks.reshape(*shape[:-1], -1)


def random_gguf_weight(type_name, out_features, in_features, seed=0):
    return unpack(type_name, torch.from_numpy(random_rows(type_name, out_features, in_features, seed=seed)))
