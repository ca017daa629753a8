"""The Triton kernel that samples tokens as `tokenbus_worker.sampling.tensors` defines it, with no sort."""

import triton
import triton.language as tl

NUM_PARAMS = tl.constexpr(5)  # temperature, top_k, top_p, min_p, uniform


@triton.jit
def _load_weights(
    logits_ptr: tl.tensor, tile_start: tl.tensor, row_max: tl.tensor, temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile of unnormalized probabilities. The likeliest token has the weight 1."""
    token_ids = tile_start + tl.arange(0, BLOCK_V)
    logits = tl.load(logits_ptr + token_ids, token_ids < VOCAB_SIZE, other=float("-inf"))
    return tl.exp((logits - row_max) / temperature)


@triton.jit
def _kept_mass(
    logits_ptr: tl.tensor, threshold: tl.tensor, row_max: tl.tensor, temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sum of the weights that reach the threshold."""
    acc = tl.zeros((BLOCK_V,), tl.float32)
    for tile_start in range(0, VOCAB_SIZE, BLOCK_V):
        weights = _load_weights(logits_ptr, tile_start, row_max, temperature, VOCAB_SIZE, BLOCK_V)
        acc += tl.where(weights >= threshold, weights, 0)
    return tl.sum(acc)


@triton.jit
def _find_threshold(
    logits_ptr: tl.tensor, target: tl.tensor, row_max: tl.tensor, temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr, BY_COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest threshold at which the kept weights' count, or else their sum, still reaches the target.

    Weights lie in [0, 1], where floats order as their 30 low bits do. A pass tries three thresholds, and so decides
    two of those bits.
    """
    threshold_bits = tl.zeros((), tl.int32)
    for pass_index in range(15):
        step = tl.full((), 1 << 28, tl.int32) >> 2 * pass_index
        low = tl.zeros((BLOCK_V,), tl.float32)
        middle = tl.zeros((BLOCK_V,), tl.float32)
        high = tl.zeros((BLOCK_V,), tl.float32)
        for tile_start in range(0, VOCAB_SIZE, BLOCK_V):
            weights = _load_weights(logits_ptr, tile_start, row_max, temperature, VOCAB_SIZE, BLOCK_V)
            terms = 1.0 if BY_COUNT else weights
            excess = weights.to(tl.int32, bitcast=True) - threshold_bits
            low += tl.where(excess >= step, terms, 0.0)
            middle += tl.where(excess >= 2 * step, terms, 0.0)
            high += tl.where(excess >= 3 * step, terms, 0.0)
        num_steps = (tl.sum(low) >= target).to(tl.int32) + (tl.sum(middle) >= target) + (tl.sum(high) >= target)
        threshold_bits += num_steps * step
    return threshold_bits.to(tl.float32, bitcast=True)


@triton.jit
def sample_kernel(
    logits_ptr: tl.tensor, params_ptr: tl.tensor, out_ptr: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    row = tl.program_id(0)
    lanes = tl.arange(0, BLOCK_V)
    logits_ptr += row.to(tl.int64) * VOCAB_SIZE
    params_ptr += row * NUM_PARAMS

    lane_max = tl.full((BLOCK_V,), float("-inf"), tl.float32)
    lane_argmax = tl.zeros((BLOCK_V,), tl.int32)
    for tile_start in tl.range(0, VOCAB_SIZE, BLOCK_V, num_stages=3):
        logits = tl.load(logits_ptr + tile_start + lanes, tile_start + lanes < VOCAB_SIZE, other=float("-inf"))
        lane_argmax = tl.where(logits > lane_max, tile_start + lanes, lane_argmax)
        lane_max = tl.where(logits > lane_max, logits, lane_max)
    row_max = tl.max(lane_max)
    token_id = tl.min(tl.where(lane_max == row_max, lane_argmax, VOCAB_SIZE - 1))

    temperature = tl.load(params_ptr)
    top_k = tl.load(params_ptr + 1)
    top_p = tl.load(params_ptr + 2)
    if temperature > 0:
        threshold = tl.zeros((), tl.float32)
        if top_k > 0:
            threshold = _find_threshold(logits_ptr, top_k, row_max, temperature, VOCAB_SIZE, BLOCK_V, BY_COUNT=True)
        if top_p < 1:
            mass = top_p * _kept_mass(logits_ptr, threshold, row_max, temperature, VOCAB_SIZE, BLOCK_V)
            by_top_p = _find_threshold(logits_ptr, mass, row_max, temperature, VOCAB_SIZE, BLOCK_V, BY_COUNT=False)
            threshold = tl.maximum(threshold, by_top_p)
        min_p = tl.load(params_ptr + 3)
        threshold = tl.minimum(tl.maximum(tl.maximum(threshold, min_p), 1e-30), 1.0)

        # The sample is the last kept token with at most `uniform` of the kept mass before it. Its tile is found first.
        uniform = tl.load(params_ptr + 4)
        mass_left = uniform * _kept_mass(logits_ptr, threshold, row_max, temperature, VOCAB_SIZE, BLOCK_V)
        found_tile_start = tl.zeros((), tl.int32)
        found_tile_mass_left = mass_left
        for tile_start in range(0, VOCAB_SIZE, BLOCK_V):
            weights = _load_weights(logits_ptr, tile_start, row_max, temperature, VOCAB_SIZE, BLOCK_V)
            tile_mass = tl.sum(tl.where(weights >= threshold, weights, 0))
            is_candidate = (tile_mass > 0) & (mass_left >= 0)
            found_tile_start = tl.where(is_candidate, tile_start, found_tile_start)
            found_tile_mass_left = tl.where(is_candidate, mass_left, found_tile_mass_left)
            mass_left -= tile_mass
        weights = _load_weights(logits_ptr, found_tile_start, row_max, temperature, VOCAB_SIZE, BLOCK_V)
        kept = tl.where(weights >= threshold, weights, 0)
        first_kept_lane = tl.min(tl.where(kept > 0, lanes, BLOCK_V))
        eligible = (kept > 0) & ((tl.cumsum(kept) - kept <= found_tile_mass_left) | (lanes == first_kept_lane))
        token_id = found_tile_start + tl.max(tl.where(eligible, lanes, 0))
    tl.store(out_ptr + row, token_id)
