"""How a grouped matmul finds the rows that share a matrix, inside Triton kernels."""

import triton
import triton.language as tl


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


@triton.jit
def find_sorted_rows(
    tile: tl.tensor, sorted_rows_ptr: tl.tensor, bucket_ends_ptr: tl.tensor,
    NUM_BUCKETS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's matrix id, its rows, their mask, and whether the tile is surplus."""
    matrix_id, tile_start, bucket_end = _find_tile_bucket(tile, bucket_ends_ptr, NUM_BUCKETS, BLOCK_M)
    sorted_indices = tile_start + tl.arange(0, BLOCK_M)
    row_mask = sorted_indices < bucket_end
    rows = tl.load(sorted_rows_ptr + sorted_indices, row_mask, other=0)
    return matrix_id, rows, row_mask, tile_start >= bucket_end


@triton.jit
def find_unsorted_rows(
    tile: tl.tensor, matrix_ids_ptr: tl.tensor, num_rows: tl.tensor, BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The same for up to BLOCK_M rows, with a tile for each. The first row of a matrix takes all of its rows."""
    rows = tl.arange(0, BLOCK_M)
    matrix_id = tl.load(matrix_ids_ptr + tile)
    row_mask = tl.load(matrix_ids_ptr + rows, rows < num_rows, other=-2) == matrix_id
    first_row = tl.min(tl.where(row_mask, rows, BLOCK_M))
    return matrix_id, rows, row_mask, first_row != tile
