"""Round-to-nearest (RTN) quantization to int8 or int4 at load time, which needs no calibration data."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tokenbus_worker.weights.quantization.weight import QuantizedWeight

RtnType = Literal["int8", "int4"]


@dataclass(frozen=True)
class RtnScheme:
    group_size: int
    max_code: int
    num_fit_iterations: int


SCHEMES = {
    "int8": RtnScheme(group_size=128, max_code=255, num_fit_iterations=0),  # Fitting has no measurable gain at 8 bits.
    "int4": RtnScheme(group_size=32, max_code=15, num_fit_iterations=3),
}
NARROW_IN_FEATURES = 1024  # A layer with fewer input features may use NARROW_GROUP_SIZE.
NARROW_GROUP_SIZE = 64
CPU_CHUNK_WEIGHTS = 1 << 17  # Small chunks keep the temporary tensors in the CPU's cache.
GPU_CHUNK_WEIGHTS = 1 << 23  # On a GPU, kernel launches cost more than cache misses.
FP16_MAX = torch.finfo(torch.float16).max
FP16_MIN_SUBNORMAL = 2.0**-24
MAX_ZERO_POINT = 1024  # Rounding a larger zero point to fp16 could move it by more than one code.


def quantize_rtn(weight: Tensor, quant_type: RtnType) -> QuantizedWeight:
    """Quantize [out_features, in_features] asymmetrically by groups, on the device that the weight is on."""
    scheme = SCHEMES[quant_type]
    out_features, in_features = weight.shape
    group_size = _choose_group_size(scheme, in_features)
    num_groups = math.ceil(in_features / group_size)
    qweight = weight.new_empty(out_features, num_groups * group_size, dtype=torch.uint8)
    scales = weight.new_empty(out_features, num_groups, dtype=torch.float16)
    zeros = weight.new_empty(out_features, num_groups, dtype=torch.float16)

    chunk_weights = CPU_CHUNK_WEIGHTS if weight.is_cpu else GPU_CHUNK_WEIGHTS
    rows_per_chunk = max(1, chunk_weights // in_features)
    for start in range(0, out_features, rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        groups = _split_into_groups(weight[rows].float(), group_size)
        scale, zero = _fit_scale_and_zero(groups, scheme)
        qweight[rows] = _quantize(groups, scale, zero, scheme.max_code).view(-1, num_groups * group_size)
        scales[rows] = scale.view(-1, num_groups)
        zeros[rows] = zero.view(-1, num_groups)
    return QuantizedWeight(quant_type, qweight, scales=scales, zeros=zeros, in_features=in_features)


def _choose_group_size(scheme: RtnScheme, in_features: int) -> int:
    """In a narrow layer, padding a half-empty last group takes more memory than twice as many scales do."""
    last_group_is_half_empty = 0 < in_features % scheme.group_size <= NARROW_GROUP_SIZE
    if last_group_is_half_empty and in_features < NARROW_IN_FEATURES:
        return min(scheme.group_size, NARROW_GROUP_SIZE)
    return scheme.group_size


def _split_into_groups(weight: Tensor, group_size: int) -> Tensor:
    """[num_rows, in_features] to [num_rows * num_groups, group_size]."""
    in_features = weight.shape[1]
    last_group_size = in_features % group_size
    if last_group_size > 0:
        # The padding repeats the last group's values, which leaves that group's minimum and maximum unchanged.
        repeated_columns = in_features - 1 - torch.arange(group_size - last_group_size) % last_group_size
        weight = torch.cat([weight, weight[:, repeated_columns]], dim=1)
    return weight.reshape(-1, group_size)


def _fit_scale_and_zero(groups: Tensor, scheme: RtnScheme) -> tuple[Tensor, Tensor]:
    """Start from a group's minimum and maximum, then alternate between rounding and a least-squares fit."""
    minimum = groups.amin(1, keepdim=True)
    maximum = groups.amax(1, keepdim=True)
    scale, zero = _round_to_fp16(scale=(maximum - minimum) / scheme.max_code, offset=minimum)
    mean_weight = groups.mean(1, keepdim=True)
    for _ in range(scheme.num_fit_iterations):
        codes = _quantize(groups, scale, zero, scheme.max_code)
        mean_code = codes.mean(1, keepdim=True)
        codes -= mean_code
        variance = (codes * codes).sum(1, keepdim=True)
        covariance = (codes * groups).sum(1, keepdim=True)
        slope = torch.where(variance > 0, covariance / variance, scale)
        scale, zero = _round_to_fp16(scale=slope, offset=mean_weight - slope * mean_code)
    return scale, zero


def _round_to_fp16(scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point for `weight = scale * code + offset`, as values that fp16 holds exactly."""
    scale = scale.maximum(offset.abs() / MAX_ZERO_POINT)
    scale = scale + FP16_MIN_SUBNORMAL / 2  # A subnormal scale then rounds up, and still covers its group.
    scale = scale.clamp(FP16_MIN_SUBNORMAL, FP16_MAX).half().float()
    zero = (-offset / scale).clamp(-FP16_MAX, FP16_MAX).half().float()
    return scale, zero


def _quantize(groups: Tensor, scale: Tensor, zero: Tensor, max_code: int) -> Tensor:
    return torch.addcmul(zero, groups, 1 / scale).round_().clamp_(0, max_code)
