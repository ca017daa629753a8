// The vector arithmetic that the kernels are written over. All that differs between instruction sets is in isa/.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include INSTRUCTION_SET

INLINE void store(float* to, VecF32 value) {
    std::memcpy(to, &value, sizeof value);
}

INLINE VecF32 broadcast(float value) {
    return value - VecF32{};
}

// Gives b in the lanes where a is NaN.
INLINE VecF32 max(VecF32 a, VecF32 b) {
    return a > b ? a : b;
}

INLINE VecF32 min(VecF32 a, VecF32 b) {
    return a < b ? a : b;
}

INLINE VecF32 abs(VecF32 value) {
    return (VecF32)((VecU32)value & 0x7fffffff);
}

// Loads at most `num_remaining` values, for rows whose length is no multiple of NUM_LANES.
INLINE VecF32 load(const float* from, long num_remaining, float filler = 0) {
    if (num_remaining >= NUM_LANES) return load(from);
    VecF32 value = broadcast(filler);
    std::memcpy(&value, from, num_remaining * sizeof(float));
    return value;
}

// Stores at most `num_remaining` values.
INLINE void store(float* to, VecF32 value, long num_remaining) {
    if (num_remaining >= NUM_LANES) return store(to, value);
    std::memcpy(to, &value, num_remaining * sizeof(float));
}

// Adding this to a float of magnitude up to 2^22 leaves the nearest integer in the low bits of the sum.
constexpr float ROUNDING_MAGIC = 0x1.8p23f;

// For magnitudes up to 2^22. Ties go to the even integer. Any other value gives an arbitrary integer: the subtraction
// is unsigned, so that it may wrap.
INLINE VecI32 round_to_int(VecF32 value) {
    return (VecI32)((VecU32)(value + ROUNDING_MAGIC) - (VecU32)broadcast(ROUNDING_MAGIC));
}

INLINE VecF32 to_float(VecI32 value) {
    return __builtin_convertvector(value, VecF32);
}

// Combines the lanes as a tree, which keeps the chain of dependent operations short.
template <int... LANE>
INLINE float reduce(VecF32 value, const auto& combine, std::integer_sequence<int, LANE...>) {
    value = combine(value, VecF32{value[LANE ^ 1]...});
    value = combine(value, VecF32{value[LANE ^ 2]...});
    if constexpr (NUM_LANES > 4) value = combine(value, VecF32{value[LANE ^ 4]...});
    if constexpr (NUM_LANES > 8) value = combine(value, VecF32{value[LANE ^ 8]...});
    return value[0];
}

constexpr auto LANE_INDICES = std::make_integer_sequence<int, NUM_LANES>();

INLINE float reduce_sum(VecF32 value) {
    return reduce(value, [](VecF32 a, VecF32 b) { return a + b; }, LANE_INDICES);
}

INLINE float reduce_max(VecF32 value) {
    return reduce(value, [](VecF32 a, VecF32 b) { return max(b, a); }, LANE_INDICES);
}

// The largest magnitude among `size` values. NaNs are ignored.
inline float abs_max(const float* x, long size) {
    VecF32 maxima{};
    for (long i = 0; i < size; i += NUM_LANES) {
        maxima = max(abs(load(x + i, size - i)), maxima);
    }
    return reduce_max(maxima);
}

// The same, but NaN if any value is. As integers, NaNs are larger than all other floats.
INLINE float abs_max_or_nan(const float* x, long size) {
    auto larger = [](VecF32 a, VecF32 b) { return (VecF32)((VecI32)a > (VecI32)b ? (VecI32)a : (VecI32)b); };
    VecF32 maxima{};
    for (long i = 0; i < size; i += NUM_LANES) {
        maxima = larger(abs(load(x + i, size - i)), maxima);
    }
    return reduce(maxima, larger, LANE_INDICES);
}

constexpr float MAX_EXP_INPUT = 80;
constexpr float MIN_EXP_INPUT = -60;

// e^x for x up to MAX_EXP_INPUT, as 2^n * e^remainder with a Taylor series for the second factor.
// The result is exactly 0 from MIN_EXP_INPUT down, which masks positions and keeps denormals out of the sums.
INLINE VecF32 exp(VecF32 x) {
    constexpr float LOG2_E = 1.44269504f;
    constexpr float LN2_HIGH = 0.693359375f;  // ln 2 is split in two, so that n * LN2_HIGH is exact
    constexpr float LN2_LOW = -2.12194440e-4f;
    constexpr int MANTISSA_BITS = 23;
    const VecF32 magic = broadcast(ROUNDING_MAGIC);
    VecF32 n_in_low_bits = fma(x, broadcast(LOG2_E), magic);
    VecF32 n = n_in_low_bits - magic;
    VecF32 remainder = fma(n, broadcast(-LN2_LOW), fma(n, broadcast(-LN2_HIGH), x));
    VecF32 series = broadcast(1.0f / 720);
    for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = fma(series, remainder, broadcast(coefficient));
    }
    return x > MIN_EXP_INPUT ? (VecF32)((VecU32)series + ((VecU32)n_in_low_bits << MANTISSA_BITS)) : VecF32{};
}

INLINE VecF32 sigmoid(VecF32 x) {
    return 1.0f / (1.0f + exp(min(-x, broadcast(MAX_EXP_INPUT))));
}

INLINE VecF32 tanh(VecF32 x) {
    return 2.0f * sigmoid(2.0f * x) - 1.0f;
}
