// Choosing a token from a row of logits, with no sort.
#pragma once

#include <bit>
#include <vector>

#include "pool.h"
#include "tile.h"

// One row of the array that tokenbus_worker.draws builds.
struct Draw { float temperature, top_k, top_p, min_p, uniform; };

// Leaves each of those rows only the tokens whose bit is set in its `words` of `allowed`.
inline void restrict_rows(Pool& pool, Rows logits, const int64_t* rows, long count, long vocabulary,
                          const uint32_t* allowed, long words) {
    Bits own{};
    for (int lane = 0; lane < WIDTH; lane++) own[lane] = 1 << lane;
    pool.run(count, [&](long index) {
        float* row = logits[rows[index]];
        for (long i = 0; i < vocabulary; i += WIDTH) {
            Bits kept = own & allowed[index * words + i / 32] >> i % 32;
            store(row + i, kept != 0 ? load(row + i, vocabulary - i) : splat(-INFINITY), vocabulary - i);
        }
    });
}

// Adds `term(weight)` over the weights that reach `floor`. `count` is a multiple of 4 * WIDTH.
template <class Term>
INLINE float sum_from(const float* weights, long count, float floor, const Term& term) {
    Vec sums[4] = {};
    for (long i = 0; i < count; i += 4 * WIDTH)
        for (int v = 0; v < 4; v++) {
            Vec weight = load(weights + i + v * WIDTH);
            sums[v] += weight >= floor ? term(weight) : Vec{};
        }
    return sum_of(sums[0] + sums[1] + sums[2] + sums[3]);
}

// The highest floor at which that sum still reaches `target`. Weights lie in [0, 1], where floats order as
// their bits do, so it is found bit by bit.
template <class Term>
float highest_floor(const float* weights, long count, float target, const Term& term) {
    uint32_t bits = 0;
    for (uint32_t bit = 1 << 29; bit; bit >>= 1)
        if (sum_from(weights, count, std::bit_cast<float>(bits | bit), term) >= target) bits |= bit;
    return std::bit_cast<float>(bits);
}

inline int32_t choose(const float* logits, long vocabulary, const Draw& draw) {
    Vec peaks = splat(-INFINITY);
    for (long i = 0; i < vocabulary; i += WIDTH) peaks = max(load(logits + i, vocabulary - i, -INFINITY), peaks);
    float peak = max_of(peaks);
    if (draw.temperature == 0) return (std::find(logits, logits + vocabulary, peak) - logits) % vocabulary;

    constexpr long RUN = 16 * WIDTH;
    long count = ceil_div(vocabulary, RUN) * RUN;
    thread_local std::vector<float> memory;
    memory.assign(count, 0);
    float* weights = memory.data();
    for (long i = 0; i < vocabulary; i += WIDTH)
        store(weights + i, exp((load(logits + i, vocabulary - i, -INFINITY) - peak) / draw.temperature));

    auto one = [](Vec) { return splat(1); };
    auto mass = [](Vec weight) { return weight; };
    float floor = draw.top_k > 0 ? highest_floor(weights, count, draw.top_k, one) : 0;
    if (draw.top_p < 1) {
        float target = draw.top_p * sum_from(weights, count, floor, mass);
        floor = std::max(floor, highest_floor(weights, count, target, mass));
    }
    floor = std::min(std::max({floor, draw.min_p, 1e-30f}), 1.0f);

    // Walk the kept weights in the vocabulary's order, a run at a time. Rounding may leave a little of the target
    // over at the end, and then the last kept token takes it.
    double left = double(draw.uniform) * sum_from(weights, count, floor, mass);
    long chosen_run = 0;
    for (long run = 0; run < count; run += RUN) {
        float sum = sum_from(weights + run, RUN, floor, mass);
        if (sum > 0) chosen_run = run;
        if (sum > left) break;
        left = run + RUN < count ? left - sum : INFINITY;
    }
    int32_t token = 0;
    for (long i = chosen_run; i < chosen_run + RUN && left >= 0; i++)
        if (weights[i] >= floor) token = i, left -= weights[i];
    return token;
}

inline void sample(Pool& pool, Rows logits, long rows, long vocabulary, const Draw* draws, int32_t* tokens) {
    pool.run(rows, [&](long row) { tokens[row] = choose(logits[row], vocabulary, draws[row]); });
}
