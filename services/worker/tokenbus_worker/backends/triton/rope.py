"""The Triton kernel that applies rope and writes keys and values to the cache."""

import triton
import triton.language as tl

from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_worker.backends.triton.dequantize import narrow

BLOCK = tl.constexpr(BLOCK_SIZE)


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


@triton.jit
def _rotated(
    source: tl.tensor, inside: tl.tensor, angles: tl.tensor, scale: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr,
    ROTATED: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whole heads in fp32, of which the first ROTATED values are turned. It reads those twice, unlike `_rotate`."""
    HALF: tl.constexpr = ROTATED // 2
    lanes = tl.arange(0, LANES)[None, :]
    x = tl.load(source + lanes, inside & (lanes < SIZE), other=0).to(tl.float32)
    if scale is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + epsilon)
        x *= factor * tl.load(scale + lanes, lanes < SIZE, other=0)
    if ROTATED:
        turned, partners = lanes < ROTATED, (lanes + HALF) % ROTATED
        partner = tl.load(source + partners, inside & turned, other=0).to(tl.float32)
        if scale is not None:
            partner *= factor * tl.load(scale + partners)
        cos, sin = tl.load(angles + lanes % HALF, turned, other=1), tl.load(angles + HALF + lanes % HALF)
        x = x * cos + tl.where(lanes < HALF, -sin, sin) * partner
    return x


@triton.jit(do_not_specialize=["slot_stride"])
def rotate_and_store_kernel(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, cache_scales: tl.tensor, angles: tl.tensor,
    query_scale: tl.tensor, key_scale: tl.tensor, epsilon: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    tables: tl.tensor, slot_stride: tl.tensor, ROW_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr, ROTATED: tl.constexpr, LANES: tl.constexpr, TOGETHER: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and TOGETHER heads: first those of the queries, then those of keys and values."""
    row, part = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions + row)
    start = qkv + row.to(tl.int64) * ROW_STRIDE
    if ROTATED:
        angles += position * ROTATED
    query_parts: tl.constexpr = (HEADS + TOGETHER - 1) // TOGETHER
    if part < query_parts:
        heads = (part * TOGETHER + tl.arange(0, TOGETHER))[:, None]
        queries = start + heads * SIZE
        if ROTATED == SIZE:
            _rotate(queries, queries, heads < HEADS, angles, query_scale, epsilon, SIZE, LANES // 2)
        elif ROTATED > 0 or query_scale is not None:
            query = _rotated(queries, heads < HEADS, angles, query_scale, epsilon, SIZE, ROTATED, LANES)
            tl.debug_barrier()  # another warp may not yet have read its partners
            lanes = tl.arange(0, LANES)[None, :]
            tl.store(queries + lanes, query, (heads < HEADS) & (lanes < SIZE))
    else:
        heads = ((part - query_parts) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
        block = tl.load(tables + tl.load(slots + row).to(tl.int64) * slot_stride + position // BLOCK)
        places = ((block.to(tl.int64) * KV_HEADS + heads) * BLOCK + position % BLOCK) * SIZE
        lanes = tl.arange(0, LANES)[None, :]
        inside = (heads < KV_HEADS) & (lanes < SIZE)
        value = tl.load(start + (HEADS + KV_HEADS + heads) * SIZE + lanes, inside)
        source = start + (HEADS + heads) * SIZE
        if ROTATED == SIZE and cache_scales is None:
            _rotate(source, keys + places, heads < KV_HEADS, angles, key_scale, epsilon, SIZE, LANES // 2)
        else:
            key = _rotated(source, heads < KV_HEADS, angles, key_scale, epsilon, SIZE, ROTATED, LANES)
            if cache_scales is not None:
                key, of_key = narrow(key, keys.dtype.element_ty)
                value, of_value = narrow(tl.where(inside, value.to(tl.float32), 0), values.dtype.element_ty)
                scales = cache_scales + (block.to(tl.int64) * KV_HEADS + heads) * 2 * BLOCK + position % BLOCK
                tl.store(scales, of_key, heads < KV_HEADS)
                tl.store(scales + BLOCK, of_value, heads < KV_HEADS)
            tl.store(keys + places + lanes, key, inside)
        tl.store(values + places + lanes, value, inside)
