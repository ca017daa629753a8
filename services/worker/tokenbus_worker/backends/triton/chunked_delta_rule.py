"""The gated delta rule in chunks of tokens, which turns a prefill's recurrence into matmuls.

Within a chunk, let g be the running sum of the log decays, and S the state before the chunk. For j <= i let
D[i, j] = exp(g[i] - g[j]). With normalized keys K and queries Q, and A = beta * D * (K @ K.T) below the diagonal:

    deltas = inverse(I + A) @ (beta * (V - exp(g) * K @ S))
    out = exp(g) * Q @ S + (D * (Q @ K.T)) @ deltas
    S = exp(g[-1]) * S + (D[-1] * K).T @ deltas

The two square matrices do not depend on S, so `prepare_chunks_kernel` computes them for all chunks at once.
`scan_chunks_kernel` then goes through each sequence's chunks in order.
"""

import triton
import triton.language as tl

from tokenbus_worker.backends.triton.recurrent import L2_NORM_EPSILON, softplus

# For every row and head, `factors` has these four numbers.
NUM_ROW_FACTORS = 4
ROW_FACTORS = tl.constexpr(NUM_ROW_FACTORS)
QUERY_FACTOR = tl.constexpr(0)  # exp(g) over the query's norm
KEY_FACTOR = tl.constexpr(1)  # exp(g) over the key's norm
UPDATE_FACTOR = tl.constexpr(2)  # D[-1] over the key's norm
DECAY = tl.constexpr(3)  # exp(g)


@triton.jit(do_not_specialize=["num_seqs"])
def list_long_sequences_kernel(
    query_start_loc_ptr: tl.tensor, long_seqs_ptr: tl.tensor, num_seqs: tl.tensor,
    MIN_QUERY_LEN: tl.constexpr, BLOCK_S: tl.constexpr,
) -> None:  # fmt: skip
    """One program, which writes the number of sequences with at least MIN_QUERY_LEN rows, and then their indices."""
    count = 0
    for first_seq in range(0, num_seqs, BLOCK_S):
        seqs = first_seq + tl.arange(0, BLOCK_S)
        starts = tl.load(query_start_loc_ptr + seqs, seqs < num_seqs, other=0)
        ends = tl.load(query_start_loc_ptr + seqs + 1, seqs < num_seqs, other=0)
        is_long = ends - starts >= MIN_QUERY_LEN
        tl.store(long_seqs_ptr + count + tl.cumsum(is_long.to(tl.int32)), seqs, is_long)
        count += tl.sum(is_long.to(tl.int32))
    tl.store(long_seqs_ptr, count)


@triton.jit
def _invert_unit_lower(a: tl.tensor, LOG2_CHUNK: tl.constexpr) -> tl.tensor:
    """inverse(I + A), where A is the part of `a` below the diagonal.

    Each level doubles the size of the diagonal blocks that are inverted. A power series would take as many matmuls,
    but its terms grow without bound where keys repeat.
    """
    rows = tl.arange(0, 1 << LOG2_CHUNK)[:, None]
    columns = tl.arange(0, 1 << LOG2_CHUNK)[None, :]
    # No entry is much above 1, so fp16 is as exact as the tensor cores' tf32, in half the registers.
    a = tl.where(rows > columns, a, 0).to(tl.float16)
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -a, 0)).to(tl.float16)
    for level in range(1, LOG2_CHUNK):
        joins_two_blocks = (rows ^ columns) >> level == 1
        left_product = tl.dot(inverse, tl.where(joins_two_blocks, a, 0)).to(tl.float16)
        inverse -= tl.dot(left_product, inverse).to(tl.float16)
    return inverse


@triton.jit
def _inverse_norms(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + L2_NORM_EPSILON)


@triton.jit
def prepare_chunks_kernel(
    qkv_ptr: tl.tensor, gates_ptr: tl.tensor, decay_rates_ptr: tl.tensor, dt_bias_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor, long_seqs_ptr: tl.tensor,
    solves_ptr: tl.tensor, scores_ptr: tl.tensor, factors_ptr: tl.tensor,
    QKV_STRIDE: tl.constexpr, GATES_STRIDE: tl.constexpr, NUM_K_HEADS: tl.constexpr, NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr, BLOCK_K: tl.constexpr, LOG2_CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each value head and lane. The lanes take turns at a sequence's chunks.

    `solves` gets inverse(I + A) * beta, and `scores` gets D * (Q @ K.T). Both are [row, value head, CHUNK].
    """
    CHUNK: tl.constexpr = 1 << LOG2_CHUNK
    v_head = tl.program_id(0)
    num_lanes = tl.num_programs(1)
    tokens = tl.arange(0, CHUNK)
    k_dims = tl.arange(0, BLOCK_K)[None, :]
    q_ptr = qkv_ptr + v_head // (NUM_V_HEADS // NUM_K_HEADS) * K_DIM
    decay_rate = tl.load(decay_rates_ptr + v_head)
    dt_bias = tl.load(dt_bias_ptr + v_head)

    # Hoisted out of these loops, the square masks would take more registers than there are.
    for index in tl.range(tl.load(long_seqs_ptr), disable_licm=True):
        seq = tl.load(long_seqs_ptr + 1 + index)
        end_row = tl.load(query_start_loc_ptr + seq + 1)
        first_chunk = (tl.program_id(1) + index) % num_lanes  # so that sequences of one chunk go to different lanes
        first_row = tl.load(query_start_loc_ptr + seq) + first_chunk * CHUNK
        for chunk_start in tl.range(first_row, end_row, num_lanes * CHUNK, disable_licm=True):
            rows = (chunk_start + tokens).to(tl.int64)
            row_mask = rows < end_row
            q_ptrs = q_ptr + rows[:, None] * QKV_STRIDE + k_dims
            qk_mask = row_mask[:, None] & (k_dims < K_DIM)
            q = tl.load(q_ptrs, qk_mask, other=0)
            k = tl.load(q_ptrs + NUM_K_HEADS * K_DIM, qk_mask, other=0)
            q_scales = _inverse_norms(q) * K_DIM**-0.5
            k_scales = _inverse_norms(k)
            gate_ptrs = gates_ptr + rows * GATES_STRIDE + v_head
            betas = tl.sigmoid(tl.load(gate_ptrs, row_mask, other=0).to(tl.float32))
            dt = softplus(tl.load(gate_ptrs + NUM_V_HEADS, row_mask, other=0).to(tl.float32) + dt_bias)
            log_decays = tl.cumsum(tl.where(row_mask, -decay_rate * dt, 0))

            head_rows = rows * NUM_V_HEADS + v_head
            factor_ptrs = factors_ptr + head_rows * ROW_FACTORS
            decays = tl.exp(log_decays)
            tl.store(factor_ptrs + QUERY_FACTOR, decays * q_scales, row_mask)
            tl.store(factor_ptrs + KEY_FACTOR, decays * k_scales, row_mask)
            tl.store(factor_ptrs + UPDATE_FACTOR, tl.exp(tl.min(log_decays) - log_decays) * k_scales, row_mask)
            tl.store(factor_ptrs + DECAY, decays, row_mask)

            is_causal = tokens[:, None] >= tokens[None, :]
            key_weights = tl.exp(tl.where(is_causal, log_decays[:, None] - log_decays[None, :], float("-inf")))
            key_weights *= k_scales[None, :]
            offsets = head_rows[:, None] * CHUNK + tokens[None, :]
            scores = tl.dot(q, tl.trans(k)) * key_weights * q_scales[:, None]
            tl.store(scores_ptr + offsets, scores, row_mask[:, None])
            a = tl.dot(k, tl.trans(k)) * key_weights * (betas * k_scales)[:, None]
            tl.store(solves_ptr + offsets, _invert_unit_lower(a, LOG2_CHUNK) * betas[None, :], row_mask[:, None])


@triton.jit
def scan_chunks_kernel(
    qkv_ptr: tl.tensor, states_ptr: tl.tensor, out_ptr: tl.tensor,
    positions_ptr: tl.tensor, state_slots_ptr: tl.tensor, query_start_loc_ptr: tl.tensor, long_seqs_ptr: tl.tensor,
    solves_ptr: tl.tensor, scores_ptr: tl.tensor, factors_ptr: tl.tensor,
    QKV_STRIDE: tl.constexpr, NUM_K_HEADS: tl.constexpr, NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, LOG2_CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each value head, tile of BLOCK_V value dims and lane. The lanes take turns at the sequences."""
    CHUNK: tl.constexpr = 1 << LOG2_CHUNK
    v_head = tl.program_id(0)
    tokens = tl.arange(0, CHUNK)
    k_dims = tl.arange(0, BLOCK_K)
    v_dims = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    state_mask = (k_dims < K_DIM)[:, None] & (v_dims < V_DIM)
    q_ptr = qkv_ptr + v_head // (NUM_V_HEADS // NUM_K_HEADS) * K_DIM
    v_ptr = qkv_ptr + 2 * NUM_K_HEADS * K_DIM + v_head * V_DIM

    for index in range(tl.program_id(2), tl.load(long_seqs_ptr), tl.num_programs(2)):
        seq = tl.load(long_seqs_ptr + 1 + index)
        first_row = tl.load(query_start_loc_ptr + seq)
        end_row = tl.load(query_start_loc_ptr + seq + 1)
        state_slot = tl.load(state_slots_ptr + first_row).to(tl.int64)
        state_ptr = states_ptr + (state_slot * NUM_V_HEADS + v_head) * (K_DIM * V_DIM)
        has_state = tl.load(positions_ptr + first_row) > 0
        state = tl.load(state_ptr + (k_dims[:, None] * V_DIM + v_dims), state_mask & has_state, other=0)

        for chunk_start in range(first_row, end_row, CHUNK):
            rows = (chunk_start + tokens)[:, None].to(tl.int64)
            row_mask = rows < end_row
            q_ptrs = q_ptr + rows * QKV_STRIDE + k_dims[None, :]
            qk_mask = row_mask & (k_dims < K_DIM)[None, :]
            v_mask = row_mask & (v_dims < V_DIM)
            q = tl.load(q_ptrs, qk_mask, other=0)
            k = tl.load(q_ptrs + NUM_K_HEADS * K_DIM, qk_mask, other=0)
            v = tl.load(v_ptr + rows * QKV_STRIDE + v_dims, v_mask, other=0)
            head_rows = rows * NUM_V_HEADS + v_head
            factor_ptrs = factors_ptr + head_rows * ROW_FACTORS
            solve = tl.load(solves_ptr + head_rows * CHUNK + tokens[None, :], row_mask, other=0)
            scores = tl.load(scores_ptr + head_rows * CHUNK + tokens[None, :], row_mask, other=0)

            rounded_state = state.to(q.dtype)
            errors = v - tl.dot(k, rounded_state) * tl.load(factor_ptrs + KEY_FACTOR, row_mask, other=0)
            deltas = tl.dot(solve, errors.to(q.dtype)).to(q.dtype)
            out = tl.dot(q, rounded_state) * tl.load(factor_ptrs + QUERY_FACTOR, row_mask, other=0)
            tl.store(out_ptr + head_rows * V_DIM + v_dims, tl.dot(scores, deltas, out), v_mask)

            last_row = tl.minimum(chunk_start + CHUNK, end_row).to(tl.int64) - 1
            state *= tl.load(factors_ptr + (last_row * NUM_V_HEADS + v_head) * ROW_FACTORS + DECAY)
            decayed_keys = k * tl.load(factor_ptrs + UPDATE_FACTOR, row_mask, other=0)
            state = tl.dot(tl.trans(decayed_keys.to(q.dtype)), deltas, state)
        tl.store(state_ptr + (k_dims[:, None] * V_DIM + v_dims), state, state_mask)
