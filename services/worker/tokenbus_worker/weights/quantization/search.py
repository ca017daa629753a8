"""Searching for every group's scale and min, in the form of GGUF's K-quants: int8 multiples of fp16 super-scales.

Tensors here are [num_groups, GROUP_SIZE or 1, num_rows]. With the rows innermost, torch vectorizes every operation.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.weights.quantization.rtn import FP16_MAX, FP16_MIN_SUBNORMAL
from tokenbus_worker.weights.quantization.weight import CODE_BITS, SUPER_BLOCK_SIZE, QuantizedWeight, QuantType

GROUP_SIZE = 32
MAX_MULTIPLE = 127
TINY = 1e-30
# The grids that are tried: by how many steps a group's minimum and its maximum lie outside of the codes' range.
OVERHANGS = ((-0.25, -0.25), (-0.25, 0.25), (0.25, -0.25), (0.25, 0.25))
# A fitted step stays this close to its grid's, so that a few important columns cannot make a group clip all others.
MAX_STEP_CHANGE = 0.1


def quantize_by_search(weight: Tensor, quant_type: QuantType, importance: Tensor) -> QuantizedWeight:
    """Minimizes the squared error of [num_rows, in_features], with a column's weighted by its `importance`."""
    in_features = weight.shape[1]
    max_code = (1 << CODE_BITS[quant_type]) - 1
    padding = -in_features % GROUP_SIZE
    if padding:  # Repeating the last column leaves its group's range unchanged.
        weight = torch.cat([weight, weight[:, -1:].expand(-1, padding)], dim=1)
    groups = weight.T.contiguous().float().unflatten(0, (-1, GROUP_SIZE))
    shares = F.pad(importance, (0, padding)).view(-1, 1, GROUP_SIZE)
    shares = shares / shares.sum(2, keepdim=True)  # so that `shares @ values` is every group's weighted mean

    scale, mean_code = _search(groups, shares, max_code)
    scales, super_scales, scale = _round_to_multiples(scale, min_multiple=1)
    # The min is fitted to the rounded scale, so that it makes up for that rounding.
    mins, super_mins, minimum = _round_to_multiples(scale * mean_code - shares @ groups, min_multiple=-MAX_MULTIPLE)
    codes = (groups + minimum).div_(scale).round_().clamp_(0, max_code)
    return QuantizedWeight(
        quant_type,
        codes.to(torch.uint8).flatten(0, 1).T,
        scales=scales.T,
        zeros=None,
        in_features=in_features,
        mins=mins.T,
        super_scales=super_scales.T,
        super_mins=super_mins.T,
    )


def _search(groups: Tensor, shares: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """The best scale, and the code that stands for the group's weighted mean."""
    minimum = groups.amin(1, keepdim=True)
    span = (groups.amax(1, keepdim=True) - minimum).clamp_(min=TINY)
    values = (groups - minimum).div_(span)
    mean = shares @ values
    values -= mean

    best_error = torch.full_like(mean, torch.inf)
    best_step = best_mean_code = torch.zeros_like(mean)
    codes = torch.empty_like(values)
    scratch = torch.empty_like(values)
    for low, high in OVERHANGS:
        num_steps = max_code + low + high
        torch.add(mean * num_steps - low, values, alpha=num_steps, out=codes).round_().clamp_(0, max_code)
        step, mean_code, error = _fit_line(codes, values, shares, scratch, grid_step=1 / num_steps)
        is_better = error < best_error
        best_error = torch.where(is_better, error, best_error)
        best_step = torch.where(is_better, step, best_step)
        best_mean_code = torch.where(is_better, mean_code, best_mean_code)
    return best_step * span, best_mean_code


def _fit_line(
    codes: Tensor, values: Tensor, shares: Tensor, scratch: Tensor, grid_step: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Fits `value = step * (code - mean_code)` by weighted least squares, to values whose weighted mean is 0.

    The error leaves out the values' variance, which is the same for all grids. `codes` and `scratch` are overwritten.
    """
    mean_code = shares @ codes
    codes -= mean_code
    covariance = shares @ torch.mul(codes, values, out=scratch)
    variance = shares @ codes.square_()
    step = covariance / variance.clamp(min=TINY)
    step.clamp_(grid_step * (1 - MAX_STEP_CHANGE), grid_step * (1 + MAX_STEP_CHANGE))
    return step, mean_code, step * (step * variance - 2 * covariance)


def _round_to_multiples(values: Tensor, min_multiple: int) -> tuple[Tensor, Tensor, Tensor]:
    """The multiples as [num_groups, num_rows], their factors as [num_super_blocks, num_rows], and the products."""
    num_groups = len(values)
    groups_per_block = SUPER_BLOCK_SIZE // GROUP_SIZE
    values = values.squeeze(1)
    blocks = F.pad(values.abs(), (0, 0, 0, -num_groups % groups_per_block)).unflatten(0, (-1, groups_per_block))
    factors = blocks.amax(1) / MAX_MULTIPLE + FP16_MIN_SUBNORMAL / 2  # A subnormal factor then rounds up.
    factors = factors.clamp_(FP16_MIN_SUBNORMAL, FP16_MAX).half()
    group_factors = factors.float().repeat_interleave(groups_per_block, dim=0)[:num_groups]
    multiples = (values / group_factors).round_().clamp_(min_multiple, MAX_MULTIPLE)
    return multiples.to(torch.int8), factors, (multiples * group_factors).unsqueeze(1)
