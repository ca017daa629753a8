// Activation functions, alone or as the gate of a gated MLP.
#pragma once

#include "runtime/thread_pool.h"
#include "simd/vec.h"

enum class Activation { IDENTITY, SILU, SIGMOID, RELU, GELU, GELU_TANH, SWIGLU_OAI };

// gpt-oss's SwiGLU clamps both of its inputs.
constexpr float SWIGLU_OAI_LIMIT = 7;
constexpr float SWIGLU_OAI_ALPHA = 1.702f;

// The standard normal distribution's CDF, within 1e-7. The coefficients are those of Abramowitz and Stegun's 7.1.26.
INLINE VecF32 normal_cdf(VecF32 x) {
    constexpr float SQRT_HALF = 0.70710678f;
    VecF32 z = abs(x) * SQRT_HALF;
    VecF32 t = 1.0f / fma(z, broadcast(0.3275911f), broadcast(1));
    VecF32 series = broadcast(1.061405429f);
    for (float coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        series = fma(series, t, broadcast(coefficient));
    }
    VecF32 tail = 0.5f * series * t * exp(-z * z);
    return x < 0 ? tail : 1.0f - tail;
}

INLINE VecF32 apply_activation(VecF32 x, Activation activation) {
    constexpr float TWO_SQRT_2_OVER_PI = 1.59576912f;
    constexpr float GELU_CUBIC_COEFFICIENT = 0.044715f;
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
            return x * normal_cdf(x);
        case Activation::SWIGLU_OAI:
            x = min(broadcast(SWIGLU_OAI_LIMIT), x);
            return x * sigmoid(SWIGLU_OAI_ALPHA * x);
        default:
            return x;
    }
}

INLINE VecF32 adjust_factor(VecF32 factor, Activation activation) {
    if (activation != Activation::SWIGLU_OAI) return factor;
    return max(broadcast(-SWIGLU_OAI_LIMIT), min(broadcast(SWIGLU_OAI_LIMIT), factor)) + 1.0f;
}

// out = activation(x), times `factor` if there is one
inline void activate(ThreadPool& pool, Rows x, Rows factor, long num_rows, long width, Activation activation,
                     Rows out) {
    parallel_for_rows(pool, num_rows, 2 * width, [&](long row) {
        for (long i = 0; i < width; i += NUM_LANES) {
            VecF32 value = apply_activation(load(x[row] + i, width - i), activation);
            if (factor.data) value *= adjust_factor(load(factor[row] + i, width - i), activation);
            store(out[row] + i, value, width - i);
        }
    });
}
