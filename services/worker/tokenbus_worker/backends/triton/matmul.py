"""The Triton kernels for the matrices that torch cannot multiply: quantized ones, and stacks of experts or adapters."""

import triton
import triton.language as tl

from tokenbus_worker.backends.triton.dequantize import dequantize_tile


@triton.jit(do_not_specialize=["first_index", "out_features"])
def quantized_embedding_kernel(
    indices_ptr: tl.tensor, codes_ptr: tl.tensor, scales_ptr: tl.tensor, zeros_ptr: tl.tensor,
    mins_ptr: tl.tensor, super_scales_ptr: tl.tensor, super_mins_ptr: tl.tensor,
    input_perm_ptr: tl.tensor, out_ptr: tl.tensor, first_index: tl.tensor, scale: tl.tensor,
    out_features: tl.tensor, in_features: tl.tensor, num_columns: tl.tensor,
    QUANT_TYPE: tl.constexpr, CODE_BITS: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each index and tile of BLOCK_K columns."""
    row = tl.program_id(0).to(tl.int64)
    k_start = tl.program_id(1) * BLOCK_K
    weight_row = (tl.load(indices_ptr + row) - first_index).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    is_in_shard = (weight_row >= 0) & (weight_row < out_features)
    weight_row = tl.where(is_in_shard, weight_row, 0)
    x = dequantize_tile(
        codes_ptr, scales_ptr, zeros_ptr, mins_ptr, super_scales_ptr, super_mins_ptr,
        weight_row, k_start, num_columns, QUANT_TYPE, CODE_BITS, GROUP_SIZE, BLOCK_K,
    )  # fmt: skip
    columns = k_start + tl.arange(0, BLOCK_K)[None, :]
    if input_perm_ptr is not None:
        columns = tl.load(input_perm_ptr + columns)
    out_ptrs = out_ptr + row * in_features + columns
    tl.store(out_ptrs, tl.where(is_in_shard, x * scale, 0), (columns >= 0) & (columns < in_features))


@triton.jit(do_not_specialize=["num_rows"])
def sort_rows_kernel(
    matrix_ids_ptr: tl.tensor, sorted_rows_ptr: tl.tensor, bucket_ends_ptr: tl.tensor,
    num_rows: tl.tensor, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort of the rows by matrix id. One program for each bucket: the id -1, and then each matrix."""
    matrix_id = tl.program_id(0) - 1
    lanes = tl.arange(0, BLOCK_M)
    num_earlier = tl.zeros((BLOCK_M,), tl.int32)
    for tile_start in range(0, num_rows, BLOCK_M):
        matrix_ids = tl.load(matrix_ids_ptr + tile_start + lanes, tile_start + lanes < num_rows, other=matrix_id)
        num_earlier += (matrix_ids < matrix_id).to(tl.int32)
    bucket_end = tl.sum(num_earlier)
    for tile_start in range(0, num_rows, BLOCK_M):
        matrix_ids = tl.load(matrix_ids_ptr + tile_start + lanes, tile_start + lanes < num_rows, other=-2)
        in_bucket = matrix_ids == matrix_id
        tl.store(sorted_rows_ptr + bucket_end + tl.cumsum(in_bucket.to(tl.int32)) - 1, tile_start + lanes, in_bucket)
        bucket_end += tl.sum(in_bucket.to(tl.int32))
    tl.store(bucket_ends_ptr + tl.program_id(0), bucket_end)


@triton.jit
def _find_tile_bucket(
    tile: tl.tensor, bucket_ends_ptr: tl.tensor, NUM_BUCKETS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's matrix id, its start in the sorted rows, and its bucket's end there. A surplus tile gets 0 for both."""
    buckets = tl.arange(0, triton.next_power_of_2(NUM_BUCKETS))
    ends = tl.load(bucket_ends_ptr + buckets, buckets < NUM_BUCKETS, other=0)
    starts = tl.load(bucket_ends_ptr + buckets - 1, (buckets > 0) & (buckets < NUM_BUCKETS), other=0)
    num_tiles = (ends - starts + BLOCK_M - 1) // BLOCK_M
    tile_in_bucket = tile - (tl.cumsum(num_tiles) - num_tiles)
    has_tile = (tile_in_bucket >= 0) & (tile_in_bucket < num_tiles)
    matrix_id = tl.sum(tl.where(has_tile, buckets, 0)) - 1
    tile_start = tl.sum(tl.where(has_tile, starts + tile_in_bucket * BLOCK_M, 0))
    bucket_end = tl.sum(tl.where(has_tile, ends, 0))
    return matrix_id, tile_start, bucket_end


@triton.jit(do_not_specialize=["num_rows", "rows_per_input"])
def matmul_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, scales_ptr: tl.tensor, zeros_ptr: tl.tensor,
    mins_ptr: tl.tensor, super_scales_ptr: tl.tensor, super_mins_ptr: tl.tensor, input_perm_ptr: tl.tensor,
    bias_ptr: tl.tensor, sorted_rows_ptr: tl.tensor, bucket_ends_ptr: tl.tensor,
    out_ptr: tl.tensor, partials_ptr: tl.tensor,
    num_rows: tl.tensor, rows_per_input: tl.tensor, x_stride: tl.tensor,
    out_features: tl.tensor, in_features: tl.tensor, num_columns: tl.tensor,
    QUANT_TYPE: tl.constexpr, CODE_BITS: tl.constexpr, GROUP_SIZE: tl.constexpr, NUM_BUCKETS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile of BLOCK_M rows and BLOCK_N outputs, and each split of K. A tile has one matrix.

    The weights are the left operand, which the tensor cores take from registers, and whose side must be the long one.
    """
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    split_len = tl.cdiv(num_columns, num_splits * BLOCK_K) * BLOCK_K
    split_start = split * split_len
    split_end = tl.minimum(split_start + split_len, num_columns)
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    # Outputs past the end repeat the last row of the weight, so that its loads need no mask.
    weight_rows = tl.minimum(outputs, out_features - 1).to(tl.int64)
    if sorted_rows_ptr is None:
        rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
        row_mask = rows < num_rows
        x_ptrs = x_ptr + rows.to(tl.int64) * x_stride
    else:
        matrix_id, tile_start, bucket_end = _find_tile_bucket(tl.program_id(0), bucket_ends_ptr, NUM_BUCKETS, BLOCK_M)
        if tile_start >= bucket_end:
            return
        sorted_indices = tile_start + tl.arange(0, BLOCK_M)[None, :]
        row_mask = sorted_indices < bucket_end
        rows = tl.load(sorted_rows_ptr + sorted_indices, row_mask, other=0)
        x_ptrs = x_ptr + (rows // rows_per_input).to(tl.int64) * x_stride
        weight_rows += matrix_id.to(tl.int64) * out_features
        split_end = tl.where(matrix_id < 0, 0, split_end)  # rows with no matrix skip the loop and get zeros
        if input_perm_ptr is not None:
            input_perm_ptr += matrix_id * num_columns

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k_start in range(split_start, split_end, BLOCK_K):
        columns = k_start + tl.arange(0, BLOCK_K)
        if QUANT_TYPE is None:
            weight_ptrs = weight_ptr + weight_rows * num_columns + columns[None, :]
            weight = tl.load(weight_ptrs, (columns < num_columns)[None, :], other=0)
        else:
            weight = dequantize_tile(
                weight_ptr, scales_ptr, zeros_ptr, mins_ptr, super_scales_ptr, super_mins_ptr,
                weight_rows, k_start, num_columns, QUANT_TYPE, CODE_BITS, GROUP_SIZE, BLOCK_K,
            )  # fmt: skip
        if input_perm_ptr is None:
            column_mask = columns < in_features
        else:
            columns = tl.load(input_perm_ptr + columns)
            column_mask = columns >= 0
        x = tl.load(x_ptrs + columns[:, None], row_mask & column_mask[:, None], other=0)
        acc = tl.dot(weight.to(x.dtype), x, acc, input_precision="ieee")

    if bias_ptr is not None:
        acc += tl.load(bias_ptr + outputs, (outputs < out_features) & (split == 0), other=0).to(tl.float32)
    if num_splits == 1:
        out_ptrs = out_ptr + rows.to(tl.int64) * out_features + outputs
        tl.store(out_ptrs, acc, row_mask & (outputs < out_features))
    else:
        partial_ptrs = partials_ptr + (rows * num_splits + split) * out_features + outputs
        tl.store(partial_ptrs, acc, row_mask & (outputs < out_features))
