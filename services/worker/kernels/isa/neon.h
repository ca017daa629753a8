// NEON, as every 64-bit Arm CPU has it: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

constexpr int NUM_LANES = 4;
constexpr int MAX_TILE_ROWS = 6;
constexpr int FULL_TILE_PANELS = 1;
constexpr int MAX_INT_TILE_ROWS = 5;
constexpr int MAX_PACKED_TILE_ROWS = 5;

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
