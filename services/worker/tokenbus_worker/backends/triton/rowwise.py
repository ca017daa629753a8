"""The Triton kernels that treat each row by itself: norms, activations, and a mixture's routing and blending."""

import triton
import triton.language as tl


@triton.jit
def norm_kernel(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, epsilon: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr, UPDATE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    columns = tl.arange(0, LANES)
    inside, row = columns < WIDTH, tl.program_id(0).to(tl.int64)
    residual += row * RESIDUAL_STRIDE + columns
    x = tl.load(residual, inside, other=0)
    scale = tl.load(weight + columns, inside).to(tl.float32)
    if update is not None:
        change = tl.load(update + (row * UPDATE_STRIDE + columns), inside, other=0)
        x = (x.to(tl.float32) + change.to(tl.float32)).to(x.dtype)
        tl.store(residual, x, inside)
    x = x.to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * scale
    if bias is not None:
        x += tl.load(bias + columns, inside)
    tl.store(out + (row * WIDTH + columns), x, inside)


@triton.jit
def activate_kernel(
    source: tl.tensor, factor: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, SOURCE_STRIDE: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and stretch of columns."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = columns < WIDTH
    x = tl.load(source + row * SOURCE_STRIDE + columns, inside, other=0).to(tl.float32)
    if factor is not None:
        up = tl.load(factor + row * FACTOR_STRIDE + columns, inside, other=0).to(tl.float32)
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
    if factor is not None:
        x *= up
    tl.store(out + row * WIDTH + columns, x, inside)


@triton.jit
def route_kernel(
    logits: tl.tensor, choices: tl.tensor, weights: tl.tensor, ROW_STRIDE: tl.constexpr, EXPERTS: tl.constexpr,
    LANES: tl.constexpr, COUNT: tl.constexpr, NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    x = tl.load(logits + row * ROW_STRIDE + lanes, lanes < EXPERTS, other=float("-inf")).to(tl.float32)
    left = tl.exp(x - tl.max(x))
    total = tl.sum(left)
    experts, kept = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.float32)
    for rank in range(COUNT):
        best = tl.max(left)
        expert = tl.min(tl.where(left == best, lanes, EXPERTS - 1))  # a real one even if no logit is a number
        experts, kept = tl.where(lanes == rank, expert, experts), tl.where(lanes == rank, best, kept)
        left = tl.where(lanes == expert, -1.0, left)
    tl.store(choices + row * COUNT + lanes, experts, lanes < COUNT)
    tl.store(weights + row * COUNT + lanes, kept / (tl.sum(kept) if NORMALIZE else total), lanes < COUNT)


@triton.jit(do_not_specialize=["count"])
def blend_kernel(
    source: tl.tensor, weights: tl.tensor, out: tl.tensor, count: tl.tensor, row_stride: tl.tensor, width: tl.tensor,
    TERMS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row of the result and stretch of columns. With no weights, a plain sum."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    rows, real = (row * count + tl.arange(0, TERMS))[:, None], (tl.arange(0, TERMS) < count)[:, None]
    x = tl.load(source + rows * row_stride + columns[None, :], real & (columns < width)[None, :], other=0)
    x = x.to(tl.float32)
    if weights is not None:
        x *= tl.load(weights + rows, real, other=0)
    tl.store(out + row * width + columns, tl.sum(x, 0), columns < width)
