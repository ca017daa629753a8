// AVX-512 with its F, BW, DQ, VL and VNNI parts: 32 registers of 16 floats.
#pragma once

#include <immintrin.h>

constexpr int NUM_LANES = 16;
constexpr int MAX_TILE_ROWS = 6;
constexpr int FULL_TILE_PANELS = 4;
constexpr int MAX_PACKED_TILE_ROWS = 6;
constexpr bool HAS_16_BIT_BYTE_DOT = false;

#include "isa/vector_types.h"

INLINE VecF32 fma(VecF32 a, VecF32 b, VecF32 c) {
    return _mm512_fmadd_ps(a, b, c);
}

// Assembly in place of the intrinsic keeps the sums in their register.
INLINE void dot_accumulate(VecI32& sums, VecI16 a, VecI16 b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

INLINE void dot_accumulate(VecI32& sums, InEveryLane a, VecI16 b) {
    asm("vpdpwssd %1%{1to16%}, %2, %0" : "+v"(sums) : "m"(a.bytes()), "v"(b));
}

constexpr long index_in_dot_vector(long lane, long k) {
    return 2 * lane + k;
}

template <bool FITS_16_BITS>
INLINE void byte_dot_accumulate(VecI32& sums, VecI32 inputs, VecU8 values) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(values), "v"(inputs));
}

template <bool FITS_16_BITS>
INLINE void byte_dot_accumulate(VecI32& sums, InEveryLane inputs, VecU8 values) {
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(values), "m"(inputs.bytes()));
}

template <bool FITS_16_BITS>
INLINE VecI32 byte_dot_total(VecI32 sums) {
    return sums;
}

INLINE VecU8 look_up_bytes(VecU8 table, VecU8 indices) {
    return (VecU8)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

INLINE VecI32 load_i8_as_i32(const void* bytes) {
    return (VecI32)_mm512_cvtepi8_epi32(load<__m128i>(bytes));
}

INLINE HalfVecU16 load_i8_as_i16(const void* bytes) {
    return (HalfVecU16)_mm256_cvtepi8_epi16(load<__m128i>(bytes));
}

INLINE VecU32 u16_to_u32(HalfVecU16 value) {
    return (VecU32)_mm512_cvtepu16_epi32((__m256i)value);
}

INLINE VecF32 fp16_to_fp32(HalfVecU16 value) {
    return _mm512_cvtph_ps((__m256i)value);
}

INLINE HalfVecU16 fp32_to_fp16(VecF32 value) {
    return (HalfVecU16)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}
