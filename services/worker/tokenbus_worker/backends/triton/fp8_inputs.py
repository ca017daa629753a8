"""Quantizing a matmul's inputs to FP8 (e4m3), with scales that follow each row's own values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenbus_worker.backends.interface import Matrix
from tokenbus_worker.backends.triton.packing import QUANTIZED_BLOCK_K, has_channel_scales
from tokenbus_worker.backends.triton.quantization import FP8_MAX, to_e4m3

GROUPS_PER_ITERATION = 32
MIN_SCALE = tl.constexpr(1e-20)  # for a group of zeros


def quantize_inputs(x: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor]:
    """`x` in FP8, padded to the matrix's columns, and its scales: [num_rows, num_groups], in the matrix's groups."""
    quant = matrix.quant
    assert quant
    num_rows = x.shape[0]
    codes = x.new_empty(num_rows, quant.num_columns, dtype=torch.uint8)
    scales = x.new_empty(num_rows, quant.num_columns // quant.group_size, dtype=torch.float32)
    quantize_inputs_kernel[num_rows,](
        x_ptr=x,
        codes_ptr=codes,
        scales_ptr=scales,
        x_stride=x.stride(0),
        in_features=x.shape[1],
        num_columns=quant.num_columns,
        HAS_ONE_SCALE=has_channel_scales(matrix),
        NUM_GROUPS=GROUPS_PER_ITERATION,
        GROUP_SIZE=QUANTIZED_BLOCK_K,
        num_warps=8,
    )
    return codes.view(torch.float8_e4m3fn), scales


@triton.jit
def quantize_inputs_kernel(
    x_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor,
    x_stride: tl.tensor, in_features: tl.tensor, num_columns: tl.tensor,
    HAS_ONE_SCALE: tl.constexpr, NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * x_stride
    group_starts = tl.arange(0, NUM_GROUPS)[:, None] * GROUP_SIZE
    offsets = group_starts + tl.arange(0, GROUP_SIZE)[None, :]
    if HAS_ONE_SCALE:
        absmax = tl.zeros((NUM_GROUPS, GROUP_SIZE), tl.float32)
        for start in range(0, in_features, NUM_GROUPS * GROUP_SIZE):
            x = tl.load(x_ptr + start + offsets, start + offsets < in_features, other=0).to(tl.float32)
            absmax = tl.maximum(absmax, tl.abs(x))
        row_scale = tl.maximum(tl.max(absmax) / FP8_MAX, MIN_SCALE)
        tl.store(scales_ptr + row, row_scale)

    for start in range(0, num_columns, NUM_GROUPS * GROUP_SIZE):
        columns = start + offsets
        x = tl.load(x_ptr + columns, columns < in_features, other=0).to(tl.float32)
        if HAS_ONE_SCALE:
            scales = row_scale
        else:
            scales = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / FP8_MAX, MIN_SCALE)
            groups = (row * num_columns + start + group_starts) // GROUP_SIZE
            tl.store(scales_ptr + groups, scales, start + group_starts < num_columns)
        tl.store(codes_ptr + row * num_columns + columns, to_e4m3(x * (1 / scales)), columns < num_columns)
