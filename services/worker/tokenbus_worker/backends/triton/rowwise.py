"""The Triton kernels that treat each row by itself: norms, activations, and a MoE's routing and weighted sum."""

import triton
import triton.language as tl

from tokenbus_worker.backends.interface import SWIGLU_OAI_ALPHA, SWIGLU_OAI_LIMIT

OAI_ALPHA = tl.constexpr(SWIGLU_OAI_ALPHA)
OAI_LIMIT = tl.constexpr(SWIGLU_OAI_LIMIT)


@triton.jit
def norm_kernel(
    residual_ptr: tl.tensor, update_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    epsilon: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr, UPDATE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row. An RMSNorm or, with a bias, a LayerNorm."""
    columns = tl.arange(0, BLOCK_N)
    mask = columns < WIDTH
    row = tl.program_id(0).to(tl.int64)
    residual_ptrs = residual_ptr + (row * RESIDUAL_STRIDE + columns)
    x = tl.load(residual_ptrs, mask, other=0)
    weight = tl.load(weight_ptr + columns, mask).to(tl.float32)
    if update_ptr is not None:
        update = tl.load(update_ptr + (row * UPDATE_STRIDE + columns), mask, other=0)
        x = (x.to(tl.float32) + update.to(tl.float32)).to(x.dtype)
        tl.store(residual_ptrs, x, mask)
    x = x.to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(mask, x - tl.sum(x) / WIDTH, 0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * weight
    if bias_ptr is not None:
        x += tl.load(bias_ptr + columns, mask)
    tl.store(out_ptr + (row * WIDTH + columns), x, mask)


@triton.jit
def activation_kernel(
    x_ptr: tl.tensor, factor_ptr: tl.tensor, out_ptr: tl.tensor, ACTIVATION: tl.constexpr,
    X_STRIDE: tl.constexpr, FACTOR_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and tile of BLOCK_N columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = columns < WIDTH
    x = tl.load(x_ptr + row * X_STRIDE + columns, mask, other=0).to(tl.float32)
    if factor_ptr is not None:
        factor = tl.load(factor_ptr + row * FACTOR_STRIDE + columns, mask, other=0).to(tl.float32)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0.0)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "swiglu_oai":
        x = tl.minimum(x, OAI_LIMIT)
        x *= tl.sigmoid(x * OAI_ALPHA)
        if factor_ptr is not None:
            factor = tl.minimum(tl.maximum(factor, -OAI_LIMIT), OAI_LIMIT) + 1
    else:
        tl.static_assert(ACTIVATION == "identity")
    if factor_ptr is not None:
        x *= factor
    tl.store(out_ptr + row * WIDTH + columns, x, mask)


@triton.jit
def _keep_best_groups(
    priorities: tl.tensor, NUM_EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr,
    NUM_GROUPS: tl.constexpr, TOP_K_GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The priorities, with -inf outside the best groups. A group is ranked by its two best experts."""
    experts = tl.arange(0, BLOCK_E)
    groups = experts // (NUM_EXPERTS // NUM_GROUPS)
    group_scores = tl.full((BLOCK_E,), float("-inf"), tl.float32)  # for every expert, that of its group
    for group in range(NUM_GROUPS):
        members = tl.where(groups == group, priorities, float("-inf"))
        best, best_expert = tl.max(members, 0, return_indices=True)
        second = tl.max(tl.where(experts == best_expert, float("-inf"), members))
        group_scores = tl.where(groups == group, best + second, group_scores)
    kept = tl.full((BLOCK_E,), float("-inf"), tl.float32)
    for _ in range(TOP_K_GROUPS):
        best_group = tl.min(tl.where(group_scores == tl.max(group_scores), groups, NUM_GROUPS - 1))
        kept = tl.where(groups == best_group, priorities, kept)
        group_scores = tl.where(groups == best_group, float("-inf"), group_scores)
    return kept


@triton.jit
def select_experts_kernel(
    logits_ptr: tl.tensor, selection_bias_ptr: tl.tensor, expert_scales_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor, topk_weights_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr, NUM_EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr, SCORING: tl.constexpr, NUM_GROUPS: tl.constexpr, TOP_K_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK_E)  # a lane is a rank in `topk_*`, and elsewhere an expert
    is_expert = lanes < NUM_EXPERTS
    logits = tl.load(logits_ptr + row * LOGITS_STRIDE + lanes, is_expert, other=float("-inf")).to(tl.float32)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    priorities = tl.where(is_expert, scores, float("-inf"))
    if selection_bias_ptr is not None:
        priorities += tl.load(selection_bias_ptr + lanes, is_expert, other=0)
    if TOP_K_GROUPS < NUM_GROUPS:
        priorities = _keep_best_groups(priorities, NUM_EXPERTS, BLOCK_E, NUM_GROUPS, TOP_K_GROUPS)

    topk_ids = tl.zeros((BLOCK_E,), tl.int32)
    topk_weights = tl.zeros((BLOCK_E,), tl.float32)
    for rank in range(TOP_K):
        # The last expert is the default, so that the id is valid even if every logit is NaN.
        expert = tl.min(tl.where(priorities == tl.max(priorities), lanes, NUM_EXPERTS - 1))
        topk_ids = tl.where(lanes == rank, expert, topk_ids)
        topk_weights = tl.where(lanes == rank, tl.sum(tl.where(lanes == expert, scores, 0.0)), topk_weights)
        priorities = tl.where(lanes == expert, float("-inf"), priorities)
    if RENORMALIZE:
        topk_weights /= tl.sum(topk_weights) + 1e-20
    if expert_scales_ptr is not None:
        topk_weights *= tl.load(expert_scales_ptr + topk_ids, lanes < TOP_K, other=0)
    tl.store(topk_ids_ptr + row * TOP_K + lanes, topk_ids, lanes < TOP_K)
    tl.store(topk_weights_ptr + row * TOP_K + lanes, topk_weights, lanes < TOP_K)


@triton.jit(do_not_specialize=["top_k"])
def moe_combine_kernel(
    x_ptr: tl.tensor, topk_weights_ptr: tl.tensor, out_ptr: tl.tensor,
    top_k: tl.tensor, x_stride: tl.tensor, width: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Sums every `top_k` adjacent rows, with weights. One program for each sum and tile of columns."""
    out_row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = (out_row * top_k + tl.arange(0, BLOCK_M))[:, None]
    row_mask = (tl.arange(0, BLOCK_M) < top_k)[:, None]
    x = tl.load(x_ptr + rows * x_stride + columns[None, :], row_mask & (columns < width)[None, :], other=0)
    x = x.to(tl.float32)
    x *= tl.load(topk_weights_ptr + rows, row_mask, other=0)
    tl.store(out_ptr + out_row * width + columns, tl.sum(x, 0), columns < width)
