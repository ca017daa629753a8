// The kernels that treat each row by itself: RMSNorm and the gated activation.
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

inline void normalize(const float* x, const float* weight, long width, float epsilon, float* out) {
    Vec squares{};
    for (long i = 0; i < width; i += WIDTH) {
        Vec value = load(x + i, width - i);
        squares = fma(value, value, squares);
    }
    float scale = 1 / std::sqrt(sum_of(squares) / width + epsilon);
    for (long i = 0; i < width; i += WIDTH)
        store(out + i, load(x + i, width - i) * scale * load(weight + i, width - i), width - i);
}

// residual += update, where there is one; out = RMSNorm(residual)
inline void norm(Pool& pool, Rows residual, Rows update, long rows, long width, const float* weight, float epsilon,
                 Rows out) {
    for_each_row(pool, rows, width, [&](long row) {
        if (update.data)
            for (long i = 0; i < width; i++) residual[row][i] += update[row][i];
        normalize(residual[row], weight, width, epsilon, out[row]);
    });
}

// out = SiLU(gate) * up, where a row of x is [gate | up]
inline void activate(Pool& pool, Rows x, long rows, long width, Rows out) {
    for_each_row(pool, rows, 2 * width, [&](long row) {
        for (long i = 0; i < width; i += WIDTH) {
            Vec gate = load(x[row] + i, width - i), up = load(x[row] + width + i, width - i);
            store(out[row] + i, gate / (1.0f + exp(min(-gate, splat(80)))) * up, width - i);
        }
    });
}
