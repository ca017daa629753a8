// Any CPU, through the compiler's vector extensions.
#pragma once

constexpr int NUM_LANES = 4;
constexpr int MAX_TILE_ROWS = 2;
constexpr int FULL_TILE_PANELS = 1;
constexpr int MAX_PACKED_TILE_ROWS = 2;
constexpr bool HAS_16_BIT_BYTE_DOT = false;

#include "isa/vector_types.h"

typedef int8_t QuarterVecI8 __attribute__((vector_size(NUM_LANES)));

INLINE VecF32 fma(VecF32 a, VecF32 b, VecF32 c) {
    return a * b + c;
}

INLINE void dot_accumulate(VecI32& sums, VecI16 a, VecI16 b) {
#ifdef __SSE2__  // Every x86-64 CPU has this instruction, but no multiplication of 32-bit lanes.
    sums += (VecI32)__builtin_ia32_pmaddwd128(a, b);
#else
    VecI32 even_products = ((VecI32)a << 16 >> 16) * ((VecI32)b << 16 >> 16);
    VecI32 odd_products = ((VecI32)a >> 16) * ((VecI32)b >> 16);
    sums += even_products + odd_products;
#endif
}

constexpr long index_in_dot_vector(long lane, long k) {
    return 2 * lane + k;
}

template <bool FITS_16_BITS>
INLINE void byte_dot_accumulate(VecI32& sums, VecI32 inputs, VecU8 values) {
    dot_accumulate(sums, (VecI16)((VecU16)inputs << 8) >> 8, (VecI16)((VecU16)values & 0xff));
    dot_accumulate(sums, (VecI16)inputs >> 8, (VecI16)((VecU16)values >> 8));
}

template <bool FITS_16_BITS>
INLINE VecI32 byte_dot_total(VecI32 sums) {
    return sums;
}

INLINE VecU8 look_up_bytes(VecU8 table, VecU8 indices) {
    for (size_t i = 0; i < sizeof indices; i++) {
        indices[i] = table[indices[i]];
    }
    return indices;
}

INLINE VecI32 load_i8_as_i32(const void* bytes) {
    return __builtin_convertvector(load<QuarterVecI8>(bytes), VecI32);
}

INLINE HalfVecU16 load_i8_as_i16(const void* bytes) {
    return __builtin_convertvector(load<QuarterVecI8>(bytes), HalfVecU16);
}

INLINE VecU32 u16_to_u32(HalfVecU16 value) {
    return __builtin_convertvector(value, VecU32);
}

// fp32 has 13 more bits of mantissa than fp16, and the bias of its exponent is larger by 112.
INLINE VecF32 fp16_to_fp32(HalfVecU16 value) {
    VecU32 bits = u16_to_u32(value);
    VecF32 magnitude = (VecF32)((bits & 0x7fff) << 13) * 0x1p112f;
    VecU32 sign = (bits & 0x8000) << 16;
    return (VecF32)((VecU32)magnitude | sign);
}

// Rounds to nearest, and ties to even.
INLINE HalfVecU16 fp32_to_fp16(VecF32 value) {
    VecU32 magnitude = (VecU32)((VecF32)((VecU32)value & 0x7fffffff) * 0x1p-112f);
    VecU32 is_odd = (magnitude >> 13) & 1;
    VecU32 rounded = (magnitude + 0xfff + is_odd) >> 13;
    VecU32 sign = ((VecU32)value >> 16) & 0x8000;
    return __builtin_convertvector(rounded | sign, HalfVecU16);
}
