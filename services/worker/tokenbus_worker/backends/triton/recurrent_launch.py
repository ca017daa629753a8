"""Launching the kernels of the recurrent layers."""

import triton
from torch import Tensor

from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import (
    DeltaNetParams,
    ScanParams,
)
from tokenbus_worker.backends.triton.recurrent import (
    causal_conv1d_kernel,
    gated_delta_rule_kernel,
    selective_scan_kernel,
)
from tokenbus_worker.backends.triton.tiling import block_for


def launch_causal_conv1d(batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    kernel_size, num_channels = weight.shape
    out = x.new_empty(x.shape)
    is_decode = batch.is_decode
    block_m = max(4 if is_decode else 32, triton.next_power_of_2(kernel_size))
    block_n = 256 if is_decode else 64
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


def launch_gated_delta_rule(batch: Batch, qkv: Tensor, gates: Tensor, params: DeltaNetParams, states: Tensor) -> Tensor:
    _, num_v_heads, k_dim, v_dim = states.shape
    out = qkv.new_empty(batch.num_tokens, num_v_heads * v_dim)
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
        num_warps=1,  # so that the sums need no barrier
    )
    return out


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
