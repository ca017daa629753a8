"""The Triton kernels of paged attention: one for prefill, decode and any mix of them, and one that merges splits.

A long context is split over several programs. Each writes a partial result for every token and head, laid out as
[acc: BLOCK_D | row_max | row_sum | padding], and `merge_splits_kernel` combines those.
"""

import triton
import triton.language as tl

from tokenbus_worker.backends.triton.quantization import dequantize_kv
from tokenbus_worker.backends.triton.rope import PAGE_SIZE

LOG2_E = tl.constexpr(1.4426950408889634)
NUM_PARTIAL_EXTRAS = 4  # row_max, row_sum, and padding to 16 bytes
PARTIAL_EXTRAS = tl.constexpr(NUM_PARTIAL_EXTRAS)
SEQ_SEARCH_BLOCK = tl.constexpr(256)


@triton.jit
def _attention_inner(
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor,
    q: tl.tensor, q_positions: tl.tensor, scale: tl.tensor,
    k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor, kv_scales_ptr: tl.tensor, block_table_ptr: tl.tensor,
    kv_start: tl.tensor, kv_end: tl.tensor,
    NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_KV: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr, SOFTCAP_SCALE: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Continue the online softmax, in base 2, over the positions from `kv_start` up to `kv_end`."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    for tile_start in range(kv_start, kv_end, BLOCK_KV):
        kv_positions = tile_start + tl.arange(0, BLOCK_KV)
        kv_mask = dims < HEAD_DIM
        if MASKED:
            block_ids = tl.load(block_table_ptr + kv_positions // PAGE_SIZE, kv_positions < kv_end, other=0)
            kv_mask = kv_mask & (kv_positions < kv_end)[:, None]
        else:
            block_ids = tl.load(block_table_ptr + kv_positions // PAGE_SIZE)
        block_offsets = block_ids.to(tl.int64) * (NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM)
        kv_offsets = (block_offsets + kv_positions % PAGE_SIZE * HEAD_DIM)[:, None] + dims
        k = tl.load(k_cache_ptr + kv_offsets, kv_mask, other=0)
        v = tl.load(v_cache_ptr + kv_offsets, kv_mask, other=0)
        if kv_scales_ptr is not None:
            block_scale_ptrs = kv_scales_ptr + block_ids.to(tl.int64) * (NUM_KV_HEADS * 2 * PAGE_SIZE)
            k_scale_ptrs = block_scale_ptrs + kv_positions % PAGE_SIZE
            k_scales = tl.load(k_scale_ptrs, kv_positions < kv_end, other=0)
            k = dequantize_kv(k, k_scales[:, None]).to(q.dtype)
            v_scales = tl.load(k_scale_ptrs + PAGE_SIZE, kv_positions < kv_end, other=0)
            v = dequantize_kv(v, v_scales[:, None]).to(q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SOFTCAP_SCALE is not None:
            scores = 2 * tl.sigmoid(scores * (2 * SOFTCAP_SCALE)) - 1  # tanh
        if MASKED:
            visible = kv_positions[None, :] <= q_positions[:, None]
            if SLIDING_WINDOW is not None:
                visible &= kv_positions[None, :] > q_positions[:, None] - SLIDING_WINDOW
            scores = tl.where(visible, scores, float("-inf"))

        new_row_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        probs = tl.exp2(scores * scale - new_row_max[:, None])
        rescale = tl.exp2(row_max - new_row_max)
        row_max = new_row_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
    return acc, row_max, row_sum


@triton.jit
def _find_tile_rows(
    tile: tl.tensor, query_start_loc_ptr: tl.tensor, num_seqs: tl.tensor, BLOCK_Q: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's first row, and the end of its sequence's rows.

    Sequence s owns the tiles from query_start_loc[s] // BLOCK_Q + s on. That leaves a few tiles empty, and needs no
    list of tiles from the host.
    """
    seq = -1
    for first_seq in range(0, num_seqs, SEQ_SEARCH_BLOCK):
        seqs = first_seq + tl.arange(0, SEQ_SEARCH_BLOCK)
        first_tiles = tl.load(query_start_loc_ptr + seqs, seqs < num_seqs, other=0) // BLOCK_Q + seqs
        seq += tl.sum(((first_tiles <= tile) & (seqs < num_seqs)).to(tl.int32))
    seq_start_row = tl.load(query_start_loc_ptr + seq)
    first_row = seq_start_row + (tile - seq_start_row // BLOCK_Q - seq) * BLOCK_Q
    return first_row, tl.load(query_start_loc_ptr + seq + 1)


@triton.jit(do_not_specialize=["block_table_stride", "num_seqs"])
def paged_attention_kernel(
    qkv_ptr: tl.tensor, k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor, kv_scales_ptr: tl.tensor,
    sinks_ptr: tl.tensor, out_ptr: tl.tensor, partials_ptr: tl.tensor,
    slots_ptr: tl.tensor, positions_ptr: tl.tensor, query_start_loc_ptr: tl.tensor,
    block_tables_ptr: tl.tensor, block_table_stride: tl.tensor, num_seqs: tl.tensor, scale: tl.tensor,
    QKV_ROW_PADDING: tl.constexpr, NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_KV: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr, SOFTCAP_SCALE: tl.constexpr, IS_DECODE: tl.constexpr, IS_BIDIRECTIONAL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile, KV head and split. A tile's BLOCK_M queries are that KV head's, for BLOCK_Q tokens.

    A score is scale * q.k or, with a softcap, scale * tanh(SOFTCAP_SCALE * q.k).
    """
    QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    BLOCK_Q: tl.constexpr = 1 if IS_DECODE else BLOCK_M // QUERIES_PER_KV
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    if IS_DECODE:
        first_row = tl.program_id(0) // NUM_KV_HEADS
        end_row = first_row + 1
    else:
        # Tiles are taken in reverse, so that a prompt's last tiles, which have the longest contexts, start first.
        tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // NUM_KV_HEADS
        first_row, end_row = _find_tile_rows(tile, query_start_loc_ptr, num_seqs, BLOCK_Q)
        if first_row >= end_row:
            return
    num_tokens = tl.minimum(BLOCK_Q, end_row - first_row)
    first_position = tl.load(positions_ptr + first_row)
    block_table_ptr = block_tables_ptr + tl.load(slots_ptr + first_row).to(tl.int64) * block_table_stride

    queries = tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_D)[None, :]
    tokens = queries // QUERIES_PER_KV
    heads = kv_head * QUERIES_PER_KV + queries % QUERIES_PER_KV
    rows = (first_row + tokens).to(tl.int64)
    row_mask = tokens < num_tokens
    q_mask = row_mask[:, None] & (dims < HEAD_DIM)
    q_offsets = (rows * (NUM_HEADS + 2 * NUM_KV_HEADS) + heads) * HEAD_DIM + rows * QKV_ROW_PADDING
    q = tl.load(qkv_ptr + q_offsets[:, None] + dims, q_mask, other=0)

    seq_len = first_position + (end_row - first_row if IS_BIDIRECTIONAL else num_tokens)
    window_start = 0 if SLIDING_WINDOW is None else tl.maximum(first_position + 1 - SLIDING_WINDOW, 0)
    split_len = tl.cdiv(seq_len - window_start, num_splits * BLOCK_KV) * BLOCK_KV
    kv_start = window_start + split * split_len
    kv_end = tl.minimum(kv_start + split_len, seq_len)
    # The whole KV tiles up to the first query's position need no causal mask.
    num_unmasked = (tl.minimum(kv_end, first_position + 1) - window_start) // BLOCK_KV * BLOCK_KV
    unmasked_end = tl.maximum(kv_start, window_start + num_unmasked)

    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    row_max = tl.full((BLOCK_M,), -1e30, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    if sinks_ptr is not None:  # the first split counts the sink
        row_max = tl.where(split == 0, tl.load(sinks_ptr + heads) * LOG2_E, row_max)
        row_sum = tl.where(split == 0, 1.0, row_sum)
    k_cache_ptr += kv_head * PAGE_SIZE * HEAD_DIM
    v_cache_ptr += kv_head * PAGE_SIZE * HEAD_DIM
    if kv_scales_ptr is not None:
        kv_scales_ptr += kv_head * 2 * PAGE_SIZE
    q_positions = first_position + tokens
    if IS_BIDIRECTIONAL:  # every token sees what the last one sees
        q_positions = tl.zeros_like(tokens) + (seq_len - 1)
    scale *= LOG2_E
    if IS_DECODE:  # decoding is bound by memory, where a single loop gains more than a mask costs
        unmasked_end = kv_start
    else:
        if SLIDING_WINDOW is not None:  # the earliest positions have left the windows of the tile's later tokens
            num_window_masked = tl.cdiv(tl.maximum(seq_len - SLIDING_WINDOW - kv_start, 0), BLOCK_KV) * BLOCK_KV
            unmasked_start = tl.minimum(kv_start + num_window_masked, unmasked_end)
            acc, row_max, row_sum = _attention_inner(
                acc, row_max, row_sum, q, q_positions, scale, k_cache_ptr, v_cache_ptr, kv_scales_ptr, block_table_ptr,
                kv_start, unmasked_start,
                NUM_KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_KV, SLIDING_WINDOW, SOFTCAP_SCALE, MASKED=True,
            )  # fmt: skip
            kv_start = unmasked_start
        acc, row_max, row_sum = _attention_inner(
            acc, row_max, row_sum, q, q_positions, scale, k_cache_ptr, v_cache_ptr, kv_scales_ptr, block_table_ptr,
            kv_start, unmasked_end,
            NUM_KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_KV, SLIDING_WINDOW, SOFTCAP_SCALE, MASKED=False,
        )  # fmt: skip
    acc, row_max, row_sum = _attention_inner(
        acc, row_max, row_sum, q, q_positions, scale, k_cache_ptr, v_cache_ptr, kv_scales_ptr, block_table_ptr,
        unmasked_end, kv_end,
        NUM_KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_KV, SLIDING_WINDOW, SOFTCAP_SCALE, MASKED=True,
    )  # fmt: skip

    if num_splits == 1:
        out_ptrs = out_ptr + ((rows * NUM_HEADS + heads) * HEAD_DIM)[:, None] + dims
        tl.store(out_ptrs, acc / row_sum[:, None], q_mask)
    else:
        partial_ptrs = partials_ptr + ((rows * NUM_HEADS + heads) * num_splits + split) * (BLOCK_D + PARTIAL_EXTRAS)
        tl.store(partial_ptrs[:, None] + dims, acc, row_mask[:, None])
        tl.store(partial_ptrs + BLOCK_D, row_max, row_mask)
        tl.store(partial_ptrs + BLOCK_D + 1, row_sum, row_mask)


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits_kernel(
    partials_ptr: tl.tensor, out_ptr: tl.tensor, num_splits: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each token and head."""
    query = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, BLOCK_D)
    partial_ptrs = partials_ptr + (query * num_splits + splits) * (BLOCK_D + PARTIAL_EXTRAS)
    split_mask = splits < num_splits
    acc = tl.load(partial_ptrs[:, None] + dims[None, :], split_mask[:, None] & (dims < HEAD_DIM)[None, :], other=0)
    row_max = tl.load(partial_ptrs + BLOCK_D, split_mask, other=-1e30)
    row_sum = tl.load(partial_ptrs + BLOCK_D + 1, split_mask, other=0)
    rescale = tl.exp2(row_max - tl.max(row_max))
    out_ptrs = out_ptr + query * HEAD_DIM + dims
    tl.store(out_ptrs, tl.sum(acc * rescale[:, None], 0) / tl.sum(row_sum * rescale), dims < HEAD_DIM)
