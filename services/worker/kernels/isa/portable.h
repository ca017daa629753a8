// Any CPU, through the compiler's own vectors.
#pragma once

constexpr int WIDTH = 4, TILE_ROWS = 2, TILE_PANELS = 1, INTEGER_TILE_ROWS = 2;

#include "lanes.h"

typedef int8_t Bytes __attribute__((vector_size(WIDTH)));

INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

INLINE void add_products(Ints& sums, Pairs a, Pairs b) {
    sums += ((Ints)a << 16 >> 16) * ((Ints)b << 16 >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
}

INLINE Ints extend(const void* bytes) { return __builtin_convertvector(load<Bytes>(bytes), Ints); }
INLINE Shorts extend_to_shorts(const void* bytes) { return __builtin_convertvector(load<Bytes>(bytes), Shorts); }
INLINE Bits extend(Shorts value) { return __builtin_convertvector(value, Bits); }

INLINE Vec from_half(Shorts value) {
    Bits bits = extend(value);
    return (Vec)((Bits)((Vec)((bits & 0x7fff) << 13) * 0x1p112f) | (bits & 0x8000) << 16);
}

INLINE Shorts to_half(Vec value) {
    Bits size = (Bits)((Vec)((Bits)value & 0x7fffffff) * 0x1p-112f);
    Bits rounded = (size + 0xfff + (size >> 13 & 1)) >> 13;
    return __builtin_convertvector(rounded | ((Bits)value >> 16 & 0x8000), Shorts);
}
