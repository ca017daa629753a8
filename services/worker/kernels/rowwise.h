// The kernels that treat each row by itself: norms, activations and sums.
#pragma once

#include "pool.h"
#include "tile.h"

// Rows go out in pieces large enough to be worth another thread's time.
template <class Work>
void for_each_row(Pool& pool, long rows, long width, const Work& work) {
    long together = ceil_div(4096, width);
    pool.run(ceil_div(rows, together), [&](long piece) {
        for (long row = piece * together; row < std::min(rows, (piece + 1) * together); row++) work(row);
    });
}

inline float peak_of(const float* x, long width) {
    Vec peaks{};
    for (long i = 0; i < width; i += WIDTH) peaks = max(abs(load(x + i, width - i)), peaks);
    return max_of(peaks);
}

// Of an RMSNorm or, with a bias, a LayerNorm.
struct Scale {
    const float *weight, *bias;
    float epsilon;
};

inline void normalize(const float* x, const Scale& scale, long width, float* out) {
    Vec sums{}, squares{};
    if (scale.bias)
        for (long i = 0; i < width; i += WIDTH) sums += load(x + i, width - i);
    float mean = sum_of(sums) / width;
    for (long i = 0; i < width; i += WIDTH) {
        Vec value = load(x + i, width - i, mean) - mean;
        squares = fma(value, value, squares);
    }
    float factor = 1 / std::sqrt(sum_of(squares) / width + scale.epsilon);
    for (long i = 0; i < width; i += WIDTH) {
        Vec value = (load(x + i, width - i) - mean) * factor * load(scale.weight + i, width - i);
        store(out + i, scale.bias ? value + load(scale.bias + i, width - i) : value, width - i);
    }
}

inline void add_row(float* x, const float* update, long width) {
    for (long i = 0; i < width; i++) x[i] += update[i];
}

inline void add(Pool& pool, Rows x, Rows update, long rows, long width) {
    for_each_row(pool, rows, width, [&](long row) { add_row(x[row], update[row], width); });
}

// residual += update, where there is one; out = norm(residual)
inline void norm(Pool& pool, Rows residual, Rows update, long rows, long width, const Scale& scale, Rows out) {
    for_each_row(pool, rows, width, [&](long row) {
        if (update.data) add_row(residual[row], update[row], width);
        normalize(residual[row], scale, width, out[row]);
    });
}

enum Activation { IDENTITY, SILU, SIGMOID, RELU, GELU, GELU_TANH };  // as in tokenbus_worker.backends.interface

INLINE Vec activated(Vec x, Activation activation) {
    switch (activation) {
        case SILU: return x * sigmoid(x);
        case SIGMOID: return sigmoid(x);
        case RELU: return max(Vec{}, x);
        case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
        case GELU:
            for (int lane = 0; lane < WIDTH; lane++) x[lane] *= 0.5f * std::erfc(-0.70710678f * x[lane]);
            return x;
        default: return x;
    }
}

// out = activation(x) * factor, where there is one
inline void activate(Pool& pool, Rows x, Rows factor, long rows, long width, Activation activation, Rows out) {
    for_each_row(pool, rows, 2 * width, [&](long row) {
        for (long i = 0; i < width; i += WIDTH) {
            Vec value = activated(load(x[row] + i, width - i), activation);
            store(out[row] + i, factor.data ? value * load(factor[row] + i, width - i) : value, width - i);
        }
    });
}
