"""Rounds ordinary matrices to int8 or int4 at load time, with no calibration data."""

from typing import Literal

import torch
from torch import Tensor

from tokenbus_worker.weights.quantization.weight import QuantizedWeight

# The group size, the highest code, and the rounds of fitting. At 8 bits a fit gains nothing that can be measured.
PLANS = {"int8": (128, 255, 0), "int4": (32, 15, 3)}
CPU_CHUNK = 1 << 17  # weights at a time: the temporaries stay in the cache
GPU_CHUNK = 1 << 23  # launches cost more than misses
HALF_MAX = torch.finfo(torch.float16).max
HALF_STEP = 2.0**-24  # the smallest fp16 number
ZERO_MAX = 1024  # beyond it an fp16 zero can miss by more than a code


def quantize_rtn(weight: Tensor, code_type: Literal["int8", "int4"]) -> QuantizedWeight:
    size, top, rounds = PLANS[code_type]
    outputs, inputs = weight.shape
    if size > 64 and 0 < inputs % size <= 64 and inputs < 1024:  # the padding would cost more than twice the scales
        size = 64
    groups = -(-inputs // size)
    codes = weight.new_empty(outputs, groups * size, dtype=torch.uint8)
    scales, zeros = (weight.new_empty(outputs, groups, dtype=torch.float16) for _ in range(2))
    rows = max(1, (CPU_CHUNK if weight.is_cpu else GPU_CHUNK) // inputs)
    for start in range(0, outputs, rows):
        chunk = slice(start, start + rows)
        values = weight[chunk].float()
        if padding := groups * size - inputs:  # with the last group's own values, which leave its range as it is
            values = torch.cat([values, values[:, inputs - 1 - torch.arange(padding) % (size - padding)]], 1)
        values = values.reshape(-1, size)
        scale, zero = _fit(values, top, rounds)
        codes[chunk] = _encode(values, scale, zero, top).view(-1, groups * size)
        scales[chunk], zeros[chunk] = scale.view(-1, groups), zero.view(-1, groups)
    return QuantizedWeight(code_type, codes, scales, zeros, inputs)


def _fit(values: Tensor, top: int, rounds: int) -> tuple[Tensor, Tensor]:
    """Starts from each group's range, then alternates between the nearest codes and the best line through them."""
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    scale, zero = _storable((high - low) / top, low)
    mean = values.mean(1, keepdim=True)
    for _ in range(rounds):
        codes = _encode(values, scale, zero, top)
        middle = codes.mean(1, keepdim=True)
        codes -= middle
        spread = (codes * codes).sum(1, keepdim=True)
        slope = torch.where(spread > 0, (codes * values).sum(1, keepdim=True) / spread, scale)
        scale, zero = _storable(slope, mean - slope * middle)
    return scale, zero


def _storable(scale: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
    """A scale and a zero that fp16 holds exactly, with code 0 at `low`."""
    scale = (scale.maximum(low.abs() / ZERO_MAX) + HALF_STEP / 2).clamp(HALF_STEP, HALF_MAX).half().float()
    return scale, (-low / scale).clamp(-HALF_MAX, HALF_MAX).half().float()


def _encode(values: Tensor, scale: Tensor, zero: Tensor, top: int) -> Tensor:
    return torch.addcmul(zero, values, 1 / scale).round_().clamp_(0, top)
