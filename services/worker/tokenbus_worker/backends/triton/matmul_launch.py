"""Launching the matmul kernels, and those that widen quantized matrices."""

import torch
from torch import Tensor

from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.interface import Matrix
from tokenbus_worker.backends.triton.matmul import matmul_kernel, sum_splits_kernel
from tokenbus_worker.backends.triton.matmul_tiling import MAX_K_SPLITS, SMALL_TILE_ROWS, MatmulTiling
from tokenbus_worker.backends.triton.packing import QUANTIZED_BLOCK_K, has_channel_scales
from tokenbus_worker.backends.triton.row_grouping import sort_rows_kernel
from tokenbus_worker.backends.triton.tiling import MAX_REGISTERS
from tokenbus_worker.backends.triton.widen import quantized_embedding_kernel, widen_kernel
from tokenbus_worker.weights.quantization.weight import CODE_BITS

SUM_SPLITS_BLOCK_N = 512
WIDEN_BLOCK_N = 32


def launch_matmul(
    x: Tensor,
    matrix: Matrix,
    tiling: MatmulTiling,
    out: Tensor,
    x_scales: Tensor | None = None,
    matrix_ids: Tensor | None = None,
) -> Tensor:
    """`x_scales` come with an `x` in FP8. Without `matrix_ids`, `x` is in the order of the matrix's columns."""
    quant = matrix.quant
    tile = tiling.tile
    num_rows = out.shape[0]
    num_splits = tiling.num_splits
    num_m_tiles = tiling.num_m_tiles
    num_buckets = None
    sorted_rows = None
    bucket_ends = None
    if matrix_ids is not None and num_rows <= SMALL_TILE_ROWS:
        num_m_tiles = num_rows
    elif matrix_ids is not None:
        num_buckets = matrix.weight.shape[0] + 1
        sorted_rows, bucket_ends = _sort_rows(matrix_ids, num_buckets)

    num_partial_rows = num_rows * num_splits if num_splits > 1 else 1
    partials = x.new_empty(num_partial_rows, matrix.out_features, dtype=torch.float32)
    shared_arguments = {
        "partials_ptr": partials,
        "bias_ptr": matrix.bias,
        "matrix_ids_ptr": matrix_ids,
        "out_ptr": out,
        "rows_per_input": num_rows // x.shape[0],
        "out_stride": out.stride(0),
        "out_features": matrix.out_features,
        # The compiler could otherwise fuse a product with a sum in one tile's kernel and not in another's.
        "enable_fp_fusion": not tiling.is_deterministic,
    }
    matmul_kernel[num_m_tiles * cdiv(matrix.out_features, tile.block_n), num_splits](
        **shared_arguments,
        **_quant_arguments(matrix),
        x_ptr=x,
        x_scales_ptr=x_scales,
        weight_ptr=matrix.weight,
        input_perm_ptr=None if matrix_ids is None else matrix.input_perm,
        sorted_rows_ptr=sorted_rows,
        bucket_ends_ptr=bucket_ends,
        num_rows=num_rows,
        x_stride=x.stride(0),
        in_features=x.shape[1],
        num_columns=quant.num_columns if quant else matrix.weight.shape[-1],
        k_tiles_per_split=tiling.k_tiles_per_split,
        k_tiles_per_segment=tiling.k_tiles_per_segment,
        NUM_BUCKETS=num_buckets,
        HAS_SEGMENTS=tiling.k_tiles_per_segment is not None,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        maxnreg=MAX_REGISTERS if tile.block_m > SMALL_TILE_ROWS else None,
    )
    if num_splits > 1:
        is_unscaled = x_scales is not None and has_channel_scales(matrix)
        sum_splits_kernel[num_rows, cdiv(matrix.out_features, SUM_SPLITS_BLOCK_N)](
            **shared_arguments,
            x_scales_ptr=x_scales if is_unscaled else None,
            scales_ptr=quant.scales if quant and is_unscaled else None,
            num_splits=num_splits,
            MAX_SPLITS=MAX_K_SPLITS,
            BLOCK_N=SUM_SPLITS_BLOCK_N,
        )
    return out


def launch_widen(matrix: Matrix, first_row: int, out: Tensor) -> Tensor:
    """Fills `out`, which is [num_rows, num_columns], with the weights from `first_row` on."""
    num_rows, num_columns = out.shape
    widen_kernel[num_columns // QUANTIZED_BLOCK_K, cdiv(num_rows, WIDEN_BLOCK_N)](
        codes_ptr=matrix.weight,
        out_ptr=out,
        first_row=first_row,
        num_rows=num_rows,
        num_columns=num_columns,
        **_quant_arguments(matrix),
        BLOCK_N=WIDEN_BLOCK_N,
        BLOCK_K=QUANTIZED_BLOCK_K,
    )
    return out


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
        **_quant_arguments(matrix),
        BLOCK_K=QUANTIZED_BLOCK_K,
        num_warps=1,
    )
    return out


def _quant_arguments(matrix: Matrix) -> dict[str, object]:
    """What a kernel passes on to `dequantize_tile`."""
    quant = matrix.quant
    return {
        "scales_ptr": quant and quant.scales,
        "zeros_ptr": quant and quant.zeros,
        "mins_ptr": quant and quant.mins,
        "super_scales_ptr": quant and quant.super_scales,
        "super_mins_ptr": quant and quant.super_mins,
        "QUANT_TYPE": quant and quant.quant_type,
        "CODE_BITS": quant and CODE_BITS[quant.quant_type],
        "GROUP_SIZE": None if has_channel_scales(matrix) else quant and quant.group_size,
    }


def _sort_rows(matrix_ids: Tensor, num_buckets: int) -> tuple[Tensor, Tensor]:
    """The rows in the order of their matrix ids, and where the rows of each id end, from the id -1 on."""
    sorted_rows = torch.empty_like(matrix_ids)
    bucket_ends = matrix_ids.new_empty(num_buckets)
    sort_rows_kernel[num_buckets,](matrix_ids, sorted_rows, bucket_ends, num_rows=matrix_ids.shape[0], BLOCK_M=1024)
    return sorted_rows, bucket_ends
