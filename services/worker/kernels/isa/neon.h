// NEON, as every 64-bit Arm CPU has it: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

constexpr int NUM_LANES = 4;
constexpr int MAX_TILE_ROWS = 6;
constexpr int FULL_TILE_PANELS = 1;
constexpr int MAX_PACKED_TILE_ROWS = 5;
constexpr bool HAS_16_BIT_BYTE_DOT = false;

#include "isa/vector_types.h"

INLINE VecF32 fma(VecF32 a, VecF32 b, VecF32 c) {
    return vfmaq_f32(c, a, b);
}

INLINE void dot_accumulate(VecI32& sums, VecI16 a, VecI16 b) {
    sums = vmlal_laneq_s16(sums, vget_low_s16(b), a, 0);
    sums = vmlal_high_laneq_s16(sums, b, a, 1);
}

constexpr long index_in_dot_vector(long lane, long k) {
    return k * NUM_LANES + lane;
}

template <bool FITS_16_BITS>
INLINE void byte_dot_accumulate(VecI32& sums, VecI32 inputs, VecU8 values) {
#ifdef __ARM_FEATURE_DOTPROD
    sums = vdotq_s32(sums, (int8x16_t)values, (int8x16_t)inputs);
#else
    int16x8_t low_products = vmull_s8(vget_low_s8((int8x16_t)values), vget_low_s8((int8x16_t)inputs));
    int16x8_t high_products = vmull_high_s8((int8x16_t)values, (int8x16_t)inputs);
    sums = vpadalq_s16(sums, vpaddq_s16(low_products, high_products));
#endif
}

template <bool FITS_16_BITS>
INLINE VecI32 byte_dot_total(VecI32 sums) {
    return sums;
}

INLINE VecU8 look_up_bytes(VecU8 table, VecU8 indices) {
    return vqtbl1q_u8(table, indices);
}

INLINE HalfVecU16 load_i8_as_i16(const void* bytes) {
    int8x8_t values = vcreate_s8(load<uint32_t>(bytes));
    return (HalfVecU16)vget_low_s16(vmovl_s8(values));
}

INLINE VecI32 load_i8_as_i32(const void* bytes) {
    return vmovl_s16((int16x4_t)load_i8_as_i16(bytes));
}

INLINE VecU32 u16_to_u32(HalfVecU16 value) {
    return vmovl_u16(value);
}

INLINE VecF32 fp16_to_fp32(HalfVecU16 value) {
    return vcvt_f32_f16(vreinterpret_f16_u16(value));
}

INLINE HalfVecU16 fp32_to_fp16(VecF32 value) {
    return vreinterpret_u16_f16(vcvt_f16_f32(value));
}
