// AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

constexpr int WIDTH = 8, TILE_ROWS = 6, TILE_PANELS = 1, INTEGER_TILE_ROWS = 5;

#include "lanes.h"

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

INLINE void add_products(Ints& sums, Pairs a, Pairs b) {
    Ints products;  // given intrinsics, the compiler reorders a tile's sums and runs out of registers
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
}

INLINE Ints extend(const void* bytes) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes)); }
INLINE Shorts extend_to_shorts(const void* bytes) { return (Shorts)_mm_cvtepi8_epi16(_mm_loadu_si64(bytes)); }
INLINE Bits extend(Shorts value) { return (Bits)_mm256_cvtepu16_epi32((__m128i)value); }
INLINE Vec from_half(Shorts value) { return _mm256_cvtph_ps((__m128i)value); }
INLINE Shorts to_half(Vec value) { return (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
