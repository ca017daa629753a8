"""Launching the attention kernels: their grids, their splits of a long context, and merging those."""

import torch
from torch import Tensor

from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import AttentionParams, HeadConfig, KVCache, RopeParams
from tokenbus_worker.backends.triton.attention import NUM_PARTIAL_EXTRAS, merge_splits_kernel, paged_attention_kernel
from tokenbus_worker.backends.triton.latent_attention import latent_attention_kernel
from tokenbus_worker.backends.triton.rope import rope_and_cache_kernel
from tokenbus_worker.backends.triton.target import Target
from tokenbus_worker.backends.triton.tiling import MAX_KV_SPLITS, MIN_BLOCK, attention_tiling, block_for


def launch_rope_and_cache(batch: Batch, qkv: Tensor, params: RopeParams, cache: KVCache) -> None:
    heads = cache.heads
    block_h = 8 if heads.head_dim <= 256 else 2
    num_head_tiles = cdiv(heads.num_heads, block_h)
    if qkv.shape[1] > heads.q_size:
        num_head_tiles += cdiv(heads.num_kv_heads, block_h)
    rope_and_cache_kernel[batch.num_tokens, num_head_tiles](
        qkv_ptr=qkv,
        k_cache_ptr=cache.keys,
        v_cache_ptr=cache.values,
        kv_scales_ptr=cache.scales,
        cos_sin_ptr=params.cos_sin_cache,
        q_norm_ptr=params.q_norm_weight,
        k_norm_ptr=params.k_norm_weight,
        v_norm_ptr=params.v_norm_weight,
        epsilon=params.epsilon,
        q_scales_ptr=params.q_scales,
        slots_ptr=batch.slots,
        positions_ptr=batch.positions,
        block_tables_ptr=batch.block_tables,
        block_table_stride=batch.block_tables.stride(0),
        QKV_STRIDE=qkv.stride(0),
        NUM_HEADS=heads.num_heads,
        NUM_KV_HEADS=heads.num_kv_heads,
        HEAD_DIM=heads.head_dim,
        ROTARY_DIM=0 if params.cos_sin_cache is None else params.cos_sin_cache.shape[1],
        BLOCK_D=block_for(heads.head_dim),
        BLOCK_H=block_h,
        IS_LATENT=heads.is_latent,
        num_warps=2,
    )


def launch_paged_attention(
    batch: Batch, qkv: Tensor, cache: KVCache, params: AttentionParams, target: Target
) -> Tensor:
    heads = cache.heads
    is_decode = batch.is_decode
    tiling = attention_tiling(heads, qkv.dtype, target.shared_memory_bytes, is_decode)
    block_d = block_for(heads.head_dim)
    tokens_per_tile = tiling.block_m // (heads.num_heads // heads.num_kv_heads)
    num_tiles = batch.num_tokens if is_decode else batch.num_tokens // tokens_per_tile + batch.num_seqs
    programs_per_split = num_tiles * heads.num_kv_heads
    num_splits = min(MAX_KV_SPLITS, cdiv(tiling.programs_per_sm * target.num_sms, programs_per_split))

    out, partials = _allocate_attention_outputs(qkv, heads, num_splits)
    paged_attention_kernel[programs_per_split, num_splits](
        qkv_ptr=qkv,
        k_cache_ptr=cache.keys,
        v_cache_ptr=cache.values,
        kv_scales_ptr=cache.scales,
        sinks_ptr=params.sinks,
        out_ptr=out,
        partials_ptr=partials,
        slots_ptr=batch.slots,
        positions_ptr=batch.positions,
        query_start_loc_ptr=batch.query_start_loc,
        block_tables_ptr=batch.block_tables,
        block_table_stride=batch.block_tables.stride(0),
        num_seqs=batch.num_seqs,
        scale=float(params.softcap or params.scale),
        QKV_ROW_PADDING=qkv.stride(0) - heads.qkv_size,
        NUM_HEADS=heads.num_heads,
        NUM_KV_HEADS=heads.num_kv_heads,
        HEAD_DIM=heads.head_dim,
        BLOCK_D=block_d,
        BLOCK_M=tiling.block_m,
        BLOCK_KV=tiling.block_kv,
        SLIDING_WINDOW=params.sliding_window or None,
        SOFTCAP_SCALE=params.scale / params.softcap if params.softcap else None,
        IS_DECODE=is_decode,
        IS_BIDIRECTIONAL=params.is_bidirectional,
        num_warps=4,
        num_stages=tiling.num_stages,
    )
    return _merge_splits(out, partials, heads, num_splits)


def launch_latent_attention(batch: Batch, qkv: Tensor, cache: KVCache, scale: float, target: Target) -> Tensor:
    heads = cache.heads
    num_head_tiles = cdiv(heads.num_heads, MIN_BLOCK)
    num_splits = min(MAX_KV_SPLITS, cdiv(target.num_sms, batch.num_tokens * num_head_tiles))
    block_d = block_for(heads.head_dim)
    block_front = block_for(block_d // 2)
    out, partials = _allocate_attention_outputs(qkv, heads, num_splits)
    latent_attention_kernel[batch.num_tokens, num_head_tiles, num_splits](
        q_ptr=qkv,
        cache_ptr=cache.keys,
        kv_scales_ptr=cache.scales,
        out_ptr=out,
        partials_ptr=partials,
        slots_ptr=batch.slots,
        positions_ptr=batch.positions,
        block_tables_ptr=batch.block_tables,
        block_table_stride=batch.block_tables.stride(0),
        scale=float(scale),
        Q_STRIDE=qkv.stride(0),
        NUM_HEADS=heads.num_heads,
        HEAD_DIM=heads.head_dim,
        BLOCK_D=block_d,
        BLOCK_FRONT=block_front,
        BLOCK_BACK=block_for(max(1, heads.head_dim - block_front)),
        BLOCK_H=MIN_BLOCK,
        BLOCK_KV=64 // qkv.dtype.itemsize,
        num_warps=4,
        num_stages=2,
    )
    return _merge_splits(out, partials, heads, num_splits)


def _allocate_attention_outputs(qkv: Tensor, heads: HeadConfig, num_splits: int) -> tuple[Tensor, Tensor]:
    """The result, and room for the partial results of the splits."""
    num_tokens = qkv.shape[0]
    partial_size = block_for(heads.head_dim) + NUM_PARTIAL_EXTRAS
    partials_size = num_tokens * heads.num_heads * num_splits * partial_size if num_splits > 1 else 4
    return qkv.new_empty(num_tokens, heads.q_size), qkv.new_empty(partials_size, dtype=torch.float32)


def _merge_splits(out: Tensor, partials: Tensor, heads: HeadConfig, num_splits: int) -> Tensor:
    if num_splits > 1:
        block_d = block_for(heads.head_dim)
        merge_splits_kernel[out.shape[0] * heads.num_heads,](
            partials, out, num_splits, HEAD_DIM=heads.head_dim, BLOCK_D=block_d, MAX_SPLITS=MAX_KV_SPLITS
        )
    return out
