// AVX-512 with its F, BW, DQ, VL and VNNI parts: 32 registers of 16 floats.
#pragma once

#include <immintrin.h>

constexpr int WIDTH = 16, TILE_ROWS = 6, TILE_PANELS = 4, INTEGER_TILE_ROWS = 4;

#include "lanes.h"

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

INLINE void add_products(Ints& sums, Pairs a, Pairs b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // the sum stays in its register
}

INLINE Ints extend(const void* bytes) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(bytes)); }
INLINE Shorts extend_to_shorts(const void* bytes) { return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(bytes)); }
INLINE Bits extend(Shorts value) { return (Bits)_mm512_cvtepu16_epi32((__m256i)value); }
INLINE Vec from_half(Shorts value) { return _mm512_cvtph_ps((__m256i)value); }
INLINE Shorts to_half(Vec value) { return (Shorts)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
