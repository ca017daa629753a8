"""How the triton backend cuts attention and matmuls into tiles and splits, for a given GPU.

An eager step asks at every launch, so the functions of a model's few fixed shapes are cached.
"""

from dataclasses import dataclass
from functools import cache

import torch

from tokenbus_worker.backends.interface import HeadConfig

MIN_BLOCK = 16  # tl.dot takes no side below this
MAX_KV_SPLITS = 32
MAX_K_SPLITS = 16
MATMUL_PROGRAMS_PER_SM = 4  # K is split until each multiprocessor has about this many programs
KV_TILE_BYTES = 16 << 10
Q_TILE_BYTES = 32 << 10
THREE_STAGE_SHARED_MEMORY_BYTES = 160 << 10


@dataclass(frozen=True)
class AttentionTiling:
    block_m: int  # queries in a tile
    block_kv: int  # positions in one iteration of the loop
    num_stages: int
    programs_per_sm: int  # contexts are split until each multiprocessor has this many programs


@cache
def attention_tiling(
    heads: HeadConfig, dtype: torch.dtype, shared_memory_bytes: int, is_decode: bool
) -> AttentionTiling:
    """Tuned on an H100 for 16-bit heads of 128 dims, and scaled down for wider heads and smaller GPUs."""
    min_block_m = block_for(heads.num_heads // heads.num_kv_heads)  # the queries of one token and KV head
    head_bytes = block_for(heads.head_dim) * dtype.itemsize
    block_kv = max(MIN_BLOCK, min(64, KV_TILE_BYTES // head_bytes))
    num_stages = 3 if shared_memory_bytes >= THREE_STAGE_SHARED_MEMORY_BYTES else 2
    if is_decode:
        return AttentionTiling(min_block_m, block_kv, num_stages, programs_per_sm=2)
    block_m = max(min_block_m, min(128, Q_TILE_BYTES // head_bytes))
    return AttentionTiling(block_m, block_kv, num_stages, programs_per_sm=1)


def count_k_splits(num_columns: int, block_k: int, num_tiles: int, num_sms: int) -> int:
    """Enough splits to fill the GPU, as long as each has two iterations of the loop."""
    max_useful_splits = num_columns // (2 * block_k)
    splits_to_fill_gpu = MATMUL_PROGRAMS_PER_SM * num_sms // num_tiles
    return max(1, min(MAX_K_SPLITS, max_useful_splits, splits_to_fill_gpu))


@cache
def block_for(size: int) -> int:
    """The smallest side of a tile that holds `size` elements. It is a power of two."""
    return max(MIN_BLOCK, 1 << (size - 1).bit_length())
