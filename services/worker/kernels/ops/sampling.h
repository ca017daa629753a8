// Masking logits for a grammar, and sampling a token from them with no sort.
//
// A token's weight is exp((logit - max_logit) / temperature). Top-k, top-p and min-p each give a threshold, and the
// tokens whose weights reach the highest threshold are kept.
#pragma once

#include <bit>

#include "runtime/thread_pool.h"
#include "simd/vec.h"

// One row of the array that tokenbus_worker.sampling.tensors builds.
struct SamplingParams {
    float temperature;
    float top_k;  // or 0
    float top_p;
    float min_p;
    float uniform;  // the random number, in [0, 1)
};

// Sets a logit of logits[row_indices[i]] to -inf unless its bit is set in bitmask[i], which has the lowest token first.
inline void apply_token_bitmask(ThreadPool& pool, Rows logits, const int64_t* row_indices, long num_rows,
                                long vocab_size, const uint32_t* bitmask, long bitmask_stride) {
    constexpr long BITS_PER_WORD = 32;
    VecU32 lane_bits{};
    for (int lane = 0; lane < NUM_LANES; lane++) {
        lane_bits[lane] = 1 << lane;
    }
    pool.parallel_for(num_rows, [&](long i) {
        float* row = logits[row_indices[i]];
        for (long token = 0; token < vocab_size; token += NUM_LANES) {
            uint32_t word = bitmask[i * bitmask_stride + token / BITS_PER_WORD];
            VecU32 allowed = lane_bits & (word >> (token % BITS_PER_WORD));
            long num_remaining = vocab_size - token;
            store(row + token, allowed != 0 ? load(row + token, num_remaining) : broadcast(-INFINITY), num_remaining);
        }
    });
}

// The sum of `term(weight)` over the weights that reach `threshold`. `size` is a multiple of 4 * NUM_LANES.
template <class Term>
INLINE float sum_kept(const float* weights, long size, float threshold, const Term& term) {
    constexpr int NUM_SUMS = 4;
    VecF32 sums[NUM_SUMS] = {};
    for (long i = 0; i < size; i += NUM_SUMS * NUM_LANES) {
        for (int v = 0; v < NUM_SUMS; v++) {
            VecF32 weight = load(weights + i + v * NUM_LANES);
            sums[v] += weight >= threshold ? term(weight) : VecF32{};
        }
    }
    return reduce_sum(sums[0] + sums[1] + sums[2] + sums[3]);
}

// The highest threshold at which `sum_kept` still reaches `target`. Weights lie in [0, 1], where floats are ordered as
// their bits are, so this is a binary search over the bits.
template <class Term>
float find_threshold(const float* weights, long size, float target, const Term& term) {
    constexpr uint32_t HIGHEST_BIT = 1 << 29;  // no float in [0, 1] has a higher bit set
    uint32_t threshold_bits = 0;
    for (uint32_t bit = HIGHEST_BIT; bit != 0; bit >>= 1) {
        float candidate = std::bit_cast<float>(threshold_bits | bit);
        if (sum_kept(weights, size, candidate, term) >= target) threshold_bits |= bit;
    }
    return std::bit_cast<float>(threshold_bits);
}

// The two terms for `sum_kept`.
inline constexpr auto TOKEN_COUNT = [](VecF32) { return broadcast(1); };
inline constexpr auto TOKEN_MASS = [](VecF32 weight) { return weight; };

// The weights are padded with zeros to a multiple of this.
constexpr long SAMPLING_CHUNK_SIZE = 16 * NUM_LANES;

// The least weight that top-k, top-p and min-p all keep.
INLINE float min_kept_weight(const float* weights, long size, const SamplingParams& params) {
    constexpr float MIN_THRESHOLD = 1e-30f;  // masked tokens and padding have a weight of 0, and are never kept
    float threshold = params.top_k > 0 ? find_threshold(weights, size, params.top_k, TOKEN_COUNT) : 0;
    if (params.top_p < 1) {
        float target = params.top_p * sum_kept(weights, size, threshold, TOKEN_MASS);
        threshold = std::max(threshold, find_threshold(weights, size, target, TOKEN_MASS));
    }
    return std::min(std::max({threshold, params.min_p, MIN_THRESHOLD}), 1.0f);
}

// Inverts the cumulative distribution of the kept weights, in the order of the vocabulary: first by chunks, and then
// within one chunk. Where rounding leaves some mass over at the end, the last kept token is chosen.
INLINE int32_t draw_token(const float* weights, long size, float threshold, float uniform) {
    double remaining_mass = double(uniform) * sum_kept(weights, size, threshold, TOKEN_MASS);
    long chosen_chunk = 0;
    for (long chunk = 0; chunk < size; chunk += SAMPLING_CHUNK_SIZE) {
        float chunk_mass = sum_kept(weights + chunk, SAMPLING_CHUNK_SIZE, threshold, TOKEN_MASS);
        if (chunk_mass > 0) chosen_chunk = chunk;
        if (chunk_mass > remaining_mass) break;
        bool has_next_chunk = chunk + SAMPLING_CHUNK_SIZE < size;
        remaining_mass = has_next_chunk ? remaining_mass - chunk_mass : INFINITY;
    }
    int32_t token_id = 0;
    for (long i = chosen_chunk; i < chosen_chunk + SAMPLING_CHUNK_SIZE && remaining_mass >= 0; i++) {
        if (weights[i] >= threshold) {
            token_id = i;
            remaining_mass -= weights[i];
        }
    }
    return token_id;
}

inline int32_t sample_row(const float* logits, long vocab_size, const SamplingParams& params) {
    VecF32 maxima = broadcast(-INFINITY);
    for (long i = 0; i < vocab_size; i += NUM_LANES) {
        maxima = max(load(logits + i, vocab_size - i, -INFINITY), maxima);
    }
    float max_logit = reduce_max(maxima);
    if (params.temperature == 0) {
        long first_best = std::find(logits, logits + vocab_size, max_logit) - logits;
        return first_best % vocab_size;  // token 0 if every logit is NaN
    }

    long padded_size = round_up(vocab_size, SAMPLING_CHUNK_SIZE);
    float* weights = thread_scratch<struct TokenWeights>(padded_size);
    std::fill(weights + vocab_size, weights + padded_size, 0.0f);
    for (long i = 0; i < vocab_size; i += NUM_LANES) {
        store(weights + i, exp((load(logits + i, vocab_size - i, -INFINITY) - max_logit) / params.temperature));
    }
    float threshold = min_kept_weight(weights, padded_size, params);
    return draw_token(weights, padded_size, threshold, params.uniform);
}

// `params` and `token_ids` are [num_rows].
inline void sample(ThreadPool& pool, Rows logits, long num_rows, long vocab_size, const SamplingParams* params,
                   int32_t* token_ids) {
    pool.parallel_for(num_rows, [&](long row) { token_ids[row] = sample_row(logits[row], vocab_size, params[row]); });
}
