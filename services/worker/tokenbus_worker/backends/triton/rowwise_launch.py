"""Launching the kernels that work on each row by itself."""

import torch
from torch import Tensor

from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.interface import Activation, NormParams, RoutingParams
from tokenbus_worker.backends.triton.rowwise import (
    activation_kernel,
    moe_combine_kernel,
    norm_kernel,
    select_experts_kernel,
)
from tokenbus_worker.backends.triton.sample import sample_kernel
from tokenbus_worker.backends.triton.target import Target
from tokenbus_worker.backends.triton.tiling import block_for


def launch_select_experts(logits: Tensor, params: RoutingParams) -> tuple[Tensor, Tensor]:
    top_k = params.top_k
    num_rows, num_experts = logits.shape
    topk_ids = logits.new_empty(num_rows * top_k, dtype=torch.int32)
    topk_weights = logits.new_empty(num_rows * top_k, dtype=torch.float32)
    select_experts_kernel[num_rows,](
        logits_ptr=logits,
        selection_bias_ptr=params.selection_bias,
        expert_scales_ptr=params.expert_scales,
        topk_ids_ptr=topk_ids,
        topk_weights_ptr=topk_weights,
        LOGITS_STRIDE=logits.stride(0),
        NUM_EXPERTS=num_experts,
        BLOCK_E=block_for(num_experts),
        TOP_K=top_k,
        RENORMALIZE=params.renormalize,
        SCORING=params.scoring,
        NUM_GROUPS=params.num_groups,
        TOP_K_GROUPS=params.top_k_groups,
        num_warps=1,
    )
    return topk_ids, topk_weights


def launch_norm(residual: Tensor, update: Tensor | None, params: NormParams) -> Tensor:
    num_rows, width = residual.shape
    out = residual.new_empty(num_rows, width)
    block_n = block_for(width)
    norm_kernel[num_rows,](
        residual_ptr=residual,
        update_ptr=update,
        weight_ptr=params.weight,
        bias_ptr=params.bias,
        out_ptr=out,
        epsilon=params.epsilon,
        RESIDUAL_STRIDE=residual.stride(0),
        UPDATE_STRIDE=0 if update is None else update.stride(0),
        WIDTH=width,
        BLOCK_N=block_n,
        num_warps=min(16, max(1, block_n // 256)),
    )
    return out


def launch_activate(x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
    num_rows, width = x.shape
    out = x.new_empty(num_rows, width)
    block_n = 1024
    activation_kernel[num_rows, cdiv(width, block_n)](
        x_ptr=x,
        factor_ptr=factor,
        out_ptr=out,
        ACTIVATION=activation,
        X_STRIDE=x.stride(0),
        FACTOR_STRIDE=0 if factor is None else factor.stride(0),
        WIDTH=width,
        BLOCK_N=block_n,
    )
    return out


def launch_sample(logits: Tensor, params: Tensor, target: Target) -> Tensor:
    num_rows, vocab_size = logits.shape
    out = logits.new_empty(num_rows, dtype=torch.int32)
    max_block_v = 4096 if target.capability >= 100 else 8192  # The larger tile spills on sm_100.
    block_v = min(max_block_v, block_for(vocab_size))
    sample_kernel[num_rows,](logits.contiguous(), params, out, VOCAB_SIZE=vocab_size, BLOCK_V=block_v, num_warps=16)
    return out


def launch_moe_combine(x: Tensor, topk_weights: Tensor, top_k: int) -> Tensor:
    num_rows = len(x) // top_k
    width = x.shape[1]
    out = x.new_empty(num_rows, width)
    block_n = 256
    moe_combine_kernel[num_rows, cdiv(width, block_n)](
        x, topk_weights, out, top_k, x_stride=x.stride(0), width=width, BLOCK_M=block_for(top_k), BLOCK_N=block_n
    )
    return out
