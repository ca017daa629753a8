// The vector arithmetic that the kernels are written over. All that differs between instruction sets is in isa/.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include INSTRUCTION_SET

constexpr int PANEL = 16;  // columns that are stored side by side
constexpr int PANEL_VECS = PANEL / WIDTH;

constexpr long ceil_div(long count, long size) { return (count + size - 1) / size; }

INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof value); }
INLINE Vec splat(float value) { return value - Vec{}; }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }  // b, where a is NaN
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec abs(Vec value) { return (Vec)((Bits)value & 0x7fffffff); }

// At most `left` values, for rows whose length is no multiple of WIDTH.
INLINE Vec load(const float* from, long left, float filler = 0) {
    if (left >= WIDTH) return load(from);
    Vec value = splat(filler);
    std::memcpy(&value, from, left * sizeof(float));
    return value;
}

INLINE void store(float* to, Vec value, long left) {
    if (left >= WIDTH) return store(to, value);
    std::memcpy(to, &value, left * sizeof(float));
}

// The nearest integer, for sizes up to 2^22: adding this constant leaves it in the low bits.
INLINE Ints nearest(Vec value) { return (Ints)(value + 0x1.8p23f) - (Ints)splat(0x1.8p23f); }

INLINE Vec floats(Ints value) { return __builtin_convertvector(value, Vec); }

// Combines the lanes in pairs, and those in pairs, which keeps the chain short.
template <int... LANE>
INLINE float fold(Vec value, const auto& combine, std::integer_sequence<int, LANE...>) {
    value = combine(value, Vec{value[LANE ^ 1]...});
    value = combine(value, Vec{value[LANE ^ 2]...});
    if constexpr (WIDTH > 4) value = combine(value, Vec{value[LANE ^ 4]...});
    if constexpr (WIDTH > 8) value = combine(value, Vec{value[LANE ^ 8]...});
    return value[0];
}

constexpr auto LANES = std::make_integer_sequence<int, WIDTH>();
INLINE float sum_of(Vec value) { return fold(value, [](Vec a, Vec b) { return a + b; }, LANES); }
INLINE float max_of(Vec value) { return fold(value, [](Vec a, Vec b) { return max(b, a); }, LANES); }

// e^x for x <= 80. It is exactly 0 below -60, which masks positions and keeps denormals out of the sums.
INLINE Vec exp(Vec x) {
    const Vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
    Vec shifted = fma(x, splat(1.44269504f), rounder), power = shifted - rounder;
    Vec rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
    Vec series = splat(1.0f / 720);
    for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fma(series, rest, splat(term));
    return x > -60.0f ? (Vec)((Bits)series + ((Bits)shifted << 23)) : Vec{};
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(min(-x, splat(80)))); }
INLINE Vec tanh(Vec x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }
