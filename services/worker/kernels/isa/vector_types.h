// The vector types, for the NUM_LANES that an instruction set's header has declared.
//
// Each of those headers also gives the shape of the largest tile that fits its registers:
//   MAX_TILE_ROWS                the rows of a tile of floats
//   FULL_TILE_PANELS             the panels of a tile that has MAX_TILE_ROWS rows
//   MAX_PACKED_TILE_ROWS         the rows of a tile that unpacks 12-bit weights
// and these functions:
//   fma(a, b, c)                 a * b + c
//   dot_accumulate(sums, a, b)   adds two 16-bit products to each 32-bit sum; `a` has the same pair in every lane
//   index_in_dot_vector(lane, k) where `b` has the factor that meets a[k] in that lane's sum
//   byte_dot_accumulate          adds four products of signed inputs and values below 64 to each lane's sum
//   byte_dot_total(sums)         those sums as 32-bit integers. With HAS_16_BIT_BYTE_DOT, they may be kept in 16 bits
//   look_up_bytes(table, index)  for indices below 16, and a table that repeats its 16 entries
//   load_i8_as_i32(bytes)        NUM_LANES bytes, with their signs extended; likewise load_i8_as_i16
//   u16_to_u32(value)            extends with zeros
//   fp16_to_fp32, fp32_to_fp16   the latter only for finite values within the range of fp16
#pragma once

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))

// One register each.
typedef float VecF32 __attribute__((vector_size(4 * NUM_LANES)));
typedef uint32_t VecU32 __attribute__((vector_size(4 * NUM_LANES)));
typedef int32_t VecI32 __attribute__((vector_size(4 * NUM_LANES)));
typedef int16_t VecI16 __attribute__((vector_size(4 * NUM_LANES), may_alias));
typedef uint16_t VecU16 __attribute__((vector_size(4 * NUM_LANES), may_alias));
typedef uint8_t VecU8 __attribute__((vector_size(4 * NUM_LANES), may_alias));

// Half a register: one 16-bit value for each lane of a VecF32.
typedef uint16_t HalfVecU16 __attribute__((vector_size(2 * NUM_LANES)));

// The address needs no alignment.
template <class Vector = VecF32>
INLINE Vector load(const void* from) {
    Vector value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

// Four bytes of memory, as a vector that has them in every lane. Some instructions read such an operand directly.
struct InEveryLane {
    const void* address;

    INLINE operator VecI32() const { return load<int32_t>(address) - VecI32{}; }
    INLINE operator VecI16() const { return (VecI16)(load<int32_t>(address) - VecI32{}); }
    INLINE const auto& bytes() const { return *static_cast<const char (*)[4]>(address); }
};
