// The types in which weights, keys and values are stored, and their conversions to and from fp32.
#pragma once

#include <type_traits>

#include "simd/vec.h"

// The right-hand side of every matrix product is stored in panels: [k][PANEL_WIDTH], for neighbouring outputs.
constexpr int PANEL_WIDTH = 16;
constexpr int VECS_PER_PANEL = PANEL_WIDTH / NUM_LANES;

struct Float16 {
    uint16_t bits;
};

// The e4m3 format.
struct Float8 {
    uint8_t bits;
};

constexpr float FP16_MAX = 65504;
constexpr float FP8_MAX = 448;

// A Float8 is decoded by reading its bits as those of an fp16, whose exponent has a bias that is larger by 8. The
// decoded value is therefore too small by this factor, and the stored scales are multiplied by it.
constexpr float FP8_SCALE_CORRECTION = 256;

// Each `load_panel_row` decodes one row of a panel to fp32.
INLINE void load_panel_row(const float* row, VecF32 (&out)[VECS_PER_PANEL]) {
    for (int v = 0; v < VECS_PER_PANEL; v++) {
        out[v] = load(row + v * NUM_LANES);
    }
}

INLINE void load_panel_row(const Float16* row, VecF32 (&out)[VECS_PER_PANEL]) {
    for (int v = 0; v < VECS_PER_PANEL; v++) {
        out[v] = fp16_to_fp32(load<HalfVecU16>(row + v * NUM_LANES));
    }
}

INLINE void load_panel_row(const int8_t* row, VecF32 (&out)[VECS_PER_PANEL]) {
    for (int v = 0; v < VECS_PER_PANEL; v++) {
        out[v] = to_float(load_i8_as_i32(row + v * NUM_LANES));
    }
}

INLINE void load_panel_row(const Float8* row, VecF32 (&out)[VECS_PER_PANEL]) {
    for (int v = 0; v < VECS_PER_PANEL; v++) {
        // The mask clears the second copy of the sign, which the shift leaves in the top bit of the exponent.
        out[v] = fp16_to_fp32((load_i8_as_i16(row + v * NUM_LANES) << 7) & 0xbfff);
    }
}

template <class Element>
INLINE float load_panel_element(const Element* row, long column) {
    VecF32 columns[VECS_PER_PANEL];
    load_panel_row(row, columns);
    return columns[column / NUM_LANES][column % NUM_LANES];
}

// Each `convert_to` rounds a vector to a storage type. The results are finite whatever the values are, because
// attention multiplies the stale values of a block by zero.
INLINE void convert_to(Float16 (&out)[NUM_LANES], VecF32 values) {
    VecF32 clamped = min(max(values, broadcast(-FP16_MAX)), broadcast(FP16_MAX));
    HalfVecU16 bits = fp32_to_fp16(clamped);
    std::memcpy(out, &bits, sizeof out);
}

INLINE void convert_to(int8_t (&out)[NUM_LANES], VecF32 values) {
    VecI32 rounded = round_to_int(values);
    for (int lane = 0; lane < NUM_LANES; lane++) {
        out[lane] = rounded[lane];
    }
}

// fp32 has 20 more bits of mantissa than e4m3, and the bias of its exponent is larger by 120. Ties go to even.
INLINE void convert_to(Float8 (&out)[NUM_LANES], VecF32 values) {
    VecU32 magnitude = (VecU32)(min(abs(values), broadcast(FP8_MAX)) * 0x1p-120f);
    VecU32 is_odd = (magnitude >> 20) & 1;
    VecU32 rounded = (magnitude + 0x7ffff + is_odd) >> 20;
    VecU32 sign = ((VecU32)values >> 24) & 0x80;
    VecU32 bits = rounded | sign;
    for (int lane = 0; lane < NUM_LANES; lane++) {
        out[lane].bits = bits[lane];
    }
}
