"""The Triton kernels of paged attention: one for prompts, decoding and any mix of them, and one that merges splits."""

import triton
import triton.language as tl

from tokenbus_worker.backends.triton.dequantize import widen
from tokenbus_worker.backends.triton.rope import BLOCK

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _sweep(
    sums: tl.tensor, peak: tl.tensor, total: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    cache_scales: tl.tensor, table: tl.tensor, start: tl.tensor, end: tl.tensor, position: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, STRIDE: tl.constexpr, WINDOW: tl.constexpr,
    SQUEEZE: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The running softmax, in base 2, over the positions from `start` up to `end`."""
    lanes = tl.arange(0, LANES)[None, :]
    for first in range(start, end, STRIDE):
        at = first + tl.arange(0, STRIDE)
        inside = lanes < SIZE
        if MASKED:
            blocks = tl.load(table + at // BLOCK, at < end, other=0)
            inside = inside & (at < end)[:, None]
        else:
            blocks = tl.load(table + at // BLOCK)
        places = (blocks.to(tl.int64) * (KV_HEADS * BLOCK * SIZE) + at % BLOCK * SIZE)[:, None] + lanes
        key, value = tl.load(keys + places, inside, other=0), tl.load(values + places, inside, other=0)
        if cache_scales is not None:
            scales = cache_scales + blocks.to(tl.int64) * (KV_HEADS * 2 * BLOCK) + at % BLOCK
            key = widen(key, tl.load(scales, at < end, other=0)[:, None]).to(queries.dtype)
            value = widen(value, tl.load(scales + BLOCK, at < end, other=0)[:, None]).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if SQUEEZE is not None:
            scores = 2 * tl.sigmoid(scores * (2 * SQUEEZE)) - 1  # tanh
        if MASKED:
            visible = at[None, :] <= position[:, None]
            if WINDOW is not None:
                visible &= at[None, :] > position[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None], input_precision="ieee")
    return sums, peak, total


@triton.jit
def _locate(
    tile: tl.tensor, starts: tl.tensor, sequences: tl.tensor, TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's first row, and the end of its sequence's rows.

    Sequence s owns the tiles from starts[s] // TOKENS + s on. That leaves a few tiles empty, and needs no list of
    tiles from the host.
    """
    sequence = -1
    for first in range(0, sequences, 256):
        some = first + tl.arange(0, 256)
        begun = tl.load(starts + some, some < sequences, other=0) // TOKENS + some <= tile
        sequence += tl.sum((begun & (some < sequences)).to(tl.int32))
    start = tl.load(starts + sequence)
    return start + (tile - start // TOKENS - sequence) * TOKENS, tl.load(starts + sequence + 1)


@triton.jit(do_not_specialize=["slot_stride", "sequences"])
def attention_kernel(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, cache_scales: tl.tensor, out: tl.tensor, parts: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, starts: tl.tensor, tables: tl.tensor, slot_stride: tl.tensor,
    sequences: tl.tensor, scale: tl.tensor, ROW_GAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr, LANES: tl.constexpr, QUERIES: tl.constexpr, STRIDE: tl.constexpr, WINDOW: tl.constexpr,
    SQUEEZE: tl.constexpr, DECODING: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile, KV head and split. A tile is the query heads of that KV head, for some tokens.

    A score is scale * product or, with a softcap, scale * tanh(SQUEEZE * product).
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = 1 if DECODING else QUERIES // GROUP
    kv_head, split, splits = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.num_programs(1)
    if DECODING:
        first_row = tl.program_id(0) // KV_HEADS
        end_row = first_row + 1
    else:  # backwards, so that a prompt's late and long tiles start first
        tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
        first_row, end_row = _locate(tile, starts, sequences, TOKENS)
        if first_row >= end_row:
            return
    tokens, first_position = tl.minimum(TOKENS, end_row - first_row), tl.load(positions + first_row)
    table = tables + tl.load(slots + first_row).to(tl.int64) * slot_stride

    index, lanes = tl.arange(0, QUERIES), tl.arange(0, LANES)[None, :]
    token, head = index // GROUP, kv_head * GROUP + index % GROUP
    row, real = (first_row + token).to(tl.int64), token < tokens
    inside = real[:, None] & (lanes < SIZE)
    heads = (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + row * ROW_GAP
    queries = tl.load(qkv + heads[:, None] + lanes, inside, other=0)

    length = first_position + tokens
    earliest = 0 if WINDOW is None else tl.maximum(first_position + 1 - WINDOW, 0)
    share = tl.cdiv(length - earliest, splits * STRIDE) * STRIDE
    start = earliest + split * share
    end = tl.minimum(start + share, length)
    seen_by_all = tl.maximum(start, earliest + (tl.minimum(end, first_position + 1) - earliest) // STRIDE * STRIDE)
    sums = tl.zeros((QUERIES, LANES), tl.float32)
    peak, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    keys, values = keys + kv_head * BLOCK * SIZE, values + kv_head * BLOCK * SIZE
    if cache_scales is not None:
        cache_scales += kv_head * 2 * BLOCK
    position, scale = first_position + token, scale * LOG2_E
    if DECODING:  # bound by memory, where one unbroken loop matters more than a mask
        seen_by_all = start
    else:
        if WINDOW is not None:  # the tile's later tokens no longer see its earliest positions
            edge = tl.minimum(start + tl.cdiv(tl.maximum(length - WINDOW - start, 0), STRIDE) * STRIDE, seen_by_all)
            sums, peak, total = _sweep(
                sums, peak, total, queries, keys, values, cache_scales, table, start, edge, position, scale,
                KV_HEADS, SIZE, LANES, STRIDE, WINDOW, SQUEEZE, True,
            )  # fmt: skip
            start = edge
        sums, peak, total = _sweep(
            sums, peak, total, queries, keys, values, cache_scales, table, start, seen_by_all, position, scale,
            KV_HEADS, SIZE, LANES, STRIDE, WINDOW, SQUEEZE, False,
        )  # fmt: skip
    sums, peak, total = _sweep(
        sums, peak, total, queries, keys, values, cache_scales, table, seen_by_all, end, position, scale,
        KV_HEADS, SIZE, LANES, STRIDE, WINDOW, SQUEEZE, True,
    )  # fmt: skip

    if splits == 1:
        tl.store(out + ((row * HEADS + head) * SIZE)[:, None] + lanes, sums / total[:, None], inside)
    else:
        part = parts + ((row * HEADS + head) * splits + split) * (LANES + 4)  # [sums | peak, total, padding]
        tl.store(part[:, None] + lanes, sums, real[:, None])
        tl.store(part + LANES, peak, real)
        tl.store(part + LANES + 1, total, real)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts: tl.tensor, out: tl.tensor, splits: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and head."""
    head, split, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS), tl.arange(0, LANES)
    part, real = parts + (head * splits + split) * (LANES + 4), split < splits
    sums = tl.load(part[:, None] + lanes[None, :], real[:, None], other=0)
    peak, total = tl.load(part + LANES, real, other=-1e30), tl.load(part + LANES + 1, real, other=0)
    factor = tl.exp2(peak - tl.max(peak))
    tl.store(out + head * SIZE + lanes, tl.sum(sums * factor[:, None], 0) / tl.sum(total * factor), lanes < SIZE)
