"""Launching the matmul kernels: their tiles and their splits of K."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.interface import (
    Matrix,
    QuantParams,
)
from tokenbus_worker.backends.triton.matmul import matmul_kernel, quantized_embedding_kernel, sort_rows_kernel
from tokenbus_worker.backends.triton.packing import QUANTIZED_BLOCK_K
from tokenbus_worker.backends.triton.rowwise_launch import launch_sum_rows
from tokenbus_worker.backends.triton.target import Target
from tokenbus_worker.backends.triton.tiling import block_for, count_k_splits
from tokenbus_worker.weights.quantization.weight import CODE_BITS


def launch_matmul(
    x: Tensor, matrix: Matrix, matrix_ids: Tensor | None, out_dtype: torch.dtype, target: Target
) -> Tensor:
    quant = matrix.quant
    num_rows = x.shape[0] if matrix_ids is None else matrix_ids.shape[0]
    num_matrices = matrix.weight.shape[0]
    num_columns = quant.num_columns if quant else matrix.in_features
    input_perm = quant.input_perm if quant else None
    if input_perm is not None and matrix_ids is None:
        # The inputs are permuted once, and not in every program. The index -1 selects the appended zero.
        x = F.pad(x, (0, 1)).index_select(1, input_perm[0] % (matrix.in_features + 1))
        input_perm = None

    is_16_bit = x.dtype.itemsize == 2
    large_tile_fits_registers = is_16_bit and input_perm is None
    block_m = 64 if large_tile_fits_registers and num_rows > 16 * num_matrices else 16
    block_n = min(64, block_for(matrix.out_features))
    block_k = QUANTIZED_BLOCK_K if quant else min(256 // x.dtype.itemsize, block_for(matrix.in_features))
    num_m_tiles = cdiv(num_rows, block_m)
    num_n_tiles = cdiv(matrix.out_features, block_n)
    sorted_rows = None
    bucket_ends = None
    if matrix_ids is not None:
        sorted_rows, bucket_ends = _sort_rows(matrix_ids, num_buckets=num_matrices + 1)
        num_m_tiles = min(num_rows, num_m_tiles + num_matrices)  # every bucket but one may add a partial tile
    num_splits = count_k_splits(num_columns, block_k, num_m_tiles * num_n_tiles, target.num_sms)

    out = x.new_empty(num_rows, matrix.out_features, dtype=out_dtype)
    num_partial_rows = num_rows * num_splits if num_splits > 1 else 1
    partials = x.new_empty(num_partial_rows, matrix.out_features, dtype=torch.float32)
    matmul_kernel[num_m_tiles, num_n_tiles, num_splits](
        x_ptr=x,
        weight_ptr=matrix.weight,
        input_perm_ptr=input_perm,
        bias_ptr=matrix.bias,
        sorted_rows_ptr=sorted_rows,
        bucket_ends_ptr=bucket_ends,
        out_ptr=out,
        partials_ptr=partials,
        num_rows=num_rows,
        rows_per_input=num_rows // x.shape[0],
        x_stride=x.stride(0),
        out_features=matrix.out_features,
        in_features=x.shape[1],
        num_columns=num_columns,
        **_quant_arguments(quant),
        NUM_BUCKETS=num_matrices + 1,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_stages=3 if is_16_bit else 2,
    )
    return launch_sum_rows(partials, None, num_splits, out) if num_splits > 1 else out


def launch_quantized_embedding(
    indices: Tensor, matrix: Matrix, first_index: int, scale: float, dtype: torch.dtype
) -> Tensor:
    quant = matrix.quant
    assert quant
    num_rows = indices.shape[0]
    out = indices.new_empty(num_rows, matrix.in_features, dtype=dtype)
    quantized_embedding_kernel[num_rows, quant.num_columns // QUANTIZED_BLOCK_K](
        indices_ptr=indices,
        codes_ptr=matrix.weight,
        input_perm_ptr=quant.input_perm,
        out_ptr=out,
        first_index=first_index,
        scale=float(scale),
        out_features=matrix.out_features,
        in_features=matrix.in_features,
        num_columns=quant.num_columns,
        **_quant_arguments(quant),
        BLOCK_K=QUANTIZED_BLOCK_K,
        num_warps=1,
    )
    return out


def _quant_arguments(quant: QuantParams | None) -> dict[str, object]:
    """What a kernel passes on to `dequantize_tile`."""
    return {
        "scales_ptr": quant and quant.scales,
        "zeros_ptr": quant and quant.zeros,
        "mins_ptr": quant and quant.mins,
        "super_scales_ptr": quant and quant.super_scales,
        "super_mins_ptr": quant and quant.super_mins,
        "QUANT_TYPE": quant and quant.quant_type,
        "CODE_BITS": quant and CODE_BITS[quant.quant_type],
        "GROUP_SIZE": quant and quant.group_size,
    }


def _sort_rows(matrix_ids: Tensor, num_buckets: int) -> tuple[Tensor, Tensor]:
    """The rows in the order of their matrix ids, and where the rows of each id end, from the id -1 on."""
    sorted_rows = torch.empty_like(matrix_ids)
    bucket_ends = matrix_ids.new_empty(num_buckets)
    sort_rows_kernel[num_buckets,](matrix_ids, sorted_rows, bucket_ends, num_rows=matrix_ids.shape[0], BLOCK_M=1024)
    return sorted_rows, bucket_ends
