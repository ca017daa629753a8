// Activation functions, alone or as the gate of a gated MLP.
#pragma once

#include "runtime/thread_pool.h"
#include "simd/vec.h"

enum class Activation { IDENTITY, SILU, SIGMOID, RELU, GELU, GELU_TANH };

INLINE VecF32 apply_activation(VecF32 x, Activation activation) {
    constexpr float TWO_SQRT_2_OVER_PI = 1.59576912f;
    constexpr float GELU_CUBIC_COEFFICIENT = 0.044715f;
    constexpr float SQRT_HALF = 0.70710678f;
    switch (activation) {
        case Activation::SILU:
            return x * sigmoid(x);
        case Activation::SIGMOID:
            return sigmoid(x);
        case Activation::RELU:
            return max(VecF32{}, x);
        case Activation::GELU_TANH:  // (1 + tanh(y)) / 2 is sigmoid(2 * y)
            return x * sigmoid(TWO_SQRT_2_OVER_PI * (x + GELU_CUBIC_COEFFICIENT * x * x * x));
        case Activation::GELU:
            for (int lane = 0; lane < NUM_LANES; lane++) {
                x[lane] *= 0.5f * std::erfc(-SQRT_HALF * x[lane]);
            }
            return x;
        default:
            return x;
    }
}

// out = activation(x), times `factor` if there is one
inline void activate(ThreadPool& pool, Rows x, Rows factor, long num_rows, long width, Activation activation,
                     Rows out) {
    parallel_for_rows(pool, num_rows, 2 * width, [&](long row) {
        for (long i = 0; i < width; i += NUM_LANES) {
            VecF32 value = apply_activation(load(x[row] + i, width - i), activation);
            store(out[row] + i, factor.data ? value * load(factor[row] + i, width - i) : value, width - i);
        }
    });
}
