"""The Triton matmul, for dense and quantized matrices, and for stacks of experts or adapters."""

import triton
import triton.language as tl

from tokenbus_worker.backends.triton.dequantize import dequantize_tile
from tokenbus_worker.backends.triton.dot import dot
from tokenbus_worker.backends.triton.row_grouping import find_sorted_rows, find_unsorted_rows

SWIZZLE_M_TILES = tl.constexpr(8)  # Programs that run together share this many tiles of rows, which stay in L2.


@triton.jit(do_not_specialize=["num_rows", "rows_per_input", "k_tiles_per_split", "k_tiles_per_segment"])
def matmul_kernel(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor, weight_ptr: tl.tensor, scales_ptr: tl.tensor, zeros_ptr: tl.tensor,
    mins_ptr: tl.tensor, super_scales_ptr: tl.tensor, super_mins_ptr: tl.tensor, input_perm_ptr: tl.tensor,
    bias_ptr: tl.tensor, matrix_ids_ptr: tl.tensor, sorted_rows_ptr: tl.tensor, bucket_ends_ptr: tl.tensor,
    out_ptr: tl.tensor, partials_ptr: tl.tensor,
    num_rows: tl.tensor, rows_per_input: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor,
    out_features: tl.tensor, in_features: tl.tensor, num_columns: tl.tensor,
    k_tiles_per_split: tl.tensor, k_tiles_per_segment: tl.tensor,
    QUANT_TYPE: tl.constexpr, CODE_BITS: tl.constexpr, GROUP_SIZE: tl.constexpr, NUM_BUCKETS: tl.constexpr,
    HAS_SEGMENTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile of BLOCK_M rows and BLOCK_N outputs, and each split of K. A tile has one matrix.

    The weights are the left operand, which the tensor cores take from registers, and whose side must be the long one.
    With `x_scales_ptr`, both operands are in FP8, and the scales multiply their products.
    """
    num_n_tiles = tl.cdiv(out_features, BLOCK_N)
    num_m_tiles = tl.num_programs(0) // num_n_tiles
    tile = tl.program_id(0)
    m_tile, n_tile = tl.swizzle2d(tile // num_n_tiles, tile % num_n_tiles, num_m_tiles, num_n_tiles, SWIZZLE_M_TILES)
    split = tl.program_id(1)
    first_k_tile = split * k_tiles_per_split
    end_k_tile = tl.minimum(first_k_tile + k_tiles_per_split, tl.cdiv(num_columns, BLOCK_K))
    outputs = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    # Outputs past the end repeat the last row of the weight, so that its loads need no mask.
    weight_rows = tl.minimum(outputs, out_features - 1).to(tl.int64)

    if matrix_ids_ptr is None:
        rows = m_tile * BLOCK_M + tl.arange(0, BLOCK_M)
        row_mask = rows < num_rows
        x_rows = tl.where(row_mask, rows, 0)
    else:
        if sorted_rows_ptr is None:
            matrix_id, rows, row_mask, is_surplus = find_unsorted_rows(m_tile, matrix_ids_ptr, num_rows, BLOCK_M)
        else:
            matrix_id, rows, row_mask, is_surplus = find_sorted_rows(
                m_tile, sorted_rows_ptr, bucket_ends_ptr, NUM_BUCKETS, BLOCK_M
            )
        if is_surplus:
            return
        x_rows = tl.where(row_mask, rows // rows_per_input, 0)
        end_k_tile = tl.where(matrix_id < 0, 0, end_k_tile)  # rows with no matrix skip the loop and get zeros
        matrix_id = tl.maximum(matrix_id, 0)
        weight_rows += matrix_id.to(tl.int64) * out_features
        if input_perm_ptr is not None:
            input_perm_ptr += matrix_id * num_columns
    rows = rows[None, :].to(tl.int64)
    row_mask = row_mask[None, :]
    x_rows = x_rows[None, :]  # These always exist, so their scales need no mask.
    x_ptrs = x_ptr + x_rows.to(tl.int64) * x_stride

    IS_FP8: tl.constexpr = x_scales_ptr is not None
    HAS_BLOCK_SCALES: tl.constexpr = IS_FP8 and GROUP_SIZE is not None
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    earlier_segments = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k_tile in range(first_k_tile, end_k_tile):
        columns = k_tile * BLOCK_K + tl.arange(0, BLOCK_K)
        if IS_FP8:
            weight = tl.load(weight_ptr + weight_rows * num_columns + columns[None, :])
        elif QUANT_TYPE is None:
            weight_ptrs = weight_ptr + weight_rows * num_columns + columns[None, :]
            weight = tl.load(weight_ptrs, (columns < num_columns)[None, :], other=0)
        else:
            weight = dequantize_tile(
                weight_ptr, scales_ptr, zeros_ptr, mins_ptr, super_scales_ptr, super_mins_ptr,
                weight_rows, k_tile * BLOCK_K, num_columns, QUANT_TYPE, CODE_BITS, GROUP_SIZE, BLOCK_K,
            ).to(x_ptr.dtype.element_ty)  # fmt: skip
        if input_perm_ptr is None:
            column_mask = columns < in_features
        else:
            columns = tl.load(input_perm_ptr + columns)
            column_mask = columns >= 0
        x = tl.load(x_ptrs + columns[:, None], row_mask & column_mask[:, None], other=0.0)

        if HAS_BLOCK_SCALES:
            num_groups = num_columns // BLOCK_K
            weight_scales = tl.load(scales_ptr + weight_rows * num_groups + k_tile)
            x_scales = tl.load(x_scales_ptr + (x_rows * num_groups + k_tile))
            acc = tl.fma(dot(weight, x, None) * weight_scales, x_scales, acc)
        else:
            acc = dot(weight, x, acc)
        if HAS_SEGMENTS:  # noqa: SIM102, since only this condition is known when compiling
            if (k_tile + 1) % k_tiles_per_segment == 0:
                earlier_segments += acc
                acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if HAS_SEGMENTS:
        acc += earlier_segments

    mask = row_mask & (outputs < out_features)
    num_splits = tl.num_programs(1)
    if num_splits > 1:
        tl.store(partials_ptr + (rows * num_splits + split) * out_features + outputs, acc, mask)
    else:
        if IS_FP8 and not HAS_BLOCK_SCALES:
            acc = acc * tl.load(scales_ptr + weight_rows) * tl.load(x_scales_ptr + x_rows)
        if bias_ptr is not None:
            acc += tl.load(bias_ptr + outputs, outputs < out_features).to(tl.float32)
        tl.store(out_ptr + rows * out_stride + outputs, acc, mask)


@triton.jit(do_not_specialize=["num_splits", "rows_per_input"])
def sum_splits_kernel(
    partials_ptr: tl.tensor, x_scales_ptr: tl.tensor, scales_ptr: tl.tensor, bias_ptr: tl.tensor,
    matrix_ids_ptr: tl.tensor, out_ptr: tl.tensor,
    num_splits: tl.tensor, rows_per_input: tl.tensor, out_stride: tl.tensor, out_features: tl.tensor,
    MAX_SPLITS: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the splits in order, and ends as `matmul_kernel` does. One program for each row and tile of outputs.

    The scales are FP8's channel scales.
    """
    row = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = outputs < out_features
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for split in tl.static_range(MAX_SPLITS):  # unrolled, so that all loads are in flight together
        partial_ptrs = partials_ptr + (row * num_splits + split) * out_features + outputs
        acc += tl.load(partial_ptrs, mask & (split < num_splits), other=0)
    if x_scales_ptr is not None:
        if matrix_ids_ptr is not None:
            scales_ptr += tl.maximum(tl.load(matrix_ids_ptr + row), 0) * out_features
        acc = acc * tl.load(scales_ptr + outputs, mask) * tl.load(x_scales_ptr + row // rows_per_input)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + outputs, mask).to(tl.float32)
    tl.store(out_ptr + row * out_stride + outputs, acc, mask)
