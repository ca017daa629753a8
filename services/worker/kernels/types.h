// The types in which weights, keys and values are stored, and their ways to and from floats.
#pragma once

#include <type_traits>

#include "vec.h"

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };
struct Fp8 { uint8_t bits; };  // e4m3

// Its bits are read as those of a Half, which gives that much less than its value. Its scale makes up for that.
constexpr float FP8_SHORTFALL = 256;

// In bf16, column i and the one half a panel on share a 32-bit word, so that a shift gives one and a mask the other.
template <class Weight>
constexpr long place_in_row(long column) {
    return std::is_same_v<Weight, BFloat> && PANEL_VECS > 1 ? column % (PANEL / 2) * 2 + column / (PANEL / 2) : column;
}

// One row of a panel, as floats.
INLINE void widen(const BFloat* row, Vec (&out)[PANEL_VECS]) {
    if constexpr (PANEL_VECS == 1) out[0] = (Vec)(extend(load<Shorts>(row)) << 16);
    for (int v = 0; v < PANEL_VECS / 2; v++) {
        Bits words = load<Bits>(row + 2 * v * WIDTH);
        out[v] = (Vec)(words << 16);
        out[v + PANEL_VECS / 2] = (Vec)(words & 0xffff0000);
    }
}

INLINE void widen(const float* row, Vec (&out)[PANEL_VECS]) {
    for (int v = 0; v < PANEL_VECS; v++) out[v] = load(row + v * WIDTH);
}

INLINE void widen(const Half* row, Vec (&out)[PANEL_VECS]) {
    for (int v = 0; v < PANEL_VECS; v++) out[v] = from_half(load<Shorts>(row + v * WIDTH));
}

INLINE void widen(const int8_t* row, Vec (&out)[PANEL_VECS]) {
    for (int v = 0; v < PANEL_VECS; v++) out[v] = floats(extend(row + v * WIDTH));
}

INLINE void widen(const Fp8* row, Vec (&out)[PANEL_VECS]) {
    for (int v = 0; v < PANEL_VECS; v++) out[v] = from_half(extend_to_shorts(row + v * WIDTH) << 7 & 0xbfff);
}

template <class Weight>
INLINE float widen_one(const Weight* row, long column) {
    Vec columns[PANEL_VECS];
    widen(row, columns);
    return columns[column / WIDTH][column % WIDTH];
}

// The results are finite, whatever the values: attention multiplies stale ones by zero.
INLINE void narrow(Vec values, Half (&out)[WIDTH]) {
    Shorts halves = to_half(min(max(values, splat(-65504)), splat(65504)));
    std::memcpy(out, &halves, sizeof out);
}

INLINE void narrow(Vec values, int8_t (&out)[WIDTH]) {
    Ints codes = nearest(values);
    for (int lane = 0; lane < WIDTH; lane++) out[lane] = codes[lane];
}

INLINE void narrow(Vec values, Fp8 (&out)[WIDTH]) {
    Bits size = (Bits)(min(abs(values), splat(448)) * 0x1p-120f);  // has the exponent of an e4m3
    Bits codes = (size + 0x7ffff + (size >> 20 & 1)) >> 20 | ((Bits)values >> 24 & 0x80);
    for (int lane = 0; lane < WIDTH; lane++) out[lane].bits = codes[lane];
}
