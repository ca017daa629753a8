"""The Triton kernel of attention over a latent cache, whose one wide head holds the keys and the values alike.

All of a token's heads would not fit one tile, so this kernel cuts the heads, and not the tokens. It leaves partial
results as `paged_attention_kernel` does.
"""

import triton
import triton.language as tl

from tokenbus_worker.backends.triton.attention import LOG2_E, PARTIAL_EXTRAS
from tokenbus_worker.backends.triton.quantization import dequantize_kv
from tokenbus_worker.backends.triton.rope import PAGE_SIZE


@triton.jit(do_not_specialize=["block_table_stride"])
def latent_attention_kernel(
    q_ptr: tl.tensor, cache_ptr: tl.tensor, kv_scales_ptr: tl.tensor, out_ptr: tl.tensor, partials_ptr: tl.tensor,
    slots_ptr: tl.tensor, positions_ptr: tl.tensor, block_tables_ptr: tl.tensor, block_table_stride: tl.tensor,
    scale: tl.tensor,
    Q_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_FRONT: tl.constexpr, BLOCK_BACK: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_KV: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each token, tile of BLOCK_H heads and split.

    A head's dims are taken in two parts, the front and the back, so that 576 dims are not padded to 1024.
    """
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    front_dims = tl.arange(0, BLOCK_FRONT)[None, :]
    back_dims = BLOCK_FRONT + tl.arange(0, BLOCK_BACK)[None, :]
    head_mask = heads < NUM_HEADS
    front_mask = head_mask[:, None] & (front_dims < HEAD_DIM)
    back_mask = head_mask[:, None] & (back_dims < HEAD_DIM)
    q_ptrs = q_ptr + (row * Q_STRIDE + heads * HEAD_DIM)[:, None]
    q_front = tl.load(q_ptrs + front_dims, front_mask, other=0)
    q_back = tl.load(q_ptrs + back_dims, back_mask, other=0)

    block_table_ptr = block_tables_ptr + tl.load(slots_ptr + row).to(tl.int64) * block_table_stride
    seq_len = tl.load(positions_ptr + row) + 1
    split_len = tl.cdiv(seq_len, num_splits * BLOCK_KV) * BLOCK_KV
    kv_end = tl.minimum((split + 1) * split_len, seq_len)
    acc_front = tl.zeros((BLOCK_H, BLOCK_FRONT), tl.float32)
    acc_back = tl.zeros((BLOCK_H, BLOCK_BACK), tl.float32)
    row_max = tl.full((BLOCK_H,), -1e30, tl.float32)
    row_sum = tl.zeros((BLOCK_H,), tl.float32)
    for tile_start in range(split * split_len, kv_end, BLOCK_KV):
        kv_positions = tile_start + tl.arange(0, BLOCK_KV)
        visible = kv_positions < kv_end
        block_ids = tl.load(block_table_ptr + kv_positions // PAGE_SIZE, visible, other=0).to(tl.int64)
        latent_ptrs = cache_ptr + ((block_ids * PAGE_SIZE + kv_positions % PAGE_SIZE) * HEAD_DIM)[:, None]
        front = tl.load(latent_ptrs + front_dims, visible[:, None] & (front_dims < HEAD_DIM), other=0)
        back = tl.load(latent_ptrs + back_dims, visible[:, None] & (back_dims < HEAD_DIM), other=0)
        if kv_scales_ptr is not None:
            scales = tl.load(kv_scales_ptr + block_ids * (2 * PAGE_SIZE) + kv_positions % PAGE_SIZE, visible, other=0)
            front = dequantize_kv(front, scales[:, None]).to(q_front.dtype)
            back = dequantize_kv(back, scales[:, None]).to(q_front.dtype)

        scores = tl.dot(q_front, tl.trans(front), input_precision="ieee")
        scores = tl.dot(q_back, tl.trans(back), scores, input_precision="ieee")
        scores = tl.where(visible[None, :], scores * (scale * LOG2_E), float("-inf"))
        new_row_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_row_max[:, None])
        rescale = tl.exp2(row_max - new_row_max)
        row_max = new_row_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc_front = tl.dot(probs.to(front.dtype), front, acc_front * rescale[:, None], input_precision="ieee")
        acc_back = tl.dot(probs.to(back.dtype), back, acc_back * rescale[:, None], input_precision="ieee")

    queries = row * NUM_HEADS + heads
    if num_splits == 1:
        out_ptrs = out_ptr + (queries * HEAD_DIM)[:, None]
        tl.store(out_ptrs + front_dims, acc_front / row_sum[:, None], front_mask)
        tl.store(out_ptrs + back_dims, acc_back / row_sum[:, None], back_mask)
    else:
        partial_ptrs = partials_ptr + (queries * num_splits + split) * (BLOCK_D + PARTIAL_EXTRAS)
        tl.store(partial_ptrs[:, None] + front_dims, acc_front, front_mask)
        tl.store(partial_ptrs[:, None] + back_dims, acc_back, back_mask)
        tl.store(partial_ptrs + BLOCK_D, row_max, head_mask)
        tl.store(partial_ptrs + BLOCK_D + 1, row_sum, head_mask)
