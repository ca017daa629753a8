"""The Triton kernels that write rows of a quantized matrix out as floats."""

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


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def widen_kernel(
    codes_ptr: tl.tensor, scales_ptr: tl.tensor, zeros_ptr: tl.tensor, mins_ptr: tl.tensor,
    super_scales_ptr: tl.tensor, super_mins_ptr: tl.tensor, out_ptr: tl.tensor,
    first_row: tl.tensor, num_rows: tl.tensor, num_columns: tl.tensor,
    QUANT_TYPE: tl.constexpr, CODE_BITS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile of BLOCK_K columns and BLOCK_N rows. The columns keep their order and padding."""
    k_start = tl.program_id(0) * BLOCK_K
    rows = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]).to(tl.int64)
    weight = dequantize_tile(
        codes_ptr, scales_ptr, zeros_ptr, mins_ptr, super_scales_ptr, super_mins_ptr,
        first_row + tl.minimum(rows, num_rows - 1), k_start, num_columns, QUANT_TYPE, CODE_BITS, GROUP_SIZE, BLOCK_K,
    )  # fmt: skip
    tl.store(out_ptr + rows * num_columns + k_start + tl.arange(0, BLOCK_K)[None, :], weight, rows < num_rows)
