// Rounding a group of floats to integers that share a scale.
#pragma once

#include "simd/vec.h"

struct RoundedGroup {
    float scale;
    int32_t code_sum;
};

// Rounds `size` values, a multiple of NUM_LANES, to codes of magnitude up to `max_code`.
// If a value is not finite, the scale is not either, so that it reaches the products as it would in floats.
template <class Code>
INLINE RoundedGroup round_group(const float* values, long size, int max_code, Code* codes) {
    typedef Code Codes __attribute__((vector_size(sizeof(Code) * NUM_LANES)));
    constexpr float MIN_SCALE = 1e-30f;  // for a group of zeros
    float scale = std::max(abs_max_or_nan(values, size) * (1.0f / max_code), MIN_SCALE);
    if (!std::isfinite(scale)) {
        std::fill_n(codes, size, 0);
        return {.scale = scale, .code_sum = 0};
    }
    float inverse_scale = 1 / scale;
    VecF32 sums{};  // exact, since they are integers below 2^24
    for (long i = 0; i < size; i += NUM_LANES) {
        VecI32 rounded = round_to_int(load(values + i) * inverse_scale);
        Codes narrowed = __builtin_convertvector(rounded, Codes);
        std::memcpy(codes + i, &narrowed, sizeof narrowed);
        sums += to_float(rounded);
    }
    return {.scale = scale, .code_sum = int32_t(reduce_sum(sums))};
}
