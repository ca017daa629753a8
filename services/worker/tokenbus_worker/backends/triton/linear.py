"""Which way a linear layer is multiplied: by cuBLAS, on FP8 tensor cores, widened first, or by our own kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.interface import Matrix
from tokenbus_worker.backends.triton.fp8_inputs import quantize_inputs
from tokenbus_worker.backends.triton.matmul_launch import launch_matmul, launch_widen
from tokenbus_worker.backends.triton.matmul_tiling import SMALL_TILE_ROWS, matmul_tiling
from tokenbus_worker.backends.triton.packing import QUANTIZED_BLOCK_K, has_channel_scales
from tokenbus_worker.backends.triton.target import Target

SCALED_MM_ALIGNMENT = 16  # of both sides of the matrix
# Widening writes 2 bytes for a weight. By an H100's datasheet, that takes as long as multiplying the weight with about
# 300 rows. A kernel that dequantizes as it goes, at an assumed half of the full rate, loses as much at that size.
MAX_ROWS_WITHOUT_WIDENING = 256
MAX_WIDENED_BYTES = 128 << 20
WIDENED_ROW_ALIGNMENT = 256  # A chunk is whole tiles.


def has_fp8_matmul(dtype: torch.dtype, target: Target) -> bool:
    """Whether activations of this type may be rounded to FP8."""
    return target.has_fp8 and dtype.itemsize == 2


def linear(x: Tensor, matrix: Matrix, target: Target) -> Tensor:
    if matrix.quant is None and not target.is_deterministic:
        return F.linear(x, matrix.weight, matrix.bias)
    num_rows = x.shape[0]
    if _takes_fp8_inputs(matrix, num_rows, x.dtype, target):
        return _fp8_linear(x, matrix, target)
    # On older GPUs, the order in which Triton sums a tile's columns may depend on the weights' stored type.
    may_widen = not target.is_deterministic or target.has_async_mma
    if matrix.quant and num_rows > MAX_ROWS_WITHOUT_WIDENING and may_widen:
        return _widened_linear(_in_column_order(x, matrix), matrix, target)
    return _multiply(_in_column_order(x, matrix), matrix, x.dtype, target)


def logits(x: Tensor, matrix: Matrix, target: Target) -> Tensor:
    """Neither the inputs nor the result are rounded, since the best logits would then often tie."""
    if matrix.quant or target.is_deterministic:
        return _multiply(_in_column_order(x, matrix), matrix, torch.float32, target)
    if target.is_interpreted or x.dtype == torch.float32:  # On a CPU, torch.mm takes no out_dtype.
        return F.linear(x, matrix.weight, matrix.bias).float()
    out = torch.mm(x, matrix.weight.t(), out_dtype=torch.float32)
    return out if matrix.bias is None else out.add_(matrix.bias)


def grouped_linear(x: Tensor, stack: Matrix, matrix_ids: Tensor, target: Target) -> Tensor:
    """torch._grouped_mm needs its rows gathered first, and reads the device unless it has bf16 on sm_90 or sm_100."""
    num_rows = matrix_ids.shape[0]
    out = x.new_empty(num_rows, stack.out_features)
    x_scales = None
    if _takes_fp8_inputs(stack, cdiv(num_rows, stack.weight.shape[0]), x.dtype, target):
        x, x_scales = quantize_inputs(x, stack)
    tiling = matmul_tiling(stack, num_rows, x.dtype, is_grouped=True, target=target)
    return launch_matmul(x, stack, tiling, out, x_scales, matrix_ids)


def _takes_fp8_inputs(matrix: Matrix, rows_per_matrix: int, dtype: torch.dtype, target: Target) -> bool:
    quant = matrix.quant
    if quant is None or quant.quant_type != "fp8" or not has_fp8_matmul(dtype, target):
        return False
    has_one_scale_per_tile = quant.group_size % QUANTIZED_BLOCK_K == 0
    if quant.input_perm is not None or not has_one_scale_per_tile:
        return False
    # Few rows wait for the weights either way, so they keep their precision, unless they must match many rows.
    return rows_per_matrix > SMALL_TILE_ROWS or target.is_deterministic


def _fp8_linear(x: Tensor, matrix: Matrix, target: Target) -> Tensor:
    codes, x_scales = quantize_inputs(x, matrix)
    # Block scales and fp16 results depend on torch's release and on the GPU, so our kernel takes those.
    fits_scaled_mm = (
        has_channel_scales(matrix) and x.dtype == torch.bfloat16 and matrix.out_features % SCALED_MM_ALIGNMENT == 0
    )
    if target.is_deterministic or not fits_scaled_mm:
        return _multiply(codes, matrix, x.dtype, target, x_scales)
    assert matrix.quant
    assert matrix.quant.scales is not None
    weight_scales = matrix.quant.scales.view(1, -1)
    return torch._scaled_mm(
        codes, matrix.weight[0].t(), x_scales, weight_scales, bias=matrix.bias, out_dtype=x.dtype, use_fast_accum=True
    )


def _widened_linear(x: Tensor, matrix: Matrix, target: Target) -> Tensor:
    """Dequantizes a chunk of the outputs' weights at a time, and multiplies it as a dense matrix."""
    assert matrix.quant
    num_rows, in_features = x.shape
    num_columns = matrix.quant.num_columns
    num_chunks = cdiv(matrix.out_features * num_columns * x.dtype.itemsize, MAX_WIDENED_BYTES)
    chunk_size = cdiv(matrix.out_features, num_chunks * WIDENED_ROW_ALIGNMENT) * WIDENED_ROW_ALIGNMENT
    scratch = x.new_empty(chunk_size, num_columns)
    out = x.new_empty(num_rows, matrix.out_features)
    for start in range(0, matrix.out_features, chunk_size):
        end = min(start + chunk_size, matrix.out_features)
        weight = launch_widen(matrix, first_row=start, out=scratch[: end - start])
        bias = None if matrix.bias is None else matrix.bias[start:end]
        if target.is_deterministic:  # The quantized matrix's tiling keeps the order of summing that few rows have.
            tiling = matmul_tiling(matrix, num_rows, x.dtype, is_grouped=False, target=target)
            launch_matmul(x, Matrix(weight, bias, end - start, in_features), tiling, out[:, start:end])
        elif bias is None:
            torch.mm(x, weight[:, :in_features].t(), out=out[:, start:end])
        else:
            torch.addmm(bias, x, weight[:, :in_features].t(), out=out[:, start:end])
    return out


def _multiply(
    x: Tensor, matrix: Matrix, out_dtype: torch.dtype, target: Target, x_scales: Tensor | None = None
) -> Tensor:
    num_rows = x.shape[0]
    tiling = matmul_tiling(matrix, num_rows, x.dtype, is_grouped=False, target=target)
    return launch_matmul(x, matrix, tiling, x.new_empty(num_rows, matrix.out_features, dtype=out_dtype), x_scales)


def _in_column_order(x: Tensor, matrix: Matrix) -> Tensor:
    """The inputs are permuted once, and not in every program. The index -1 selects the appended zero."""
    if matrix.input_perm is None:
        return x
    return F.pad(x, (0, 1)).index_select(1, matrix.input_perm[0] % (matrix.in_features + 1))
