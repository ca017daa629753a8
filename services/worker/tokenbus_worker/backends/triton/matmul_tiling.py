"""How a matmul is cut into tiles, and how its sum over K is cut into splits and segments.

The sizes follow from registers and shared memory, and have not been tuned on a GPU.

In deterministic mode, a matrix's shape alone cuts K into segments. Each is summed from zero, and the segments' sums are
added in order. Few rows give every segment a program of its own, and many rows fold them within one program. Every tile
of a matrix has the same BLOCK_K and compiles to the same kind of tensor-core instruction.
"""

from dataclasses import dataclass, replace

import torch

from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.interface import Matrix
from tokenbus_worker.backends.triton.packing import QUANTIZED_BLOCK_K, has_channel_scales
from tokenbus_worker.backends.triton.target import Target
from tokenbus_worker.backends.triton.tiling import block_for

# The most rows, for each matrix of a stack, that take the small and the medium tile. More take the large one.
SMALL_TILE_ROWS = 16
MEDIUM_TILE_ROWS = 64
NARROW_BLOCK_N = 64  # the least that the tensor cores of sm_90 and sm_100 take at their full rate
INTERPRETED_BLOCK_N = 4096  # for an LM head, since the interpreter's time goes by the number of programs
DENSE_BLOCK_K = 64
ALIGNED_COLUMNS = 16  # Triton loads rows in vectors only if their length is a multiple of this
MAX_K_SPLITS = 16
MIN_K_TILES_PER_SPLIT = 2
PROGRAMS_FOR_ONE_TOKEN = 256  # K has as many segments as give one token about this many programs
MATRICES_FOR_ONE_TOKEN = 4  # of a stack


@dataclass(frozen=True)
class Tile:
    block_m: int  # rows
    block_n: int  # outputs
    num_warps: int
    num_stages: int
    programs_per_sm: int  # K is split until each multiprocessor has about this many programs


@dataclass(frozen=True)
class MatmulTiling:
    tile: Tile
    block_k: int
    num_m_tiles: int
    num_splits: int  # programs that share a tile's sum
    k_tiles_per_split: int
    k_tiles_per_segment: int | None  # None if a split is one running sum
    is_deterministic: bool


def matmul_tiling(
    matrix: Matrix, num_rows: int, x_dtype: torch.dtype, is_grouped: bool, target: Target
) -> MatmulTiling:
    num_matrices = matrix.weight.shape[0] if is_grouped else 1
    block_k = QUANTIZED_BLOCK_K if matrix.quant else min(DENSE_BLOCK_K, block_for(matrix.in_features))
    num_k_tiles = cdiv(matrix.quant.num_columns if matrix.quant else matrix.in_features, block_k)
    num_segments = _count_segments(matrix, num_k_tiles, is_grouped) if target.is_deterministic else 1

    tile = _choose_tile(matrix, cdiv(num_rows, num_matrices), x_dtype, is_grouped, num_segments > 1, target)
    if target.is_interpreted and matrix.out_features > INTERPRETED_BLOCK_N:
        tile = replace(tile, block_n=INTERPRETED_BLOCK_N)
    num_m_tiles = cdiv(num_rows, tile.block_m)
    if is_grouped:
        num_m_tiles = min(num_rows, num_m_tiles + num_matrices)  # every bucket but one may add a partial tile
    num_tiles = num_m_tiles * cdiv(matrix.out_features, tile.block_n)
    num_splits = _limit_splits(tile.programs_per_sm * target.num_sms // num_tiles, num_k_tiles)
    if target.is_deterministic and num_splits > 1:
        num_splits = num_segments

    k_tiles_per_split = cdiv(num_k_tiles, num_splits)
    return MatmulTiling(
        tile=tile,
        block_k=block_k,
        num_m_tiles=num_m_tiles,
        num_splits=cdiv(num_k_tiles, k_tiles_per_split),
        k_tiles_per_split=k_tiles_per_split,
        k_tiles_per_segment=cdiv(num_k_tiles, num_segments) if num_segments > 1 else None,
        is_deterministic=target.is_deterministic,
    )


def _count_segments(matrix: Matrix, num_k_tiles: int, is_grouped: bool) -> int:
    num_tiles = cdiv(matrix.out_features, NARROW_BLOCK_N) * (MATRICES_FOR_ONE_TOKEN if is_grouped else 1)
    return _limit_splits(PROGRAMS_FOR_ONE_TOKEN // num_tiles, num_k_tiles)


def _limit_splits(num_splits: int, num_k_tiles: int) -> int:
    return max(1, min(num_splits, MAX_K_SPLITS, num_k_tiles // MIN_K_TILES_PER_SPLIT))


def _choose_tile(
    matrix: Matrix, rows_per_matrix: int, x_dtype: torch.dtype, is_grouped: bool, has_segments: bool, target: Target
) -> Tile:
    narrow_block_n = min(NARROW_BLOCK_N, block_for(matrix.out_features))
    if x_dtype == torch.float32:  # No tensor core takes it, so a thread holds its operands in registers.
        return Tile(SMALL_TILE_ROWS, narrow_block_n, num_warps=4, num_stages=2, programs_per_sm=4)
    gathers_columns = is_grouped and matrix.input_perm is not None
    if rows_per_matrix <= SMALL_TILE_ROWS or gathers_columns:
        return Tile(SMALL_TILE_ROWS, narrow_block_n, num_warps=4, num_stages=4, programs_per_sm=4)
    # The large tile spills if it must load each element by itself, as for a patch embedding.
    is_unaligned = matrix.quant is None and matrix.in_features % ALIGNED_COLUMNS != 0
    if rows_per_matrix <= MEDIUM_TILE_ROWS or matrix.out_features <= NARROW_BLOCK_N or is_unaligned:
        return Tile(MEDIUM_TILE_ROWS, narrow_block_n, num_warps=4, num_stages=3, programs_per_sm=2)
    return _large_tile(matrix, x_dtype, has_segments, target)


def _large_tile(matrix: Matrix, x_dtype: torch.dtype, has_segments: bool, target: Target) -> Tile:
    """A thread has room for 128 sums. Folding segments takes a second set of them, and so does scaling FP8."""
    tile = Tile(block_m=128, block_n=128, num_warps=8, num_stages=3, programs_per_sm=1)
    is_fp8 = x_dtype == torch.float8_e4m3fn
    dequantizes = matrix.quant is not None and not is_fp8
    has_block_scales = is_fp8 and not has_channel_scales(matrix)
    if dequantizes or has_block_scales:
        has_super_blocks = matrix.quant is not None and matrix.quant.super_scales is not None
        if has_segments or has_super_blocks or not target.has_async_mma:
            tile = replace(tile, block_m=64)
    elif target.has_async_mma:
        tile = replace(tile, block_n=128 if has_segments or is_fp8 else 256, num_stages=4)
    if is_fp8 and target.capability != 90:  # On the other GPUs, the scales of 128 rows spill.
        tile = replace(tile, block_m=64)
    if matrix.quant and target.has_small_shared_memory:
        tile = replace(tile, num_stages=2)
    return tile
