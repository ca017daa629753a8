"""The Triton kernel that applies rope and writes keys and values to the KV cache."""

import triton
import triton.language as tl

from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_worker.backends.triton.quantization import quantize_kv

PAGE_SIZE = tl.constexpr(BLOCK_SIZE)  # the tokens in a KV block; in a kernel, BLOCK_* names the side of a tile


@triton.jit
def _rope_and_store(
    src_ptrs: tl.tensor, dst_ptrs: tl.tensor, head_mask: tl.tensor,
    cos_sin_ptr: tl.tensor, norm_weight_ptr: tl.tensor, epsilon: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_HALF: tl.constexpr,
) -> None:  # fmt: skip
    """Rope over all of a head's dims. `src_ptrs` and `dst_ptrs` point to the starts of heads, [head, 1]."""
    HALF: tl.constexpr = HEAD_DIM // 2
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    dim_mask = dims < HALF
    x1 = tl.load(src_ptrs + dims, head_mask & dim_mask, other=0).to(tl.float32)
    x2 = tl.load(src_ptrs + HALF + dims, head_mask & dim_mask, other=0).to(tl.float32)
    cos = tl.load(cos_sin_ptr + dims, dim_mask)
    sin = tl.load(cos_sin_ptr + HALF + dims, dim_mask)
    if norm_weight_ptr is not None:
        inv_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / HEAD_DIM + epsilon)
        x1 *= inv_rms * tl.load(norm_weight_ptr + dims, dim_mask).to(tl.float32)
        x2 *= inv_rms * tl.load(norm_weight_ptr + HALF + dims, dim_mask).to(tl.float32)
    tl.store(dst_ptrs + dims, x1 * cos - x2 * sin, head_mask & dim_mask)
    tl.store(dst_ptrs + HALF + dims, x2 * cos + x1 * sin, head_mask & dim_mask)


@triton.jit
def _load_with_rope(
    src_ptrs: tl.tensor, head_mask: tl.tensor,
    cos_sin_ptr: tl.tensor, norm_weight_ptr: tl.tensor, epsilon: tl.tensor,
    HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whole heads in fp32, with rope over the first ROTARY_DIM dims. Unlike `_rope_and_store`, it reads those twice."""
    HALF: tl.constexpr = ROTARY_DIM // 2
    dims = tl.arange(0, BLOCK_D)[None, :]
    x = tl.load(src_ptrs + dims, head_mask & (dims < HEAD_DIM), other=0).to(tl.float32)
    if norm_weight_ptr is not None:
        inv_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + epsilon)
        x *= inv_rms * tl.load(norm_weight_ptr + dims, dims < HEAD_DIM, other=0)
    if ROTARY_DIM:
        rotary_mask = dims < ROTARY_DIM
        paired_dims = (dims + HALF) % ROTARY_DIM
        paired_x = tl.load(src_ptrs + paired_dims, head_mask & rotary_mask, other=0).to(tl.float32)
        if norm_weight_ptr is not None:
            paired_x *= inv_rms * tl.load(norm_weight_ptr + paired_dims)
        cos = tl.load(cos_sin_ptr + dims % HALF, rotary_mask, other=1)
        sin = tl.load(cos_sin_ptr + HALF + dims % HALF)
        x = x * cos + tl.where(dims < HALF, -sin, sin) * paired_x
    return x


@triton.jit(do_not_specialize=["block_table_stride"])
def rope_and_cache_kernel(
    qkv_ptr: tl.tensor, k_cache_ptr: tl.tensor, v_cache_ptr: tl.tensor, kv_scales_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor, q_norm_ptr: tl.tensor, k_norm_ptr: tl.tensor, v_norm_ptr: tl.tensor, epsilon: tl.tensor,
    q_scales_ptr: tl.tensor, rope_offsets_ptr: tl.tensor,
    slots_ptr: tl.tensor, positions_ptr: tl.tensor, block_tables_ptr: tl.tensor, block_table_stride: tl.tensor,
    QKV_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_H: tl.constexpr, IS_LATENT: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each token and tile of BLOCK_H heads. The tiles of query heads come before those of KV heads."""
    NUM_Q_TILES: tl.constexpr = (NUM_HEADS + BLOCK_H - 1) // BLOCK_H
    row = tl.program_id(0)
    tile = tl.program_id(1)
    position = tl.load(positions_ptr + row)
    row_ptr = qkv_ptr + row.to(tl.int64) * QKV_STRIDE
    if ROTARY_DIM:
        cos_sin_ptr += (position + tl.load(rope_offsets_ptr + row)) * ROTARY_DIM

    if tile < NUM_Q_TILES:
        heads = (tile * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
        q_ptrs = row_ptr + heads * HEAD_DIM
        head_mask = heads < NUM_HEADS
        if ROTARY_DIM == HEAD_DIM and q_scales_ptr is None:
            _rope_and_store(q_ptrs, q_ptrs, head_mask, cos_sin_ptr, q_norm_ptr, epsilon, HEAD_DIM, BLOCK_D // 2)
        elif (ROTARY_DIM > 0 or q_norm_ptr is not None) or q_scales_ptr is not None:
            q = _load_with_rope(q_ptrs, head_mask, cos_sin_ptr, q_norm_ptr, epsilon, HEAD_DIM, ROTARY_DIM, BLOCK_D)
            if q_scales_ptr is not None:
                q *= tl.load(q_scales_ptr + position)
            tl.debug_barrier()  # another warp may not yet have read the dims that this one overwrites
            dims = tl.arange(0, BLOCK_D)[None, :]
            tl.store(q_ptrs + dims, q, head_mask & (dims < HEAD_DIM))
    else:
        heads = ((tile - NUM_Q_TILES) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
        block_table_ptr = block_tables_ptr + tl.load(slots_ptr + row).to(tl.int64) * block_table_stride
        block_id = tl.load(block_table_ptr + position // PAGE_SIZE)
        pages = block_id.to(tl.int64) * NUM_KV_HEADS + heads  # a page is one head's part of a block
        cache_offsets = (pages * PAGE_SIZE + position % PAGE_SIZE) * HEAD_DIM
        dims = tl.arange(0, BLOCK_D)[None, :]
        head_mask = heads < NUM_KV_HEADS
        mask = head_mask & (dims < HEAD_DIM)
        k_ptrs = row_ptr + (NUM_HEADS + heads) * HEAD_DIM
        k_scale_offsets = pages * 2 * PAGE_SIZE + position % PAGE_SIZE
        if ROTARY_DIM == HEAD_DIM and kv_scales_ptr is None:
            k_cache_ptrs = k_cache_ptr + cache_offsets
            _rope_and_store(k_ptrs, k_cache_ptrs, head_mask, cos_sin_ptr, k_norm_ptr, epsilon, HEAD_DIM, BLOCK_D // 2)
        else:
            k = _load_with_rope(k_ptrs, head_mask, cos_sin_ptr, k_norm_ptr, epsilon, HEAD_DIM, ROTARY_DIM, BLOCK_D)
            if kv_scales_ptr is not None:
                k, k_scales = quantize_kv(k, k_cache_ptr.dtype.element_ty)
                tl.store(kv_scales_ptr + k_scale_offsets, k_scales, head_mask)
            tl.store(k_cache_ptr + cache_offsets + dims, k, mask)
        if not IS_LATENT:
            v_ptrs = k_ptrs + NUM_KV_HEADS * HEAD_DIM
            v = _load_with_rope(v_ptrs, head_mask, None, v_norm_ptr, epsilon, HEAD_DIM, 0, BLOCK_D)
            if kv_scales_ptr is not None:
                v, v_scales = quantize_kv(v, v_cache_ptr.dtype.element_ty)
                tl.store(kv_scales_ptr + k_scale_offsets + PAGE_SIZE, v_scales, head_mask)
            tl.store(v_cache_ptr + cache_offsets + dims, v, mask)
