"""The Triton kernel for n-gram lookup, as `Backend.write_ngram_drafts` defines it."""

import triton
import triton.language as tl
from torch import Tensor

from tokenbus_worker.backends.interface import MAX_NGRAM_SIZE

POSITIONS_PER_TILE = 2048
NUM_WARPS = 8


@triton.jit
def ngram_kernel(
    token_ids_ptr: tl.tensor, requests_ptr: tl.tensor,
    ROW_STRIDE: tl.constexpr, NGRAM_SIZE: tl.constexpr, BLOCK_P: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each request."""
    requests_ptr += tl.program_id(0) * 3
    token_ids_ptr += tl.load(requests_ptr).to(tl.int64) * ROW_STRIDE
    context_len = tl.load(requests_ptr + 1)
    draft_len = tl.load(requests_ptr + 2)

    # A match is ranked by its length, and then by the position after it.
    best_ranks = tl.zeros((BLOCK_P,), tl.int32)
    for tile_start in range(0, context_len, BLOCK_P):
        ends = tile_start + tl.arange(0, BLOCK_P)
        in_context = ends < context_len
        is_matching = in_context
        ranks = tl.where(in_context, ends, 0)
        for distance in tl.static_range(1, NGRAM_SIZE + 1):
            wanted = tl.load(token_ids_ptr + tl.maximum(context_len - distance, 0))
            found = tl.load(token_ids_ptr + ends - distance, in_context & (ends >= distance), other=-1)
            is_matching = is_matching & (found == wanted)
            ranks += tl.where(is_matching, context_len, 0)
        best_ranks = tl.maximum(best_ranks, ranks)
    match_end = tl.max(best_ranks) % context_len

    for tile_start in range(0, draft_len, BLOCK_P):
        offsets = tile_start + tl.arange(0, BLOCK_P)
        draft = tl.load(token_ids_ptr + match_end + offsets % (context_len - match_end), offsets < draft_len)
        tl.store(token_ids_ptr + context_len + offsets, draft, offsets < draft_len)


def launch_ngram(token_ids: Tensor, requests: Tensor) -> None:
    ngram_kernel[(len(requests),)](
        token_ids,
        requests,
        ROW_STRIDE=token_ids.stride(0),
        NGRAM_SIZE=MAX_NGRAM_SIZE,
        BLOCK_P=POSITIONS_PER_TILE,
        num_warps=NUM_WARPS,
    )
