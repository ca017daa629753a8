"""The Triton kernels of paged attention: one that computes the work items of a plan, and one that merges splits.

The softmax is online and in base 2. Its state is `acc`, `row_max` and `row_sum`. A split stores that state as a partial
result for each query, laid out as [acc: BLOCK_D + BLOCK_TAIL | row_max | row_sum | padding].

A latent head's last BLOCK_TAIL dims are held apart from the others, so that 576 dims are not padded to 1024. Where
there is no tail, BLOCK_TAIL is 0 and the `tail` variables are unused scalars.

Both kernels are compiled without contraction into FMAs, so that `_merge` and `_store_output` round alike in each.
"""

import triton
import triton.language as tl

from tokenbus_worker.backends.triton.attention_plan import (
    FIRST_ITEM,
    FIRST_POSITION,
    FIRST_QUERY,
    FIRST_ROW,
    KV_END,
    KV_START,
    NUM_ITEMS,
    NUM_MERGES,
    NUM_SPLIT_ITEMS,
    NUM_SPLITS,
    QUERY_LEN,
    SLOT,
    entry_at,
    segment_at,
    segment_start,
)
from tokenbus_worker.backends.triton.dot import dot
from tokenbus_worker.backends.triton.quantization import widen_kv
from tokenbus_worker.backends.triton.rope import PAGE_SIZE

LOG2_E = tl.constexpr(1.4426950408889634)
NUM_PARTIAL_EXTRAS = 4  # row_max, row_sum, and padding to 16 bytes
PARTIAL_EXTRAS = tl.constexpr(NUM_PARTIAL_EXTRAS)
EMPTY_MAX = tl.constexpr(-1e30)  # the `row_max` of no scores; it is finite, so that subtracting it gives no NaN
# A probability times the scale of an 8-bit value would often be subnormal in fp16, so `acc` carries this factor.
V_SCALE_GAIN = tl.constexpr(64.0)
MERGE_UNROLL = tl.constexpr(8)  # so that the loads of several partial results can overlap


@triton.jit
def _empty_state(
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_TAIL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    acc = tl.full((BLOCK_M, BLOCK_D), 0, tl.float32)
    acc_tail = tl.full((BLOCK_M, BLOCK_TAIL), 0, tl.float32) if BLOCK_TAIL else tl.full((), 0, tl.float32)
    return acc, acc_tail, tl.full((BLOCK_M,), EMPTY_MAX, tl.float32), tl.full((BLOCK_M,), 0, tl.float32)


@triton.jit
def _merge(
    acc: tl.tensor, acc_tail: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    next_acc: tl.tensor, next_tail: tl.tensor, next_max: tl.tensor, next_sum: tl.tensor, BLOCK_TAIL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The state over the positions of both. Merging with an empty state changes no bit of the other."""
    new_max = tl.maximum(row_max, next_max)
    weight = tl.exp2(row_max - new_max)
    next_weight = tl.exp2(next_max - new_max)
    acc = acc * weight[:, None] + next_acc * next_weight[:, None]
    if BLOCK_TAIL:
        acc_tail = acc_tail * weight[:, None] + next_tail * next_weight[:, None]
    return acc, acc_tail, new_max, row_sum * weight + next_sum * next_weight


@triton.jit
def _store_output(
    acc: tl.tensor, acc_tail: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    out_ptr: tl.tensor, sinks_ptr: tl.tensor, rows: tl.tensor, heads: tl.tensor, query_mask: tl.tensor,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_TAIL: tl.constexpr,
    HAS_KV_SCALES: tl.constexpr,
) -> None:  # fmt: skip
    if sinks_ptr is not None:  # the limit keeps the sum finite, and the output is zero in any case
        row_sum += tl.exp2(tl.minimum(tl.load(sinks_ptr + heads).to(tl.float32) * LOG2_E - row_max, 100.0))
    if HAS_KV_SCALES:
        row_sum *= V_SCALE_GAIN
    factor = (1.0 / tl.where(query_mask, row_sum, 1.0))[:, None]
    out_ptrs = out_ptr + ((rows.to(tl.int64) * NUM_HEADS + heads) * HEAD_DIM)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    tl.store(out_ptrs + dims, acc * factor, query_mask[:, None] & (dims < HEAD_DIM))
    if BLOCK_TAIL:
        tail_dims = BLOCK_D + tl.arange(0, BLOCK_TAIL)[None, :]
        tl.store(out_ptrs + tail_dims, acc_tail * factor, query_mask[:, None] & (tail_dims < HEAD_DIM))


@triton.jit
def _mask_scores(
    scores: tl.tensor, q_offsets: tl.tensor, end_offset: tl.tensor,
    BLOCK_KV: tl.constexpr, SLIDING_WINDOW: tl.constexpr, IS_BIDIRECTIONAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The offsets are the queries' positions and the end of the keys, counted from the start of the KV tile."""
    kv_offsets = tl.arange(0, BLOCK_KV)[None, :]
    last_visible = tl.zeros_like(q_offsets) + (end_offset - 1) if IS_BIDIRECTIONAL else q_offsets
    visible = kv_offsets <= last_visible[:, None]
    if SLIDING_WINDOW is not None:
        visible &= kv_offsets > q_offsets[:, None] - SLIDING_WINDOW
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _attend(
    q: tl.tensor, q_tail: tl.tensor, q_positions: tl.tensor, min_q_position: tl.tensor, max_q_position: tl.tensor,
    k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor, kv_scales_ptr: tl.tensor, block_table_ptr: tl.tensor,
    kv_start: tl.tensor, kv_end: tl.tensor, scale: tl.tensor,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_TAIL: tl.constexpr, BLOCK_KV: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr, SOFTCAP_SCALE: tl.constexpr, IS_LATENT: tl.constexpr, HAS_FP8: tl.constexpr,
    SKIPS_MASKS: tl.constexpr, IS_BIDIRECTIONAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The state over the positions from `kv_start` up to `kv_end`. No other position's block or entry is read.

    KV tiles start at multiples of BLOCK_KV. A tile that a query does not see changes no bit of its state.
    """
    acc, acc_tail, row_max, row_sum = _empty_state(BLOCK_M, BLOCK_D, BLOCK_TAIL)
    dims = tl.arange(0, BLOCK_D)[None, :]
    for tile_start in range(kv_start // BLOCK_KV * BLOCK_KV, kv_end, BLOCK_KV):
        kv_positions = tile_start + tl.arange(0, BLOCK_KV)
        is_read = kv_positions < kv_end
        if SLIDING_WINDOW is not None:
            is_read &= kv_positions >= kv_start
        block_ids = tl.load(block_table_ptr + kv_positions // PAGE_SIZE, is_read, other=0).to(tl.int64)
        kv_offsets = (block_ids * (NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM) + kv_positions % PAGE_SIZE * HEAD_DIM)[:, None]
        kv_mask = is_read[:, None] & (dims < HEAD_DIM)
        k = widen_kv(tl.load(k_cache_ptr + kv_offsets + dims, kv_mask, other=0), q.dtype, HAS_FP8)
        scores = dot(q, tl.trans(k), None)
        if BLOCK_TAIL:
            tail_dims = BLOCK_D + tl.arange(0, BLOCK_TAIL)[None, :]
            tail_mask = is_read[:, None] & (tail_dims < HEAD_DIM)
            k_tail = widen_kv(tl.load(k_cache_ptr + kv_offsets + tail_dims, tail_mask, other=0), q.dtype, HAS_FP8)
            scores = dot(q_tail, tl.trans(k_tail), scores)
        if kv_scales_ptr is not None:
            k_scale_ptrs = kv_scales_ptr + block_ids * (NUM_KV_HEADS * 2 * PAGE_SIZE) + kv_positions % PAGE_SIZE
            k_scales = tl.load(k_scale_ptrs, is_read, other=0)
            scores *= k_scales[None, :]
        if SOFTCAP_SCALE is not None:
            scores = 2 * tl.sigmoid(scores * (2 * SOFTCAP_SCALE)) - 1  # tanh

        if SKIPS_MASKS:
            needs_mask = tile_start + BLOCK_KV - 1 > min_q_position
            if SLIDING_WINDOW is not None:
                needs_mask |= tile_start <= max_q_position - SLIDING_WINDOW
            if needs_mask:
                scores = _mask_scores(
                    scores, q_positions - tile_start, kv_end - tile_start, BLOCK_KV, SLIDING_WINDOW, IS_BIDIRECTIONAL
                )
        else:
            scores = _mask_scores(
                scores, q_positions - tile_start, kv_end - tile_start, BLOCK_KV, SLIDING_WINDOW, IS_BIDIRECTIONAL
            )

        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        probs = tl.exp2(tl.fma(scores, scale, -new_max[:, None]))
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        if kv_scales_ptr is not None:
            v_scales = k_scales if IS_LATENT else tl.load(k_scale_ptrs + PAGE_SIZE, is_read, other=0)
            probs *= (v_scales * V_SCALE_GAIN)[None, :]
        probs = probs.to(q.dtype)
        v = k if IS_LATENT else widen_kv(tl.load(v_cache_ptr + kv_offsets + dims, kv_mask, other=0), q.dtype, HAS_FP8)
        acc = dot(probs, v, acc * rescale[:, None])
        if BLOCK_TAIL:
            acc_tail = dot(probs, k_tail, acc_tail * rescale[:, None])
    return acc, acc_tail, row_max, row_sum


@triton.jit(do_not_specialize=["block_table_stride"])
def paged_attention_kernel(
    qkv_ptr: tl.tensor, k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor, kv_scales_ptr: tl.tensor,
    sinks_ptr: tl.tensor, out_ptr: tl.tensor, partials_ptr: tl.tensor, plan_ptr: tl.tensor,
    block_tables_ptr: tl.tensor, block_table_stride: tl.tensor, scale: tl.tensor,
    QKV_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_TAIL: tl.constexpr, BLOCK_KV: tl.constexpr,
    SEGMENT_LEN: tl.constexpr, SLIDING_WINDOW: tl.constexpr, SOFTCAP_SCALE: tl.constexpr,
    IS_BIDIRECTIONAL: tl.constexpr, IS_LATENT: tl.constexpr, HAS_FP8: tl.constexpr, SKIPS_MASKS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each work item that a plan may have, and each KV head.

    A score is scale * q.k or, with a softcap, scale * tanh(SOFTCAP_SCALE * q.k).
    """
    QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    item = tl.program_id(0) // NUM_KV_HEADS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    if item >= tl.load(plan_ptr + NUM_ITEMS):
        return
    item_ptr = entry_at(plan_ptr, item)
    first_row = tl.load(item_ptr + FIRST_ROW)
    query_len = tl.load(item_ptr + QUERY_LEN)
    first_position = tl.load(item_ptr + FIRST_POSITION)
    first_query = tl.load(item_ptr + FIRST_QUERY)
    kv_start = tl.load(item_ptr + KV_START)
    kv_end = tl.load(item_ptr + KV_END)
    block_table_ptr = block_tables_ptr + tl.load(item_ptr + SLOT).to(tl.int64) * block_table_stride

    queries = first_query + tl.arange(0, BLOCK_M)
    tokens = queries // QUERIES_PER_KV
    heads = kv_head * QUERIES_PER_KV + queries % QUERIES_PER_KV
    query_mask = tokens < query_len
    q_ptrs = qkv_ptr + ((first_row + tokens).to(tl.int64) * QKV_STRIDE + heads * HEAD_DIM)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    q = tl.load(q_ptrs + dims, query_mask[:, None] & (dims < HEAD_DIM), other=0)
    q_tail = 0.0
    if BLOCK_TAIL:
        tail_dims = BLOCK_D + tl.arange(0, BLOCK_TAIL)[None, :]
        q_tail = tl.load(q_ptrs + tail_dims, query_mask[:, None] & (tail_dims < HEAD_DIM), other=0)

    max_q_position = first_position + tl.minimum((first_query + BLOCK_M - 1) // QUERIES_PER_KV, query_len - 1)
    q_positions = first_position + tokens
    # Every query sees the keys up to this position, unless they have left its window.
    min_q_position = first_position + (query_len - 1 if IS_BIDIRECTIONAL else first_query // QUERIES_PER_KV)
    k_cache_ptr += kv_head * PAGE_SIZE * HEAD_DIM
    v_cache_ptr += kv_head * PAGE_SIZE * HEAD_DIM
    if kv_scales_ptr is not None:
        kv_scales_ptr += kv_head * 2 * PAGE_SIZE
    scale *= LOG2_E

    if SEGMENT_LEN is None:
        acc, acc_tail, row_max, row_sum = _attend(
            q, q_tail, q_positions, min_q_position, max_q_position,
            k_cache_ptr, v_cache_ptr, kv_scales_ptr, block_table_ptr, kv_start, kv_end, scale,
            NUM_KV_HEADS, HEAD_DIM, BLOCK_M, BLOCK_D, BLOCK_TAIL, BLOCK_KV,
            SLIDING_WINDOW, SOFTCAP_SCALE, IS_LATENT, HAS_FP8, SKIPS_MASKS, IS_BIDIRECTIONAL,
        )  # fmt: skip
    else:
        acc, acc_tail, row_max, row_sum = _empty_state(BLOCK_M, BLOCK_D, BLOCK_TAIL)
        while kv_start < kv_end:
            next_segment = segment_at(kv_start, SEGMENT_LEN, SLIDING_WINDOW) + 1
            segment_end = tl.minimum(segment_start(next_segment, SEGMENT_LEN, SLIDING_WINDOW), kv_end)
            next_acc, next_tail, next_max, next_sum = _attend(
                q, q_tail, q_positions, min_q_position, max_q_position,
                k_cache_ptr, v_cache_ptr, kv_scales_ptr, block_table_ptr, kv_start, segment_end, scale,
                NUM_KV_HEADS, HEAD_DIM, BLOCK_M, BLOCK_D, BLOCK_TAIL, BLOCK_KV,
                SLIDING_WINDOW, SOFTCAP_SCALE, IS_LATENT, HAS_FP8, SKIPS_MASKS, IS_BIDIRECTIONAL,
            )  # fmt: skip
            acc, acc_tail, row_max, row_sum = _merge(
                acc, acc_tail, row_max, row_sum, next_acc, next_tail, next_max, next_sum, BLOCK_TAIL
            )
            kv_start = segment_end

    if item >= tl.load(plan_ptr + NUM_SPLIT_ITEMS):
        _store_output(
            acc, acc_tail, row_max, row_sum, out_ptr, sinks_ptr, first_row + tokens, heads, query_mask,
            NUM_HEADS, HEAD_DIM, BLOCK_D, BLOCK_TAIL, kv_scales_ptr is not None,
        )  # fmt: skip
    else:
        ACC_SIZE: tl.constexpr = BLOCK_D + BLOCK_TAIL
        partial_ptrs = partials_ptr + (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)) * (ACC_SIZE + PARTIAL_EXTRAS)
        tl.store(partial_ptrs[:, None] + dims, acc, query_mask[:, None])
        if BLOCK_TAIL:
            tl.store(partial_ptrs[:, None] + tail_dims, acc_tail, query_mask[:, None])
        tl.store(partial_ptrs + ACC_SIZE, row_max, query_mask)
        tl.store(partial_ptrs + ACC_SIZE + 1, row_sum, query_mask)


@triton.jit(do_not_specialize=["max_items"])
def merge_splits_kernel(
    partials_ptr: tl.tensor, sinks_ptr: tl.tensor, out_ptr: tl.tensor, plan_ptr: tl.tensor, max_items: tl.tensor,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_TAIL: tl.constexpr, BLOCK_MERGE: tl.constexpr,
    HAS_KV_SCALES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each merge that a plan may have, each KV head, and each BLOCK_MERGE queries of the tile."""
    QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    ACC_SIZE: tl.constexpr = BLOCK_D + BLOCK_TAIL
    PARTIAL_SIZE: tl.constexpr = ACC_SIZE + PARTIAL_EXTRAS
    if tl.program_id(0) >= tl.load(plan_ptr + NUM_MERGES):
        return
    kv_head = tl.program_id(1)
    merge_ptr = entry_at(plan_ptr, max_items + tl.program_id(0))
    first_item = tl.load(merge_ptr + FIRST_ITEM)
    num_splits = tl.load(merge_ptr + NUM_SPLITS)
    item_ptr = entry_at(plan_ptr, first_item)
    first_query = tl.load(item_ptr + FIRST_QUERY)
    num_queries = tl.load(item_ptr + QUERY_LEN) * QUERIES_PER_KV
    if first_query + tl.program_id(2) * BLOCK_MERGE >= num_queries:
        return
    tile_queries = tl.program_id(2) * BLOCK_MERGE + tl.arange(0, BLOCK_MERGE)
    queries = first_query + tile_queries
    query_mask = queries < num_queries

    acc, acc_tail, row_max, row_sum = _empty_state(BLOCK_MERGE, BLOCK_D, BLOCK_TAIL)
    for first_split in range(0, num_splits, MERGE_UNROLL):
        for offset in tl.static_range(MERGE_UNROLL):
            split = first_split + offset
            mask = query_mask & (split < num_splits)
            program = (first_item + split) * NUM_KV_HEADS + kv_head
            partial_ptrs = partials_ptr + (program * BLOCK_M + tile_queries) * PARTIAL_SIZE
            next_acc = tl.load(partial_ptrs[:, None] + tl.arange(0, BLOCK_D)[None, :], mask[:, None], other=0)
            next_tail = acc_tail
            if BLOCK_TAIL:
                tail_ptrs = partial_ptrs[:, None] + BLOCK_D + tl.arange(0, BLOCK_TAIL)[None, :]
                next_tail = tl.load(tail_ptrs, mask[:, None], other=0)
            next_max = tl.load(partial_ptrs + ACC_SIZE, mask, other=EMPTY_MAX)
            next_sum = tl.load(partial_ptrs + ACC_SIZE + 1, mask, other=0)
            acc, acc_tail, row_max, row_sum = _merge(
                acc, acc_tail, row_max, row_sum, next_acc, next_tail, next_max, next_sum, BLOCK_TAIL
            )

    rows = tl.load(item_ptr + FIRST_ROW) + queries // QUERIES_PER_KV
    heads = kv_head * QUERIES_PER_KV + queries % QUERIES_PER_KV
    _store_output(
        acc, acc_tail, row_max, row_sum, out_ptr, sinks_ptr, rows, heads, query_mask,
        NUM_HEADS, HEAD_DIM, BLOCK_D, BLOCK_TAIL, HAS_KV_SCALES,
    )  # fmt: skip
