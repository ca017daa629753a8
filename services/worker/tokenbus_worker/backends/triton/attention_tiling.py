"""The tiles of the attention kernel for a model's heads on a given GPU.

They are chosen from the compiler's reports, so that they fit in registers and shared memory. They are not timed.
"""

from dataclasses import dataclass, replace
from functools import cache

from tokenbus_worker.backends.interface import HeadConfig
from tokenbus_worker.backends.triton.target import Target
from tokenbus_worker.backends.triton.tiling import MAX_REGISTERS, MIN_BLOCK, block_for

MIN_SEGMENT_LEN = 256
MIN_KV_TILES_PER_SEGMENT = 8  # the pipeline of loads starts anew in each segment
MAX_SEGMENTS_PER_WINDOW = 64
SMALL_SHARED_MEMORY_STAGES = 3
FALLBACK_TILE_BYTES = 8 << 10  # for fp32, and for heads wider than any in the tables
WIDE_MMA_ROWS = 64  # the fewest rows for which Triton takes the tensor-core instructions of sm_90 and sm_100


@dataclass(frozen=True)
class AttentionTiling:
    block_m: int  # queries in a tile
    block_kv: int  # positions in one iteration of the loop
    num_warps: int
    num_stages: int  # The block table's load takes half of them, so 3 and 5 are one and two KV tiles ahead.
    programs_per_sm: int = 4  # contexts are split until each multiprocessor has about this many programs
    # Whether a branch skips the mask of a wholly visible KV tile. With the older tensor-core instructions, a branch
    # between the two matmuls makes Triton give them different layouts.
    skips_masks: bool = False
    max_registers: int | None = None  # of a thread


# All three tables are by BLOCK_D, for 16-bit queries. The inner keys are major compute capabilities, and 8 stands for
# every GPU that is not listed.
DECODE_TILINGS = {
    64: AttentionTiling(16, 64, num_warps=4, num_stages=5),
    128: AttentionTiling(16, 64, num_warps=4, num_stages=5),
    256: AttentionTiling(16, 32, num_warps=4, num_stages=5),
    512: AttentionTiling(16, 32, num_warps=8, num_stages=3),
}
PREFILL_TILINGS = {
    64: {8: AttentionTiling(128, 64, num_warps=8, num_stages=5)},
    128: {8: AttentionTiling(128, 64, num_warps=8, num_stages=5)},
    256: {
        8: AttentionTiling(32, 32, num_warps=4, num_stages=3),
        9: AttentionTiling(128, 32, num_warps=8, num_stages=3),
        10: AttentionTiling(64, 32, num_warps=8, num_stages=3),
    },
    512: {
        8: AttentionTiling(32, 32, num_warps=8, num_stages=3),
        9: AttentionTiling(64, 16, num_warps=8, num_stages=3),
    },
}
# These hold two accumulators: one for the current segment, and one for the segments before it.
DETERMINISTIC_TILINGS = {
    64: {8: AttentionTiling(64, 64, num_warps=4, num_stages=3)},
    128: {
        8: AttentionTiling(32, 64, num_warps=4, num_stages=3),
        9: AttentionTiling(64, 64, num_warps=4, num_stages=3),
        10: AttentionTiling(64, 32, num_warps=4, num_stages=5),
    },
    256: {8: AttentionTiling(32, 32, num_warps=8, num_stages=3)},
    512: {8: AttentionTiling(16, 32, num_warps=8, num_stages=3)},
}


@cache
def dim_blocks(heads: HeadConfig) -> tuple[int, int]:
    """BLOCK_D and BLOCK_TAIL. Only a latent head has a tail."""
    block_d = block_for(heads.head_dim)
    tail_dims = heads.head_dim - block_d // 2
    if heads.is_latent and block_for(tail_dims) < block_d // 2:
        return block_d // 2, block_for(tail_dims)
    return block_d, 0


@cache
def attention_tilings(
    heads: HeadConfig, itemsize: int, is_8_bit_cache: bool, target: Target
) -> tuple[AttentionTiling, AttentionTiling]:
    """The tilings for decode and for prefill. `itemsize` is that of the queries.

    A deterministic target has one for both. Every row then goes through the same machine code, whereas another shape
    of tile would change the tensor-core instruction and the order of the sums.
    """
    block_d, _ = dim_blocks(heads)
    if itemsize == 4 or block_d > max(DECODE_TILINGS):
        side = max(MIN_BLOCK, min(64, FALLBACK_TILE_BYTES // (block_d * itemsize)))
        tiling = AttentionTiling(side, side, num_warps=8, num_stages=2, max_registers=MAX_REGISTERS)
        return tiling, tiling

    width = max(block_d, min(DECODE_TILINGS))
    by_major = (DETERMINISTIC_TILINGS if target.is_deterministic else PREFILL_TILINGS)[width]
    # Widening 8-bit codes takes registers too, which the largest tilings do not have to spare.
    major = 8 if is_8_bit_cache and width == 512 else target.capability // 10
    prefill = _fit(by_major.get(major, by_major[8]), target)
    if is_8_bit_cache and width == 128 and not prefill.skips_masks:
        prefill = replace(prefill, block_kv=prefill.block_kv // 2)

    decode = _fit(DECODE_TILINGS[width], target)
    one_token_fills_a_tile = heads.num_heads // heads.num_kv_heads >= prefill.block_m
    if target.is_deterministic or one_token_fills_a_tile:
        return prefill, prefill
    return decode, replace(prefill, programs_per_sm=1)


def _fit(tiling: AttentionTiling, target: Target) -> AttentionTiling:
    if target.has_small_shared_memory:
        tiling = replace(tiling, num_stages=min(tiling.num_stages, SMALL_SHARED_MEMORY_STAGES))
    has_wide_mma = target.has_async_mma and tiling.block_m >= WIDE_MMA_ROWS
    return replace(tiling, skips_masks=has_wide_mma)


def segment_len(tiling: AttentionTiling, sliding_window: int | None) -> int:
    """The length of the first segments, for batch invariance. It is a multiple of `block_kv`."""
    window_share = block_for((sliding_window or 0) // MAX_SEGMENTS_PER_WINDOW)
    return max(MIN_SEGMENT_LEN, MIN_KV_TILES_PER_SEGMENT * tiling.block_kv, window_share)
