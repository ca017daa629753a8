"""The Triton kernel that cuts a step's attention into work items, on the device, by each sequence's length.

A sequence's queries for one KV head are numbered token by token, and cut into tiles of BLOCK_M. A work item is one
tile and a range of KV positions. A tile with a long context has several items, its splits, which are merged later.

A plan is an int32 array of entries, ENTRY_SIZE numbers each. The first is the header. The work items follow, the splits
before the others, so that a split's index is also that of its partial result. Last come the merges, one for each tile
that is split.

For batch invariance, a context is cut into segments at fixed positions. A split is then exactly one segment, and an
item that is not split merges its segments itself, so the plan changes no bit of the result.
"""

import triton
import triton.language as tl

PLAN_ENTRY_SIZE = 8
ENTRY_SIZE = tl.constexpr(PLAN_ENTRY_SIZE)
# The header's fields.
NUM_ITEMS = tl.constexpr(0)
NUM_SPLIT_ITEMS = tl.constexpr(1)
NUM_MERGES = tl.constexpr(2)
# A work item's fields. The first four describe its sequence.
FIRST_ROW = tl.constexpr(0)
QUERY_LEN = tl.constexpr(1)
FIRST_POSITION = tl.constexpr(2)
SLOT = tl.constexpr(3)
FIRST_QUERY = tl.constexpr(4)
KV_START = tl.constexpr(5)
KV_END = tl.constexpr(6)
# A merge's fields.
FIRST_ITEM = tl.constexpr(0)
NUM_SPLITS = tl.constexpr(1)

BLOCK = tl.constexpr(256)  # the sequences or items that are handled at once
MIN_SPLIT_TILES = tl.constexpr(2)  # the fewest KV tiles that are worth a program
MAX_SPLITS = tl.constexpr(64)  # of a tile, unless segments decide
# Without a window, the first 32 segments are equally long. From there on their length doubles every 16 segments.
LOG2_SEGMENTS_PER_DOUBLING = tl.constexpr(4)
SEGMENTS_PER_DOUBLING = tl.constexpr(16)


@triton.jit
def segment_at(position: tl.tensor, SEGMENT_LEN: tl.constexpr, SLIDING_WINDOW: tl.constexpr) -> tl.tensor:
    segment = position // SEGMENT_LEN
    if SLIDING_WINDOW is None:
        floor_log2 = (segment.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        num_doublings = tl.maximum(floor_log2 - LOG2_SEGMENTS_PER_DOUBLING, 0)
        segment = num_doublings * SEGMENTS_PER_DOUBLING + (segment >> num_doublings)
    return segment


@triton.jit
def segment_start(segment: tl.tensor, SEGMENT_LEN: tl.constexpr, SLIDING_WINDOW: tl.constexpr) -> tl.tensor:
    if SLIDING_WINDOW is None:
        # The limit keeps a segment far past any context from overflowing.
        num_doublings = tl.minimum(tl.maximum(segment // SEGMENTS_PER_DOUBLING - 1, 0), 12)
        segment = (segment - num_doublings * SEGMENTS_PER_DOUBLING) << num_doublings
    return segment * SEGMENT_LEN


@triton.jit
def _window_start(position: tl.tensor, SLIDING_WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if SLIDING_WINDOW is None else tl.maximum(position + 1 - SLIDING_WINDOW, 0)


@triton.jit
def _load_sequences(
    seqs: tl.tensor, num_seqs: tl.tensor, query_start_loc_ptr: tl.tensor, positions_ptr: tl.tensor,
    min_query_len: tl.tensor, max_query_len: tl.tensor,
    QUERIES_PER_KV: tl.constexpr, BLOCK_M: tl.constexpr, SLIDING_WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The sequences' numbers of tiles and their ranges of KV positions. One that is not planned here has no tiles."""
    first_rows = tl.load(query_start_loc_ptr + seqs, seqs < num_seqs, other=0)
    query_lens = tl.load(query_start_loc_ptr + seqs + 1, seqs < num_seqs, other=0) - first_rows
    is_planned = (query_lens >= min_query_len) & (query_lens <= max_query_len)
    first_positions = tl.load(positions_ptr + first_rows, is_planned, other=0)
    num_tiles = tl.where(is_planned, (query_lens * QUERIES_PER_KV + BLOCK_M - 1) // BLOCK_M, 0)
    return num_tiles, _window_start(first_positions, SLIDING_WINDOW), first_positions + query_lens


@triton.jit
def _count_splits(
    kv_start: tl.tensor, kv_end: tl.tensor, split_len: tl.tensor,
    SEGMENT_LEN: tl.constexpr, SLIDING_WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if SEGMENT_LEN is None:
        num_splits = tl.minimum((kv_end - kv_start + split_len - 1) // split_len, MAX_SPLITS)
    else:
        last_segment = segment_at(kv_end - 1, SEGMENT_LEN, SLIDING_WINDOW)
        num_splits = last_segment + 1 - segment_at(kv_start, SEGMENT_LEN, SLIDING_WINDOW)
    return tl.where(kv_end - kv_start > split_len, num_splits, 1)


@triton.jit(
    do_not_specialize=["num_seqs", "min_query_len", "max_query_len", "wanted_items", "max_split_items", "max_items"]
)
def plan_attention_kernel(
    plan_ptr: tl.tensor, query_start_loc_ptr: tl.tensor, positions_ptr: tl.tensor, slots_ptr: tl.tensor,
    num_seqs: tl.tensor, min_query_len: tl.tensor, max_query_len: tl.tensor,
    wanted_items: tl.tensor, max_split_items: tl.tensor, max_items: tl.tensor,
    QUERIES_PER_KV: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_KV: tl.constexpr,
    SEGMENT_LEN: tl.constexpr, SLIDING_WINDOW: tl.constexpr, IS_BIDIRECTIONAL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence. It plans those whose number of rows is within the two bounds.

    A context is split if it is longer than an even share of the work among `wanted_items`. So fewer tiles than that
    are split. The share is doubled until the splits number at most `max_split_items`.
    """
    seq = tl.program_id(0)
    num_tiles, seq_kv_start, seq_len = _load_sequences(
        seq, num_seqs, query_start_loc_ptr, positions_ptr, min_query_len, max_query_len,
        QUERIES_PER_KV, BLOCK_M, SLIDING_WINDOW,
    )  # fmt: skip
    if (num_tiles == 0) & (seq < num_seqs - 1):  # the last program writes the header
        return

    total_len = tl.full((), 0, tl.int64)
    for first_seq in range(0, num_seqs, BLOCK):
        tile_counts, kv_starts, kv_ends = _load_sequences(
            first_seq + tl.arange(0, BLOCK), num_seqs, query_start_loc_ptr, positions_ptr, min_query_len, max_query_len,
            QUERIES_PER_KV, BLOCK_M, SLIDING_WINDOW,
        )  # fmt: skip
        total_len += tl.sum(tile_counts.to(tl.int64) * (kv_ends - kv_starts))
    even_share = tl.minimum((total_len + wanted_items - 1) // wanted_items, 1 << 29).to(tl.int32)
    next_split_len = tl.maximum(even_share, MIN_SPLIT_TILES * BLOCK_KV)

    # The `earlier` counts are those of the sequences before this one.
    zero = tl.full((), 0, tl.int32)
    earlier_split_items, earlier_split_tiles, earlier_whole_tiles = zero, zero, zero
    split_len = next_split_len
    num_split_items = max_split_items + 1
    while num_split_items > max_split_items:
        split_len = next_split_len
        next_split_len *= 2
        num_split_items, earlier_split_items, earlier_split_tiles, earlier_whole_tiles = zero, zero, zero, zero
        for first_seq in range(0, num_seqs, BLOCK):
            seqs = first_seq + tl.arange(0, BLOCK)
            tile_counts, kv_starts, kv_ends = _load_sequences(
                seqs, num_seqs, query_start_loc_ptr, positions_ptr, min_query_len, max_query_len,
                QUERIES_PER_KV, BLOCK_M, SLIDING_WINDOW,
            )  # fmt: skip
            split_counts = _count_splits(kv_starts, kv_ends, split_len, SEGMENT_LEN, SLIDING_WINDOW)
            split_tiles = tl.where(split_counts > 1, tile_counts, 0)
            num_split_items += tl.sum(split_tiles * split_counts)
            earlier_split_items += tl.sum(tl.where(seqs < seq, split_tiles * split_counts, 0))
            earlier_split_tiles += tl.sum(tl.where(seqs < seq, split_tiles, 0))
            earlier_whole_tiles += tl.sum(tl.where(seqs < seq, tile_counts - split_tiles, 0))

    num_splits = _count_splits(seq_kv_start, seq_len, split_len, SEGMENT_LEN, SLIDING_WINDOW)
    is_split = num_splits > 1
    if seq == num_seqs - 1:
        tl.store(plan_ptr + NUM_ITEMS, num_split_items + earlier_whole_tiles + tl.where(is_split, 0, num_tiles))
        tl.store(plan_ptr + NUM_SPLIT_ITEMS, num_split_items)
        tl.store(plan_ptr + NUM_MERGES, earlier_split_tiles + tl.where(is_split, num_tiles, 0))
    if num_tiles == 0:
        return

    first_row = tl.load(query_start_loc_ptr + seq)
    first_position = tl.load(positions_ptr + first_row)
    slot = tl.load(slots_ptr + first_row)
    query_len = seq_len - first_position
    first_item = tl.where(is_split, earlier_split_items, num_split_items + earlier_whole_tiles)
    for first_index in range(0, num_tiles * num_splits, BLOCK):
        indices = first_index + tl.arange(0, BLOCK)
        mask = indices < num_tiles * num_splits
        splits = indices % num_splits
        # Tiles are taken in reverse, so that a prompt's last tiles, which have the longest contexts, start first.
        first_queries = (num_tiles - 1 - indices // num_splits) * BLOCK_M
        starts = _window_start(first_position + first_queries // QUERIES_PER_KV, SLIDING_WINDOW)
        ends = tl.minimum(first_position + (first_queries + BLOCK_M - 1) // QUERIES_PER_KV + 1, seq_len)
        if IS_BIDIRECTIONAL:
            ends = tl.maximum(ends, seq_len)
        if is_split:
            starts, ends = _split_range(starts, ends, splits, num_splits, BLOCK_KV, SEGMENT_LEN, SLIDING_WINDOW)
            merge_ptrs = entry_at(plan_ptr, max_items + earlier_split_tiles + indices // num_splits)
            tl.store(merge_ptrs + FIRST_ITEM, first_item + indices, mask & (splits == 0))
            tl.store(merge_ptrs + NUM_SPLITS, num_splits, mask & (splits == 0))
        item_ptrs = entry_at(plan_ptr, first_item + indices)
        tl.store(item_ptrs + FIRST_ROW, first_row, mask)
        tl.store(item_ptrs + QUERY_LEN, query_len, mask)
        tl.store(item_ptrs + FIRST_POSITION, first_position, mask)
        tl.store(item_ptrs + SLOT, slot, mask)
        tl.store(item_ptrs + FIRST_QUERY, first_queries, mask)
        tl.store(item_ptrs + KV_START, starts, mask)
        tl.store(item_ptrs + KV_END, ends, mask)


@triton.jit
def _split_range(
    kv_start: tl.tensor, kv_end: tl.tensor, split: tl.tensor, num_splits: tl.tensor,
    BLOCK_KV: tl.constexpr, SEGMENT_LEN: tl.constexpr, SLIDING_WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """One split's part of a range. Splits meet at multiples of BLOCK_KV. An empty part is (0, 0)."""
    if SEGMENT_LEN is None:
        first_tile = kv_start // BLOCK_KV
        num_kv_tiles = (kv_end + BLOCK_KV - 1) // BLOCK_KV - first_tile
        start = (first_tile + num_kv_tiles * split // num_splits) * BLOCK_KV
        end = (first_tile + num_kv_tiles * (split + 1) // num_splits) * BLOCK_KV
    else:
        segment = segment_at(kv_start, SEGMENT_LEN, SLIDING_WINDOW) + split
        start = segment_start(segment, SEGMENT_LEN, SLIDING_WINDOW)
        end = segment_start(segment + 1, SEGMENT_LEN, SLIDING_WINDOW)
    start = tl.maximum(start, kv_start)
    end = tl.minimum(end, kv_end)
    return tl.where(start < end, start, 0), tl.where(start < end, end, 0)


@triton.jit
def entry_at(plan_ptr: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Work item `index`. The merges begin at the index `max_items`."""
    return plan_ptr + (1 + index) * ENTRY_SIZE
