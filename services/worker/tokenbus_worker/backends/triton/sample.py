"""The Triton kernel that chooses tokens as `tokenbus_worker.sampling.tensors` defines it, with no sort."""

import triton
import triton.language as tl


@triton.jit
def _weights(
    logits: tl.tensor, first: tl.tensor, peak: tl.tensor, temperature: tl.tensor, VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tokens = first + tl.arange(0, LANES)
    return tl.exp((tl.load(logits + tokens, tokens < VOCABULARY, other=float("-inf")) - peak) / temperature)


@triton.jit
def _mass(
    logits: tl.tensor, floor: tl.tensor, peak: tl.tensor, temperature: tl.tensor, VOCABULARY: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    sums = tl.zeros((LANES,), tl.float32)
    for first in range(0, VOCABULARY, LANES):
        weights = _weights(logits, first, peak, temperature, VOCABULARY, LANES)
        sums += tl.where(weights >= floor, weights, 0)
    return tl.sum(sums)


@triton.jit
def _highest_floor(
    logits: tl.tensor, target: tl.tensor, peak: tl.tensor, temperature: tl.tensor, VOCABULARY: tl.constexpr,
    LANES: tl.constexpr, COUNTING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest floor at which the weights' count, or else their mass, still reaches the target.

    Weights lie in [0, 1], where floats order as their bits do. Each pass tries three floors, and settles two bits.
    """
    bits = tl.zeros((), tl.int32)
    for index in range(15):
        unit = tl.full((), 1 << 28, tl.int32) >> 2 * index
        low, middle, high = (
            tl.zeros((LANES,), tl.float32),
            tl.zeros((LANES,), tl.float32),
            tl.zeros((LANES,), tl.float32),
        )
        for first in range(0, VOCABULARY, LANES):
            weights = _weights(logits, first, peak, temperature, VOCABULARY, LANES)
            terms, above = 1.0 if COUNTING else weights, weights.to(tl.int32, bitcast=True) - bits
            low += tl.where(above >= unit, terms, 0.0)
            middle += tl.where(above >= 2 * unit, terms, 0.0)
            high += tl.where(above >= 3 * unit, terms, 0.0)
        reached = (tl.sum(low) >= target).to(tl.int32) + (tl.sum(middle) >= target) + (tl.sum(high) >= target)
        bits += reached * unit
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def sample_kernel(
    logits: tl.tensor, draws: tl.tensor, out: tl.tensor, VOCABULARY: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    logits, draw = logits + row.to(tl.int64) * VOCABULARY, draws + row * 5
    peaks, owners = tl.full((LANES,), float("-inf"), tl.float32), tl.zeros((LANES,), tl.int32)
    for first in tl.range(0, VOCABULARY, LANES, num_stages=3):
        values = tl.load(logits + first + lanes, first + lanes < VOCABULARY, other=float("-inf"))
        owners = tl.where(values > peaks, first + lanes, owners)
        peaks = tl.where(values > peaks, values, peaks)
    peak = tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, owners, VOCABULARY - 1))

    temperature, top_k, top_p = tl.load(draw), tl.load(draw + 1), tl.load(draw + 2)
    if temperature > 0:
        floor = tl.zeros((), tl.float32)
        if top_k > 0:
            floor = _highest_floor(logits, top_k, peak, temperature, VOCABULARY, LANES, True)
        if top_p < 1:
            target = top_p * _mass(logits, floor, peak, temperature, VOCABULARY, LANES)
            floor = tl.maximum(floor, _highest_floor(logits, target, peak, temperature, VOCABULARY, LANES, False))
        floor = tl.minimum(tl.maximum(tl.maximum(floor, tl.load(draw + 3)), 1e-30), 1.0)

        # The choice is the last kept token that has no more than the target's mass ahead of it.
        left = tl.load(draw + 4) * _mass(logits, floor, peak, temperature, VOCABULARY, LANES)
        chosen, left_there = tl.zeros((), tl.int32), left
        for first in range(0, VOCABULARY, LANES):
            weights = _weights(logits, first, peak, temperature, VOCABULARY, LANES)
            mass = tl.sum(tl.where(weights >= floor, weights, 0))
            here = (mass > 0) & (left >= 0)
            chosen, left_there = tl.where(here, first, chosen), tl.where(here, left, left_there)
            left -= mass
        weights = _weights(logits, chosen, peak, temperature, VOCABULARY, LANES)
        kept = tl.where(weights >= floor, weights, 0)
        first_kept = tl.min(tl.where(kept > 0, lanes, LANES))
        eligible = (kept > 0) & ((tl.cumsum(kept) - kept <= left_there) | (lanes == first_kept))
        token = chosen + tl.max(tl.where(eligible, lanes, 0))
    tl.store(out + row, token)
