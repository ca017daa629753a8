// AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

constexpr int NUM_LANES = 8;
constexpr int MAX_TILE_ROWS = 6;
constexpr int FULL_TILE_PANELS = 1;
constexpr int MAX_PACKED_TILE_ROWS = 4;
constexpr bool HAS_16_BIT_BYTE_DOT = true;

#include "isa/vector_types.h"

INLINE VecF32 fma(VecF32 a, VecF32 b, VecF32 c) {
    return _mm256_fmadd_ps(a, b, c);
}

// With intrinsics in place of assembly, the compiler reorders a tile's sums and runs out of registers.
INLINE void dot_accumulate(VecI32& sums, VecI16 a, VecI16 b) {
    VecI32 products;
    asm("vpmaddwd %2, %3, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
}

constexpr long index_in_dot_vector(long lane, long k) {
    return 2 * lane + k;
}

// Sums that fit are kept in 16 bits, which saves one instruction of three.
template <bool FITS_16_BITS>
INLINE void byte_dot_accumulate(VecI32& sums, VecI32 inputs, VecU8 values) {
    VecI32 products;
    if constexpr (FITS_16_BITS) {
        asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(values), "x"(inputs));
    } else {
        asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(products)
            : "x"(values), "x"(inputs), "xm"(_mm256_set1_epi16(1)));
    }
}

template <bool FITS_16_BITS>
INLINE VecI32 byte_dot_total(VecI32 sums) {
    return FITS_16_BITS ? (VecI32)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)) : sums;
}

INLINE VecU8 look_up_bytes(VecU8 table, VecU8 indices) {
    return (VecU8)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

INLINE VecI32 load_i8_as_i32(const void* bytes) {
    return (VecI32)_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes));
}

INLINE HalfVecU16 load_i8_as_i16(const void* bytes) {
    return (HalfVecU16)_mm_cvtepi8_epi16(_mm_loadu_si64(bytes));
}

INLINE VecU32 u16_to_u32(HalfVecU16 value) {
    return (VecU32)_mm256_cvtepu16_epi32((__m128i)value);
}

INLINE VecF32 fp16_to_fp32(HalfVecU16 value) {
    return _mm256_cvtph_ps((__m128i)value);
}

INLINE HalfVecU16 fp32_to_fp16(VecF32 value) {
    return (HalfVecU16)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}
