"""Launching the kernels of the recurrent layers."""

import torch
import triton
from torch import Tensor

from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import DeltaNetParams, ScanParams
from tokenbus_worker.backends.triton.chunked_delta_rule import (
    NUM_ROW_FACTORS,
    list_long_sequences_kernel,
    prepare_chunks_kernel,
    scan_chunks_kernel,
)
from tokenbus_worker.backends.triton.recurrent import (
    causal_conv1d_kernel,
    gated_delta_rule_kernel,
    selective_scan_kernel,
)
from tokenbus_worker.backends.triton.target import Target
from tokenbus_worker.backends.triton.tiling import block_for

MIN_CHUNKED_LEN = 16  # A sequence with fewer rows in a step goes token by token.
CHUNKED_PROGRAMS_PER_SM = 2


def launch_causal_conv1d(batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    kernel_size, num_channels = weight.shape
    out = x.new_empty(x.shape)
    block_m = max(4 if batch.is_decode else 32, triton.next_power_of_2(kernel_size))
    block_n = 256 if batch.is_decode else 64
    causal_conv1d_kernel[batch.num_seqs, cdiv(num_channels, block_n)](
        x_ptr=x,
        weight_ptr=weight,
        bias_ptr=bias,
        states_ptr=states,
        out_ptr=out,
        positions_ptr=batch.positions,
        state_slots_ptr=batch.state_slots,
        query_start_loc_ptr=batch.query_start_loc,
        X_STRIDE=x.stride(0),
        NUM_CHANNELS=num_channels,
        KERNEL_SIZE=kernel_size,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    return out


def launch_gated_delta_rule(
    batch: Batch, qkv: Tensor, gates: Tensor, params: DeltaNetParams, states: Tensor, target: Target
) -> Tensor:
    _, num_v_heads, k_dim, v_dim = states.shape
    out = qkv.new_empty(batch.num_tokens, num_v_heads * v_dim)
    # The chunked form's bits depend on where a chunk begins, and it gains nothing without tensor cores.
    may_chunk = not target.is_deterministic and qkv.dtype.itemsize == 2
    uses_chunks = may_chunk and not batch.is_decode and batch.num_tokens >= MIN_CHUNKED_LEN
    if uses_chunks:
        _launch_chunked_delta_rule(batch, qkv, gates, params, states, out, target)
    block_v = 16
    gated_delta_rule_kernel[batch.num_seqs, num_v_heads, cdiv(v_dim, block_v)](
        qkv_ptr=qkv,
        gates_ptr=gates,
        decay_rates_ptr=params.decay_rates,
        dt_bias_ptr=params.dt_bias,
        states_ptr=states,
        out_ptr=out,
        positions_ptr=batch.positions,
        state_slots_ptr=batch.state_slots,
        query_start_loc_ptr=batch.query_start_loc,
        QKV_STRIDE=qkv.stride(0),
        GATES_STRIDE=gates.stride(0),
        NUM_K_HEADS=params.num_key_heads,
        NUM_V_HEADS=num_v_heads,
        K_DIM=k_dim,
        V_DIM=v_dim,
        BLOCK_K=block_for(k_dim),
        BLOCK_V=block_v,
        MIN_CHUNKED_LEN=MIN_CHUNKED_LEN if uses_chunks else None,
        num_warps=1,  # so that the sums need no barrier
    )
    return out


def _launch_chunked_delta_rule(
    batch: Batch, qkv: Tensor, gates: Tensor, params: DeltaNetParams, states: Tensor, out: Tensor, target: Target
) -> None:
    """Writes the rows of the long sequences. The grids are small, since a graph has room for hundreds of sequences."""
    _, num_v_heads, k_dim, v_dim = states.shape
    long_seqs = batch.query_start_loc.new_empty(1 + batch.num_seqs)
    list_long_sequences_kernel[1,](
        batch.query_start_loc, long_seqs, batch.num_seqs, MIN_QUERY_LEN=MIN_CHUNKED_LEN, BLOCK_S=512
    )
    log2_chunk = 6 if target.has_async_mma else 5  # The other GPUs keep a matmul's operands in registers.
    common_arguments = {
        "qkv_ptr": qkv,
        "query_start_loc_ptr": batch.query_start_loc,
        "long_seqs_ptr": long_seqs,
        "solves_ptr": qkv.new_empty(batch.num_tokens, num_v_heads, 1 << log2_chunk),
        "scores_ptr": qkv.new_empty(batch.num_tokens, num_v_heads, 1 << log2_chunk),
        "factors_ptr": qkv.new_empty(batch.num_tokens, num_v_heads, NUM_ROW_FACTORS, dtype=torch.float32),
        "QKV_STRIDE": qkv.stride(0),
        "NUM_K_HEADS": params.num_key_heads,
        "NUM_V_HEADS": num_v_heads,
        "K_DIM": k_dim,
        "BLOCK_K": block_for(k_dim),
        "LOG2_CHUNK": log2_chunk,
    }
    num_programs = CHUNKED_PROGRAMS_PER_SM * target.num_sms
    prepare_chunks_kernel[num_v_heads, cdiv(num_programs, num_v_heads)](
        gates_ptr=gates,
        decay_rates_ptr=params.decay_rates,
        dt_bias_ptr=params.dt_bias,
        GATES_STRIDE=gates.stride(0),
        **common_arguments,
        num_warps=4,
        num_stages=1,
    )
    block_v = 32
    num_v_tiles = cdiv(v_dim, block_v)
    scan_chunks_kernel[num_v_heads, num_v_tiles, cdiv(num_programs, num_v_heads * num_v_tiles)](
        states_ptr=states,
        out_ptr=out,
        positions_ptr=batch.positions,
        state_slots_ptr=batch.state_slots,
        V_DIM=v_dim,
        BLOCK_V=block_v,
        **common_arguments,
        num_warps=8 if target.capability >= 100 else 4,  # Four warps spill on sm_100.
        num_stages=2,
    )


def launch_selective_scan(batch: Batch, xbc: Tensor, dt: Tensor, params: ScanParams, states: Tensor) -> Tensor:
    _, num_heads, state_dim, head_dim = states.shape
    out = xbc.new_empty(batch.num_tokens, num_heads * head_dim)
    block_d = 16
    selective_scan_kernel[batch.num_seqs, num_heads, cdiv(head_dim, block_d)](
        xbc_ptr=xbc,
        dt_ptr=dt,
        decay_rates_ptr=params.decay_rates,
        dt_bias_ptr=params.dt_bias,
        skip_ptr=params.skip,
        states_ptr=states,
        out_ptr=out,
        positions_ptr=batch.positions,
        state_slots_ptr=batch.state_slots,
        query_start_loc_ptr=batch.query_start_loc,
        XBC_STRIDE=xbc.stride(0),
        DT_STRIDE=dt.stride(0),
        NUM_HEADS=num_heads,
        STATE_DIM=state_dim,
        HEAD_DIM=head_dim,
        BLOCK_S=block_for(state_dim),
        BLOCK_D=block_d,
        num_warps=1,  # so that the sums need no barrier
    )
    return out
