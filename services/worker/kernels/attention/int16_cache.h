// The int16 KV cache, which is about as exact as fp16 and is multiplied at twice the rate.
//
// Its panels hold pairs of rows, as `dot_accumulate` takes them. The scales keep every sum within 32 bits:
//   queries * keys     both have a Euclidean norm of MAX_NORM, which bounds their product by its square
//   weights * values   a value is at most MAX_VALUE_CODE, and the weights of one split add up to at most MAX_WEIGHT_SUM
#pragma once

#include "attention/kv_cache.h"

constexpr float MAX_NORM = INT16_MAX;
constexpr float MAX_VALUE_CODE = 4095;
constexpr float MAX_WEIGHT_SUM = 520000;  // with room for the rounding of each weight
static_assert(MAX_VALUE_CODE * (MAX_WEIGHT_SUM + 1024) < INT32_MAX);

constexpr float MIN_INT16_SCALE = 1e-20f;  // for a vector of zeros

// `values` must round to 16 bits.
INLINE void store_int16(int16_t* to, VecF32 values) {
    HalfVecU16 codes = __builtin_convertvector((VecU32)(values + ROUNDING_MAGIC), HalfVecU16);
    std::memcpy(to, &codes, sizeof codes);
}

inline float euclidean_norm(const float* x, long size) {
    VecF32 squares{};
    for (long i = 0; i < size; i += NUM_LANES) {
        VecF32 values = load(x + i, size - i);
        squares = fma(values, values, squares);
    }
    return std::sqrt(reduce_sum(squares));
}

// Writes a head's codes, and zeros up to a multiple of PANEL_WIDTH. `norm` is finite or else the codes are all zero.
// Returns the scale, which makes `norm` into `max_code`.
inline float round_head(const float* head, long head_dim, float norm, float max_code, int16_t* codes) {
    float scale = std::max(norm / max_code, MIN_INT16_SCALE);
    std::fill_n(codes, round_up(head_dim, PANEL_WIDTH), 0);
    for (long i = 0; std::isfinite(scale) && i < head_dim; i += NUM_LANES) {
        store_int16(codes + i, load(head + i, head_dim - i) * (1 / scale));
    }
    return scale;
}

// Where a panel holds the code of row `k` and column `n`.
constexpr long index_in_int16_panel(long k, long n) {
    long vec = k / 2 * VECS_PER_PANEL + n / NUM_LANES;
    return vec * 2 * NUM_LANES + index_in_dot_vector(n % NUM_LANES, k % 2);
}

// The stored scales are finite whatever the head holds, because attention multiplies stale values by zero.
inline void write_kv(const float* key, const float* value, const KVCache<int16_t>& cache, long page,
                     long block_offset) {
    auto finite = [](float scale) { return std::isfinite(scale) ? scale : MIN_INT16_SCALE; };
    long head_dim = cache.head_dim;
    int16_t* codes = thread_scratch<struct RoundedHead, int16_t>(cache.padded_head_dim());

    float key_scale = round_head(key, head_dim, euclidean_norm(key, head_dim), MAX_NORM, codes);
    cache.key_scales(page)[block_offset] = finite(key_scale);
    int16_t* keys = cache.page_keys(page);
    for (long i = 0; i < cache.padded_head_dim(); i += 2) {
        keys[index_in_int16_panel(0, block_offset) + i * BLOCK_SIZE] = codes[i];
        keys[index_in_int16_panel(1, block_offset) + i * BLOCK_SIZE] = codes[i + 1];
    }

    float value_scale = round_head(value, head_dim, abs_max_or_nan(value, head_dim), MAX_VALUE_CODE, codes);
    cache.value_scales(page)[block_offset] = finite(value_scale);
    for (long column = 0; column < head_dim; column += PANEL_WIDTH) {
        int16_t* row = cache.page_values(page) + column * BLOCK_SIZE + index_in_int16_panel(block_offset, 0);
        for (long n = 0; n < PANEL_WIDTH; n++) {
            row[index_in_int16_panel(0, n)] = codes[column + n];
        }
    }
}
