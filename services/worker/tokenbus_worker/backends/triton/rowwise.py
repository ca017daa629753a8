"""The Triton kernels that treat each row by itself: norms, activations, and a MoE's routing and weighted sum."""

import triton
import triton.language as tl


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
    else:
        tl.static_assert(ACTIVATION == "identity")
    if factor_ptr is not None:
        x *= factor
    tl.store(out_ptr + row * WIDTH + columns, x, mask)


@triton.jit
def topk_softmax_kernel(
    logits_ptr: tl.tensor, topk_ids_ptr: tl.tensor, topk_weights_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr, NUM_EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr,
    TOP_K: tl.constexpr, NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK_E)  # a lane is an expert in `logits` and `weights`, and a rank in `topk_*`
    logits = tl.load(logits_ptr + row * LOGITS_STRIDE + lanes, lanes < NUM_EXPERTS, other=float("-inf")).to(tl.float32)
    weights = tl.exp(logits - tl.max(logits))
    row_sum = tl.sum(weights)
    topk_ids = tl.zeros((BLOCK_E,), tl.int32)
    topk_weights = tl.zeros((BLOCK_E,), tl.float32)
    for rank in range(TOP_K):
        max_weight = tl.max(weights)
        # The last expert is the default, so that the id is valid even if every logit is NaN.
        expert = tl.min(tl.where(weights == max_weight, lanes, NUM_EXPERTS - 1))
        topk_ids = tl.where(lanes == rank, expert, topk_ids)
        topk_weights = tl.where(lanes == rank, max_weight, topk_weights)
        weights = tl.where(lanes == expert, -1.0, weights)
    tl.store(topk_ids_ptr + row * TOP_K + lanes, topk_ids, lanes < TOP_K)
    weight_ptrs = topk_weights_ptr + row * TOP_K + lanes
    tl.store(weight_ptrs, topk_weights / (tl.sum(topk_weights) if NORMALIZE else row_sum), lanes < TOP_K)


@triton.jit(do_not_specialize=["num_terms"])
def sum_rows_kernel(
    x_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor,
    num_terms: tl.tensor, x_stride: tl.tensor, width: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Sums every `num_terms` adjacent rows, with weights if given. One program for each sum and tile of columns."""
    out_row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = (out_row * num_terms + tl.arange(0, BLOCK_M))[:, None]
    row_mask = (tl.arange(0, BLOCK_M) < num_terms)[:, None]
    x = tl.load(x_ptr + rows * x_stride + columns[None, :], row_mask & (columns < width)[None, :], other=0)
    x = x.to(tl.float32)
    if weights_ptr is not None:
        x *= tl.load(weights_ptr + rows, row_mask, other=0)
    tl.store(out_ptr + out_row * width + columns, tl.sum(x, 0), columns < width)
