"""The Triton kernels that carry a sequence's state from step to step: the convolution and the recurrences."""

import triton
import triton.language as tl

L2_NORM_EPSILON = tl.constexpr(1e-6)


@triton.jit
def _load_conv_inputs(
    x_ptrs: tl.tensor, state_ptrs: tl.tensor, tokens: tl.tensor, mask: tl.tensor, has_state: tl.tensor,
    X_STRIDE: tl.constexpr, NUM_CHANNELS: tl.constexpr, KERNEL_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A sequence's inputs in fp32. `tokens` counts from its first row in this step, and the state holds those below."""
    from_x = tl.load(x_ptrs + tokens.to(tl.int64) * X_STRIDE, mask & (tokens >= 0), other=0).to(tl.float32)
    state_ptrs += (tokens + KERNEL_SIZE - 1) * NUM_CHANNELS
    return from_x + tl.load(state_ptrs, mask & (tokens < 0) & has_state, other=0)


@triton.jit
def causal_conv1d_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, states_ptr: tl.tensor, out_ptr: tl.tensor,
    positions_ptr: tl.tensor, state_slots_ptr: tl.tensor, query_start_loc_ptr: tl.tensor,
    X_STRIDE: tl.constexpr, NUM_CHANNELS: tl.constexpr, KERNEL_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence and tile of BLOCK_N channels. BLOCK_M must be at least STATE_LEN."""
    STATE_LEN: tl.constexpr = KERNEL_SIZE - 1
    seq = tl.program_id(0)
    first_row = tl.load(query_start_loc_ptr + seq).to(tl.int64)
    query_len = (tl.load(query_start_loc_ptr + seq + 1) - first_row).to(tl.int32)
    if query_len == 0:
        return
    tile_rows = tl.arange(0, BLOCK_M)[:, None]
    channels = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    channel_mask = channels < NUM_CHANNELS
    has_state = tl.load(positions_ptr + first_row) > 0
    state_slot = tl.load(state_slots_ptr + first_row).to(tl.int64)
    state_ptrs = states_ptr + state_slot * STATE_LEN * NUM_CHANNELS + channels
    x_ptrs = x_ptr + (first_row * X_STRIDE + channels)

    for tile_start in range(0, query_len, BLOCK_M):
        tokens = tile_start + tile_rows
        mask = channel_mask & (tokens < query_len)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for tap in tl.static_range(KERNEL_SIZE):
            inputs = _load_conv_inputs(
                x_ptrs, state_ptrs, tokens + tap - STATE_LEN, mask, has_state, X_STRIDE, NUM_CHANNELS, KERNEL_SIZE
            )
            acc += inputs * tl.load(weight_ptr + tap * NUM_CHANNELS + channels, channel_mask)
        if bias_ptr is not None:
            acc += tl.load(bias_ptr + channels, channel_mask)
        tl.store(out_ptr + (first_row + tokens) * NUM_CHANNELS + channels, acc, mask)

    state_mask = channel_mask & (tile_rows < STATE_LEN)
    last_tokens = query_len - STATE_LEN + tile_rows
    new_state = _load_conv_inputs(
        x_ptrs, state_ptrs, last_tokens, state_mask, has_state, X_STRIDE, NUM_CHANNELS, KERNEL_SIZE
    )
    tl.debug_barrier()  # other warps may still be reading the old state
    tl.store(state_ptrs + tile_rows * NUM_CHANNELS, new_state, state_mask)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def _load_l2_normalized(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(ptrs, mask, other=0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + L2_NORM_EPSILON)


@triton.jit
def gated_delta_rule_kernel(
    qkv_ptr: tl.tensor, gates_ptr: tl.tensor, decay_rates_ptr: tl.tensor, dt_bias_ptr: tl.tensor,
    states_ptr: tl.tensor, out_ptr: tl.tensor,
    positions_ptr: tl.tensor, state_slots_ptr: tl.tensor, query_start_loc_ptr: tl.tensor,
    QKV_STRIDE: tl.constexpr, GATES_STRIDE: tl.constexpr, NUM_K_HEADS: tl.constexpr, NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr, V_DIM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    MIN_CHUNKED_LEN: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence, value head and tile of BLOCK_V value dims. `state` is [BLOCK_V, BLOCK_K].

    It goes token by token. A sequence with MIN_CHUNKED_LEN rows or more is left to `scan_chunks_kernel`.
    """
    seq = tl.program_id(0)
    first_row = tl.load(query_start_loc_ptr + seq)
    end_row = tl.load(query_start_loc_ptr + seq + 1)
    if first_row == end_row:
        return
    if MIN_CHUNKED_LEN is not None:  # noqa: SIM102 (this condition is resolved at compile time)
        if end_row - first_row >= MIN_CHUNKED_LEN:
            return
    v_head = tl.program_id(1)
    k_dims = tl.arange(0, BLOCK_K)[None, :]
    v_dims = (tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V))[:, None]
    k_mask = k_dims < K_DIM
    v_mask = v_dims < V_DIM
    state_slot = tl.load(state_slots_ptr + first_row).to(tl.int64)
    state_ptrs = states_ptr + (((state_slot * NUM_V_HEADS + v_head) * K_DIM + k_dims) * V_DIM + v_dims)
    state_mask = k_mask & v_mask
    has_state = tl.load(positions_ptr + first_row) > 0
    state = tl.load(state_ptrs, state_mask & has_state, other=0)
    decay_rate = tl.load(decay_rates_ptr + v_head)
    dt_bias = tl.load(dt_bias_ptr + v_head)

    k_head = v_head // (NUM_V_HEADS // NUM_K_HEADS)
    k_offsets = k_head * K_DIM + k_dims
    v_offsets = v_head * V_DIM + v_dims
    qkv_ptr += first_row.to(tl.int64) * QKV_STRIDE
    gates_ptr = gates_ptr + first_row.to(tl.int64) * GATES_STRIDE + v_head
    out_ptr += first_row.to(tl.int64) * NUM_V_HEADS * V_DIM
    for _ in range(first_row, end_row):
        q = _load_l2_normalized(qkv_ptr + k_offsets, k_mask)
        k = _load_l2_normalized(qkv_ptr + NUM_K_HEADS * K_DIM + k_offsets, k_mask)
        v = tl.load(qkv_ptr + 2 * NUM_K_HEADS * K_DIM + v_offsets, v_mask, other=0).to(tl.float32)
        beta = tl.sigmoid(tl.load(gates_ptr).to(tl.float32))
        a = tl.load(gates_ptr + NUM_V_HEADS).to(tl.float32) + dt_bias
        state *= tl.exp(-decay_rate * softplus(a))
        delta = (v - tl.sum(state * k, 1, keep_dims=True)) * beta
        state += k * delta
        tl.store(out_ptr + v_offsets, tl.sum(state * q, 1, keep_dims=True) * K_DIM**-0.5, v_mask)
        qkv_ptr += QKV_STRIDE
        gates_ptr += GATES_STRIDE
        out_ptr += NUM_V_HEADS * V_DIM
    tl.store(state_ptrs, state, state_mask)


@triton.jit
def selective_scan_kernel(
    xbc_ptr: tl.tensor, dt_ptr: tl.tensor, decay_rates_ptr: tl.tensor, dt_bias_ptr: tl.tensor, skip_ptr: tl.tensor,
    states_ptr: tl.tensor, out_ptr: tl.tensor,
    positions_ptr: tl.tensor, state_slots_ptr: tl.tensor, query_start_loc_ptr: tl.tensor,
    XBC_STRIDE: tl.constexpr, DT_STRIDE: tl.constexpr, NUM_HEADS: tl.constexpr,
    STATE_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence, head and tile of BLOCK_D of its dims. `state` is [BLOCK_D, BLOCK_S]."""
    seq = tl.program_id(0)
    first_row = tl.load(query_start_loc_ptr + seq)
    end_row = tl.load(query_start_loc_ptr + seq + 1)
    if first_row == end_row:
        return
    head = tl.program_id(1)
    state_dims = tl.arange(0, BLOCK_S)[None, :]
    dims = (tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D))[:, None]
    bc_mask = state_dims < STATE_DIM
    x_mask = dims < HEAD_DIM
    state_slot = tl.load(state_slots_ptr + first_row).to(tl.int64)
    state_ptrs = states_ptr + (((state_slot * NUM_HEADS + head) * STATE_DIM + state_dims) * HEAD_DIM + dims)
    has_state = tl.load(positions_ptr + first_row) > 0
    state = tl.load(state_ptrs, bc_mask & x_mask & has_state, other=0)
    decay_rate = tl.load(decay_rates_ptr + head)
    dt_bias = tl.load(dt_bias_ptr + head)
    skip = tl.load(skip_ptr + head)

    x_offsets = head * HEAD_DIM + dims
    b_offsets = NUM_HEADS * HEAD_DIM + state_dims
    xbc_ptr += first_row.to(tl.int64) * XBC_STRIDE
    dt_ptr = dt_ptr + first_row.to(tl.int64) * DT_STRIDE + head
    out_ptr += first_row.to(tl.int64) * NUM_HEADS * HEAD_DIM
    for _ in range(first_row, end_row):
        x = tl.load(xbc_ptr + x_offsets, x_mask, other=0).to(tl.float32)
        b = tl.load(xbc_ptr + b_offsets, bc_mask, other=0).to(tl.float32)
        c = tl.load(xbc_ptr + STATE_DIM + b_offsets, bc_mask, other=0).to(tl.float32)
        dt = softplus(tl.load(dt_ptr).to(tl.float32) + dt_bias)
        state = state * tl.exp(-decay_rate * dt) + b * (dt * x)
        tl.store(out_ptr + x_offsets, tl.sum(state * c, 1, keep_dims=True) + skip * x, x_mask)
        xbc_ptr += XBC_STRIDE
        dt_ptr += DT_STRIDE
        out_ptr += NUM_HEADS * HEAD_DIM
    tl.store(state_ptrs, state, bc_mask & x_mask)
