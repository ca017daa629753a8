"""The Triton kernels that carry a sequence's state from step to step: the convolution and the gated delta rule."""

import triton
import triton.language as tl


@triton.jit
def _inputs(
    x: tl.tensor, state: tl.tensor, at: tl.tensor, inside: tl.tensor, begun: tl.tensor, ROW_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A sequence's rows in fp32. Those `at` negative places come from its state."""
    fresh = tl.load(x + at.to(tl.int64) * ROW_STRIDE, inside & (at >= 0), other=0).to(tl.float32)
    return fresh + tl.load(state + (at + TAPS - 1) * CHANNELS, inside & (at < 0) & begun, other=0)


@triton.jit
def convolve_kernel(
    x: tl.tensor, taps: tl.tensor, bias: tl.tensor, states: tl.tensor, out: tl.tensor, positions: tl.tensor,
    places: tl.tensor, starts: tl.tensor, ROW_STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence and stretch of channels. ROWS is no less than a state's TAPS - 1."""
    start = tl.load(starts + tl.program_id(0)).to(tl.int64)
    count = (tl.load(starts + tl.program_id(0) + 1) - start).to(tl.int32)
    index, channels = tl.arange(0, ROWS)[:, None], (tl.program_id(1) * LANES + tl.arange(0, LANES))[None, :]
    real, begun = channels < CHANNELS, tl.load(positions + start) > 0
    state = states + tl.load(places + start).to(tl.int64) * (TAPS - 1) * CHANNELS + channels
    x += start * ROW_STRIDE + channels
    for first in range(0, count, ROWS):
        at = first + index
        inside, sums = real & (at < count), tl.zeros((ROWS, LANES), tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(x, state, at + tap - (TAPS - 1), inside, begun, ROW_STRIDE, CHANNELS, TAPS)
            sums += inputs * tl.load(taps + tap * CHANNELS + channels, real)
        if bias is not None:
            sums += tl.load(bias + channels, real)
        tl.store(out + (start + at) * CHANNELS + channels, sums, inside)
    kept = real & (index < TAPS - 1)
    last = _inputs(x, state, count - (TAPS - 1) + index, kept, begun, ROW_STRIDE, CHANNELS, TAPS)
    tl.debug_barrier()  # other warps may still be reading the old state
    tl.store(state + index * CHANNELS, last, kept)


@triton.jit
def _unit(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, inside, other=0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit
def recur_kernel(
    qkv: tl.tensor, gates: tl.tensor, rates: tl.tensor, biases: tl.tensor, states: tl.tensor, out: tl.tensor,
    positions: tl.tensor, places: tl.tensor, starts: tl.tensor, QKV_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    KEY_LANES: tl.constexpr, VALUE_LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each sequence, value head and stretch of its values. The state is held as [value, key]."""
    start, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    head, keys = tl.program_id(1), tl.arange(0, KEY_LANES)[None, :]
    values = (tl.program_id(2) * VALUE_LANES + tl.arange(0, VALUE_LANES))[:, None]
    real_keys, real_values = keys < KEY_SIZE, values < VALUE_SIZE
    states += ((tl.load(places + start).to(tl.int64) * HEADS + head) * KEY_SIZE + keys) * VALUE_SIZE + values
    state = tl.load(states, real_keys & real_values & (tl.load(positions + start) > 0), other=0)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    own_keys, own_values = head // (HEADS // KEY_HEADS) * KEY_SIZE + keys, head * VALUE_SIZE + values
    first = start.to(tl.int64)
    qkv, gates, out = qkv + first * QKV_STRIDE, gates + first * GATE_STRIDE + head, out + first * HEADS * VALUE_SIZE
    for _ in range(start, end):
        query, key = _unit(qkv + own_keys, real_keys), _unit(qkv + KEY_HEADS * KEY_SIZE + own_keys, real_keys)
        value = tl.load(qkv + 2 * KEY_HEADS * KEY_SIZE + own_values, real_values, other=0).to(tl.float32)
        strength, a = tl.sigmoid(tl.load(gates).to(tl.float32)), tl.load(gates + HEADS).to(tl.float32) + bias
        state *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        state += key * ((value - tl.sum(state * key, 1, keep_dims=True)) * strength)
        tl.store(out + own_values, tl.sum(state * query, 1, keep_dims=True) * KEY_SIZE**-0.5, real_values)
        qkv, gates, out = qkv + QKV_STRIDE, gates + GATE_STRIDE, out + HEADS * VALUE_SIZE
    tl.store(states, state, real_keys & real_values)
