// What the recurrences share: their time step, and walking a head's state in strips of columns.
#pragma once

#include <type_traits>

#include "runtime/batch.h"
#include "runtime/thread_pool.h"
#include "simd/vec.h"

INLINE float softplus(float x) {
    constexpr float LINEAR_FROM = 20;  // above this, softplus(x) is x in fp32, and exp(x) could overflow
    return x > LINEAR_FROM ? x : std::log1p(std::exp(x));
}

constexpr int VECS_PER_STRIP = 4;  // enough independent sums to hide the latency of a multiply-add
constexpr long STRIP_WIDTH = VECS_PER_STRIP * NUM_LANES;

// Calls `body(first_column, width)`. A full strip's width is a compile-time constant, so its loops have no branch.
INLINE void for_each_strip(long num_columns, const auto& body) {
    long column = 0;
    for (; column + STRIP_WIDTH <= num_columns; column += STRIP_WIDTH) {
        body(column, std::integral_constant<long, STRIP_WIDTH>{});
    }
    if (column < num_columns) body(column, num_columns - column);
}

// Calls `body(vec, column, num_remaining)` for each vector of a strip.
INLINE void for_each_vec(long first_column, long width, const auto& body) {
#pragma GCC unroll 4
    for (int vec = 0; vec < VECS_PER_STRIP; vec++) {
        long num_remaining = width - vec * NUM_LANES;
        if (num_remaining > 0) body(vec, first_column + vec * NUM_LANES, num_remaining);
    }
}
