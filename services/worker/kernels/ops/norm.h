// RMSNorm and LayerNorm, and the residual addition that comes before them.
#pragma once

#include "runtime/thread_pool.h"
#include "simd/vec.h"

// An RMSNorm's parameters or, with a bias, a LayerNorm's.
struct NormParams {
    const float* weight;
    const float* bias;  // or null
    float epsilon;
};

// `out` may be `x`.
inline void normalize_row(const float* x, const NormParams& params, long width, float* out) {
    VecF32 sums{};  // an RMSNorm leaves these at zero, and so subtracts no mean
    if (params.bias) {
        for (long i = 0; i < width; i += NUM_LANES) {
            sums += load(x + i, width - i);
        }
    }
    float mean = reduce_sum(sums) / width;
    VecF32 squares{};
    for (long i = 0; i < width; i += NUM_LANES) {
        VecF32 centered = load(x + i, width - i, mean) - mean;
        squares = fma(centered, centered, squares);
    }
    float inverse_std = 1 / std::sqrt(reduce_sum(squares) / width + params.epsilon);
    for (long i = 0; i < width; i += NUM_LANES) {
        VecF32 value = (load(x + i, width - i) - mean) * inverse_std * load(params.weight + i, width - i);
        store(out + i, params.bias ? value + load(params.bias + i, width - i) : value, width - i);
    }
}

inline void add_row(float* x, const float* update, long width) {
    for (long i = 0; i < width; i++) {
        x[i] += update[i];
    }
}

// x = (x + update * update_scale) * sum_scale
inline void add(ThreadPool& pool, Rows x, Rows update, long num_rows, long width, float update_scale, float sum_scale) {
    parallel_for_rows(pool, num_rows, width, [=](long row) {
        for (long i = 0; i < width; i++) {
            x[row][i] = (x[row][i] + update[row][i] * update_scale) * sum_scale;
        }
    });
}

// residual += update, if there is an update; then out = norm(residual)
inline void norm(ThreadPool& pool, Rows residual, Rows update, long num_rows, long width, NormParams params, Rows out) {
    parallel_for_rows(pool, num_rows, width, [&](long row) {
        if (update.data) add_row(residual[row], update[row], width);
        normalize_row(residual[row], params, width, out[row]);
    });
}
