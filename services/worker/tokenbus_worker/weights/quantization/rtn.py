"""Round-to-nearest (RTN) quantization, with a scale and a zero point that span each group's range."""

import torch
from torch import Tensor

from tokenbus_worker.weights.quantization.weight import CODE_BITS, QuantizedWeight, QuantType

GROUP_SIZE = 128
NARROW_IN_FEATURES = 1024  # A layer with fewer input features may use NARROW_GROUP_SIZE.
NARROW_GROUP_SIZE = 64
FP16_MAX = torch.finfo(torch.float16).max
FP16_MIN_SUBNORMAL = 2.0**-24
MAX_ZERO_POINT = 1024  # Rounding a larger zero point to fp16 could move it by more than one code.


def quantize_rtn(weight: Tensor, quant_type: QuantType) -> QuantizedWeight:
    """Quantizes [out_features, in_features] to an integer type."""
    out_features, in_features = weight.shape
    max_code = (1 << CODE_BITS[quant_type]) - 1
    groups = _split_into_groups(weight.float(), _choose_group_size(in_features))
    minimum = groups.amin(1, keepdim=True)
    maximum = groups.amax(1, keepdim=True)
    scale, zero = _round_to_fp16(scale=(maximum - minimum) / max_code, offset=minimum)
    codes = torch.addcmul(zero, groups, 1 / scale).round_().clamp_(0, max_code)
    return QuantizedWeight(
        quant_type,
        codes.to(torch.uint8).view(out_features, -1),
        scales=scale.half().view(out_features, -1),
        zeros=zero.half().view(out_features, -1),
        in_features=in_features,
    )


def _choose_group_size(in_features: int) -> int:
    """In a narrow layer, padding a half-empty last group takes more memory than twice as many scales do."""
    last_group_is_half_empty = 0 < in_features % GROUP_SIZE <= NARROW_GROUP_SIZE
    if last_group_is_half_empty and in_features < NARROW_IN_FEATURES:
        return NARROW_GROUP_SIZE
    return GROUP_SIZE


def _split_into_groups(weight: Tensor, group_size: int) -> Tensor:
    """[num_rows, in_features] to [num_rows * num_groups, group_size]."""
    in_features = weight.shape[1]
    last_group_size = in_features % group_size
    if last_group_size > 0:
        # The padding repeats the last group's values, which leaves that group's minimum and maximum unchanged.
        repeated_columns = in_features - 1 - torch.arange(group_size - last_group_size) % last_group_size
        weight = torch.cat([weight, weight[:, repeated_columns]], dim=1)
    return weight.reshape(-1, group_size)


def _round_to_fp16(scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point for `weight = scale * code + offset`, as values that fp16 holds exactly."""
    scale = scale.maximum(offset.abs() / MAX_ZERO_POINT)
    scale = scale + FP16_MIN_SUBNORMAL / 2  # A subnormal scale then rounds up, and still covers its group.
    scale = scale.clamp(FP16_MIN_SUBNORMAL, FP16_MAX).half().float()
    zero = (-offset / scale).clamp(-FP16_MAX, FP16_MAX).half().float()
    return scale, zero
