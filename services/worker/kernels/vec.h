// The vector type that the kernels are written over: all that differs between instruction sets.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

// TILE_ROWS * PANEL accumulators, one panel row and one broadcast must fit the register file.
#if defined(__AVX2__)
constexpr int WIDTH = 8, TILE_ROWS = 6, INTEGER_TILE_ROWS = 5;
#elif defined(__aarch64__)
constexpr int WIDTH = 4, TILE_ROWS = 6, INTEGER_TILE_ROWS = 4;
#else
constexpr int WIDTH = 4, TILE_ROWS = 2, INTEGER_TILE_ROWS = 2;
#endif
constexpr int PANEL = 16;  // columns that are stored side by side
constexpr int PANEL_VECS = PANEL / WIDTH;

typedef float Vec __attribute__((vector_size(4 * WIDTH)));
typedef uint32_t Bits __attribute__((vector_size(4 * WIDTH)));
typedef int32_t Ints __attribute__((vector_size(4 * WIDTH)));
typedef int16_t Pairs __attribute__((vector_size(4 * WIDTH)));  // two in each lane of a Vec
typedef uint16_t Shorts __attribute__((vector_size(2 * WIDTH)));
typedef int8_t Bytes __attribute__((vector_size(WIDTH)));

constexpr long ceil_div(long count, long size) { return (count + size - 1) / size; }

template <class V = Vec>
INLINE V load(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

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

INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return Vec{std::fma(a[0], b[0], c[0]), std::fma(a[1], b[1], c[1]), std::fma(a[2], b[2], c[2]),
               std::fma(a[3], b[3], c[3])};
#else
    return a * b + c;
#endif
}

// Adds each lane's two products to its sum.
INLINE void add_products(Ints& sums, Pairs a, Pairs b) {
#if defined(__AVX2__)
    Ints products;  // given intrinsics, the compiler reorders a tile's sums and runs out of registers
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
#else
    sums += ((Ints)a << 16 >> 16) * ((Ints)b << 16 >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

// The nearest integer, for sizes up to 2^22: adding this constant leaves it in the low bits.
INLINE Ints nearest(Vec value) { return (Ints)(value + 0x1.8p23f) - (Ints)splat(0x1.8p23f); }

INLINE Vec floats(Ints value) { return __builtin_convertvector(value, Vec); }

INLINE Ints extend(const void* bytes) {
#if defined(__AVX2__)
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)));
#else
    return __builtin_convertvector(load<Bytes>(bytes), Ints);
#endif
}

INLINE Shorts extend_to_shorts(const void* bytes) {
#if defined(__AVX2__)
    return (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)));
#else
    return __builtin_convertvector(load<Bytes>(bytes), Shorts);
#endif
}

INLINE Vec from_half(Shorts value) {
#if defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)value);
#else
    Bits bits = __builtin_convertvector(value, Bits);
    return (Vec)((Bits)((Vec)((bits & 0x7fff) << 13) * 0x1p112f) | (bits & 0x8000) << 16);
#endif
}

INLINE float sum_of(Vec value) {
    float total = 0;
    for (int lane = 0; lane < WIDTH; lane++) total += value[lane];
    return total;
}

INLINE float max_of(Vec value) {
    float most = value[0];
    for (int lane = 1; lane < WIDTH; lane++) most = std::max(most, value[lane]);
    return most;
}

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

// Always finite, NaN included: attention multiplies stale values by zero.
INLINE Shorts to_half(Vec value) {
    value = min(max(value, splat(-65504)), splat(65504));
#if defined(__AVX2__)
    return (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
    Bits size = (Bits)(abs(value) * 0x1p-112f);
    Bits rounded = (size + 0xfff + (size >> 13 & 1)) >> 13;
    return __builtin_convertvector(rounded | ((Bits)value >> 16 & 0x8000), Shorts);
#endif
}
