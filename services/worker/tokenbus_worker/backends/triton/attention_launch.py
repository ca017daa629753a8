"""Launching the attention kernels. No grid or buffer depends on a sequence's length, so a graph can capture them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import AttentionParams, HeadConfig, KVCache, RopeParams
from tokenbus_worker.backends.triton.attention import NUM_PARTIAL_EXTRAS, merge_splits_kernel, paged_attention_kernel
from tokenbus_worker.backends.triton.attention_plan import PLAN_ENTRY_SIZE, plan_attention_kernel
from tokenbus_worker.backends.triton.attention_tiling import AttentionTiling, attention_tilings, dim_blocks, segment_len
from tokenbus_worker.backends.triton.rope import rope_and_cache_kernel
from tokenbus_worker.backends.triton.target import Target
from tokenbus_worker.backends.triton.tiling import block_for

MAX_DECODE_TILES = 2  # A sequence whose queries fit in this many decode tiles takes those, as a verified draft may.
MAX_SPLITS_PER_TILE = 128  # on average; there is no room for more
MERGE_ELEMENTS = 512  # of `acc`, in one program of the merge


@dataclass(frozen=True)
class AttentionPlan:
    """Work items on the device, as `attention_plan.py` lays them out, and the host's bounds on their numbers."""

    entries: Tensor
    tiling: AttentionTiling
    segment_len: int | None  # None, unless the target is deterministic
    max_items: int
    max_split_items: int
    max_merges: int
    max_tile_queries: int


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
        rope_offsets_ptr=batch.rope_offsets,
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
    decode_tiling, prefill_tiling = attention_tilings(heads, qkv.dtype.itemsize, cache.scales is not None, target)
    if batch.is_decode:
        passes = [(decode_tiling, range(1, 2))]
    elif decode_tiling == prefill_tiling:
        passes = [(prefill_tiling, range(1, batch.num_tokens + 1))]
    else:
        queries_per_kv = heads.num_heads // heads.num_kv_heads
        min_prefill_len = max(1, MAX_DECODE_TILES * decode_tiling.block_m // queries_per_kv) + 1
        # Both passes run even if the step is too small for a prefill tile, so that any mixed step compiles both.
        prefill_lens = range(min_prefill_len, max(min_prefill_len, batch.num_tokens) + 1)
        passes = [(decode_tiling, range(1, min_prefill_len)), (prefill_tiling, prefill_lens)]

    out = qkv.new_empty(batch.num_tokens, heads.q_size)
    for tiling, query_lens in passes:
        plan = plan_attention(batch, query_lens, heads, params, tiling, target)
        _run_plan(plan, batch, qkv, cache, params, target, out)
    return out


def plan_attention(
    batch: Batch, query_lens: range, heads: HeadConfig, params: AttentionParams, tiling: AttentionTiling, target: Target
) -> AttentionPlan:
    """Plan the sequences whose number of rows is in `query_lens`."""
    queries_per_kv = heads.num_heads // heads.num_kv_heads
    max_seqs = min(batch.num_seqs, cdiv(batch.num_tokens, query_lens[0]))
    max_seq_queries = query_lens[-1] * queries_per_kv
    max_tiles = min(
        max_seqs * cdiv(max_seq_queries, tiling.block_m),
        batch.num_tokens * queries_per_kv // tiling.block_m + max_seqs,
    )
    wanted_items = cdiv(tiling.programs_per_sm * target.num_sms, heads.num_kv_heads)
    # Even splits number less than twice the wanted items. Segments can be shorter than those, and get more room.
    room_factor = 4 if target.is_deterministic else 2
    max_split_items = min(room_factor * wanted_items, max_tiles * MAX_SPLITS_PER_TILE)
    max_items = max_tiles + max_split_items
    max_merges = min(max_tiles, wanted_items)
    plan = AttentionPlan(
        entries=batch.positions.new_empty(1 + max_items + max_merges, PLAN_ENTRY_SIZE),
        tiling=tiling,
        segment_len=segment_len(tiling, params.sliding_window) if target.is_deterministic else None,
        max_items=max_items,
        max_split_items=max_split_items,
        max_merges=max_merges,
        max_tile_queries=min(tiling.block_m, max_seq_queries),
    )
    plan_attention_kernel[batch.num_seqs,](
        plan_ptr=plan.entries,
        query_start_loc_ptr=batch.query_start_loc,
        positions_ptr=batch.positions,
        slots_ptr=batch.slots,
        num_seqs=batch.num_seqs,
        min_query_len=query_lens[0],
        max_query_len=query_lens[-1],
        wanted_items=wanted_items,
        max_split_items=max_split_items,
        max_items=max_items,
        QUERIES_PER_KV=queries_per_kv,
        BLOCK_M=tiling.block_m,
        BLOCK_KV=tiling.block_kv,
        SEGMENT_LEN=plan.segment_len,
        SLIDING_WINDOW=params.sliding_window or None,
        IS_BIDIRECTIONAL=params.is_bidirectional,
    )
    return plan


def _run_plan(
    plan: AttentionPlan, batch: Batch, qkv: Tensor, cache: KVCache, params: AttentionParams, target: Target, out: Tensor
) -> None:
    """Write the planned sequences' rows of `out`."""
    heads = cache.heads
    tiling = plan.tiling
    block_d, block_tail = dim_blocks(heads)
    num_partials = plan.max_split_items * heads.num_kv_heads * tiling.block_m
    partials = qkv.new_empty(num_partials, block_d + block_tail + NUM_PARTIAL_EXTRAS, dtype=torch.float32)
    shared_arguments = {
        "sinks_ptr": params.sinks,
        "out_ptr": out,
        "partials_ptr": partials,
        "plan_ptr": plan.entries,
        "NUM_HEADS": heads.num_heads,
        "NUM_KV_HEADS": heads.num_kv_heads,
        "HEAD_DIM": heads.head_dim,
        "BLOCK_M": tiling.block_m,
        "BLOCK_D": block_d,
        "BLOCK_TAIL": block_tail,
        "enable_fp_fusion": False,
    }
    paged_attention_kernel[plan.max_items * heads.num_kv_heads,](
        qkv_ptr=qkv,
        k_cache_ptr=cache.keys,
        v_cache_ptr=cache.values,
        kv_scales_ptr=cache.scales,
        block_tables_ptr=batch.block_tables,
        block_table_stride=batch.block_tables.stride(0),
        scale=float(params.softcap or params.scale),
        QKV_STRIDE=qkv.stride(0),
        BLOCK_KV=tiling.block_kv,
        SEGMENT_LEN=plan.segment_len,
        SLIDING_WINDOW=params.sliding_window or None,
        SOFTCAP_SCALE=params.scale / params.softcap if params.softcap else None,
        IS_BIDIRECTIONAL=params.is_bidirectional,
        IS_LATENT=heads.is_latent,
        HAS_FP8=target.has_fp8,
        SKIPS_MASKS=tiling.skips_masks,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        maxnreg=tiling.max_registers,
        **shared_arguments,
    )
    # The interpreter's time goes by the number of programs, and not by their size.
    block_merge = tiling.block_m if target.is_interpreted else min(tiling.block_m, cdiv(MERGE_ELEMENTS, block_d))
    merge_splits_kernel[plan.max_merges, heads.num_kv_heads, cdiv(plan.max_tile_queries, block_merge)](
        max_items=plan.max_items,
        BLOCK_MERGE=block_merge,
        HAS_KV_SCALES=cache.scales is not None,
        **shared_arguments,
    )
