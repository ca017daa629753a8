"""Random quantized matrices, laid out as a format would read them. They are made on the device, which is never read."""

import math
import statistics
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.weights.quantization.formats.fp4 import Mxfp4Format
from tokenbus_worker.weights.quantization.formats.interface import QuantFormat, ScaleBlock
from tokenbus_worker.weights.quantization.formats.scales import sequential_g_idx
from tokenbus_worker.weights.quantization.grouping import regroup
from tokenbus_worker.weights.quantization.weight import CODE_BITS, CODEBOOKS, QuantizedWeight, QuantType

FP8_STD = 64.0
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
SAMPLE_SHAPE = (80, 512)


@dataclass(frozen=True)
class RandomLayer:
    out_features: int
    in_features: int
    device: torch.device
    generator: torch.Generator


def sample_weight(quant_format: QuantFormat) -> QuantizedWeight:
    """A small matrix on the host, which is always the same."""
    layer = RandomLayer(*SAMPLE_SHAPE, torch.device("cpu"), torch.Generator().manual_seed(0))
    return random_quantized_weight(quant_format, layer)


def random_quantized_weight(quant_format: QuantFormat, layer: RandomLayer) -> QuantizedWeight:
    """The weights have a mean of 0 and a variance near 1 / in_features, which keeps the activations near 1."""
    quant_type = quant_format.quant_type
    block = quant_format.scale_block(layer)
    codes, code_std = _random_codes(quant_type, layer)
    scales = _random_scales(layer, block, mean=1 / (code_std * math.sqrt(layer.in_features)))
    zeros = None
    if quant_type.startswith("int"):
        scales = scales.half()
        zeros = torch.full_like(scales, ((1 << CODE_BITS[quant_type]) - 1) / 2)
    g_idx = sequential_g_idx(layer, block.num_columns)
    if quant_format.has_g_idx:  # Layers that share an input get the same order, as from a calibration.
        g_idx = g_idx[torch.randperm(layer.in_features, generator=torch.Generator().manual_seed(0))]

    weight = regroup(quant_type, codes, scales, zeros, g_idx)
    if isinstance(quant_format, Mxfp4Format):
        return replace(weight, scales=weight.scales.to(torch.float8_e8m0fnu))
    return replace(weight, has_channel_scales=quant_type == "fp8" and scales.shape[1] == 1)


def _random_codes(quant_type: QuantType, layer: RandomLayer) -> tuple[Tensor, float]:
    """The codes, and the standard deviation of their values."""
    shape = (layer.out_features, layer.in_features)
    if quant_type == "fp8":
        values = torch.empty(shape, device=layer.device).normal_(std=FP8_STD, generator=layer.generator)
        return values.clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8), FP8_STD
    num_codes = 1 << CODE_BITS[quant_type]
    codes = torch.randint(num_codes, shape, dtype=torch.uint8, device=layer.device, generator=layer.generator)
    return codes, statistics.pstdev(CODEBOOKS.get(quant_type, range(num_codes)))


def _random_scales(layer: RandomLayer, block: ScaleBlock, mean: float) -> Tensor:
    """One scale for every block, repeated to [out_features, num_groups] in fp32."""
    grid = (cdiv(layer.out_features, block.num_rows), cdiv(layer.in_features, block.num_columns))
    scales = torch.empty(grid, device=layer.device).uniform_(0.5 * mean, 1.5 * mean, generator=layer.generator)
    return scales.repeat_interleave(block.num_rows, dim=0)[: layer.out_features]
