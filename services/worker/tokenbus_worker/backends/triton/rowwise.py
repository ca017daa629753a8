"""The Triton kernels that treat each row by itself: RMSNorm, the gated activation, and rope with the KV write."""

import triton
import triton.language as tl

from tokenbus_common.messages import BLOCK_TOKENS

BLOCK = tl.constexpr(BLOCK_TOKENS)


@triton.jit
def norm_kernel(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, out: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    columns = tl.arange(0, LANES)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + places, inside, other=0)
    scale = tl.load(weight + columns, inside).to(tl.float32)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + places, inside, other=0).to(tl.float32)).to(x.dtype)
        tl.store(residual + places, x, inside)
    x = x.to(tl.float32)
    tl.store(out + places, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * scale, inside)


@triton.jit
def activate_kernel(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and stretch of columns."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = columns < WIDTH
    gate = tl.load(x + row * 2 * WIDTH + columns, inside, other=0).to(tl.float32)
    up = tl.load(x + (row * 2 + 1) * WIDTH + columns, inside, other=0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, inside: tl.tensor, angles: tl.tensor, scale: tl.tensor, epsilon: tl.tensor,
    SIZE: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """`source` and `target` point to the starts of some heads, [heads, 1]."""
    lanes = tl.arange(0, LANES)[None, :]
    half = lanes < SIZE // 2
    low = tl.load(source + lanes, inside & half, other=0).to(tl.float32)
    high = tl.load(source + SIZE // 2 + lanes, inside & half, other=0).to(tl.float32)
    cos, sin = tl.load(angles + lanes, half), tl.load(angles + SIZE // 2 + lanes, half)
    if scale is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / SIZE + epsilon)
        low *= factor * tl.load(scale + lanes, half).to(tl.float32)
        high *= factor * tl.load(scale + SIZE // 2 + lanes, half).to(tl.float32)
    tl.store(target + lanes, low * cos - high * sin, inside & half)
    tl.store(target + SIZE // 2 + lanes, high * cos + low * sin, inside & half)


@triton.jit(do_not_specialize=["slot_stride"])
def rotate_and_store_kernel(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, angles: tl.tensor, query_scale: tl.tensor, key_scale: tl.tensor,
    epsilon: tl.tensor, slots: tl.tensor, positions: tl.tensor, tables: tl.tensor, slot_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, TOGETHER: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and TOGETHER heads: first those of the queries, then those of keys and values."""
    row, part = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions + row)
    start, angles = qkv + row.to(tl.int64) * (HEADS + 2 * KV_HEADS) * SIZE, angles + position * SIZE
    query_parts: tl.constexpr = (HEADS + TOGETHER - 1) // TOGETHER
    if part < query_parts:
        heads = (part * TOGETHER + tl.arange(0, TOGETHER))[:, None]
        queries = start + heads * SIZE
        _rotate(queries, queries, heads < HEADS, angles, query_scale, epsilon, SIZE, LANES // 2)
    else:
        heads = ((part - query_parts) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
        block = tl.load(tables + tl.load(slots + row).to(tl.int64) * slot_stride + position // BLOCK)
        places = ((block.to(tl.int64) * KV_HEADS + heads) * BLOCK + position % BLOCK) * SIZE
        lanes = tl.arange(0, LANES)[None, :]
        inside = (heads < KV_HEADS) & (lanes < SIZE)
        value = tl.load(start + (HEADS + KV_HEADS + heads) * SIZE + lanes, inside)
        key = start + (HEADS + heads) * SIZE
        _rotate(key, keys + places, heads < KV_HEADS, angles, key_scale, epsilon, SIZE, LANES // 2)
        tl.store(values + places + lanes, value, inside)
