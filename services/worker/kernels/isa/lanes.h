// The vector types, for the WIDTH that an instruction set's header has declared.
//
// Besides that, each of those headers gives the tiles that fit its registers, and these functions:
//   fma(a, b, c)               a * b + c
//   add_products(sums, a, b)   adds each lane's two products to its sum
//   extend(bytes)              WIDTH signed bytes as Ints, and `extend_to_shorts` as Shorts
//   extend(shorts)             as Bits
//   from_half, to_half         the latter for finite values that a Half can hold
#pragma once

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))

typedef float Vec __attribute__((vector_size(4 * WIDTH)));
typedef uint32_t Bits __attribute__((vector_size(4 * WIDTH)));
typedef int32_t Ints __attribute__((vector_size(4 * WIDTH)));
typedef int16_t Pairs __attribute__((vector_size(4 * WIDTH)));  // two in each lane of a Vec
typedef uint16_t Words __attribute__((vector_size(4 * WIDTH), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(2 * WIDTH)));

template <class V = Vec>
INLINE V load(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}
