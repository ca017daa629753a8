// NEON, as every 64-bit Arm CPU has it: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

constexpr int WIDTH = 4, TILE_ROWS = 6, TILE_PANELS = 1, INTEGER_TILE_ROWS = 5;

#include "lanes.h"

INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

INLINE void add_products(Ints& sums, Pairs a, Pairs b) {
    sums += vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

INLINE Shorts extend_to_shorts(const void* bytes) {
    return (Shorts)vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(bytes))));
}

INLINE Ints extend(const void* bytes) { return vmovl_s16((int16x4_t)extend_to_shorts(bytes)); }
INLINE Bits extend(Shorts value) { return vmovl_u16(value); }
INLINE Vec from_half(Shorts value) { return vcvt_f32_f16(vreinterpret_f16_u16(value)); }
INLINE Shorts to_half(Vec value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }
