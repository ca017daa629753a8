// How the codes of a quantized matrix are packed, and which dot product multiplies them.
//
// A strip is NUM_LANES neighbouring outputs. A packet is 32 columns of a strip. It unpacks to 8 vectors of unsigned
// bytes, its values, each of which has four columns of every output.
#pragma once

#include <bit>
#include <type_traits>

#include "simd/vec.h"

constexpr long PACKET_COLUMNS = 32;
constexpr long COLUMNS_PER_VEC = 4;
constexpr long VECS_PER_PACKET = PACKET_COLUMNS / COLUMNS_PER_VEC;

// Values below 64 meet inputs of 8 bits. With FITS_16_BITS the caller promises that a sum stays within 16 bits.
template <bool FITS_16_BITS>
struct ByteDot {
    using Input = int8_t;
    using InputVec = VecI32;
    static constexpr int NUM_PARTS = 1;

    static constexpr long byte_index(long lane, long k) { return COLUMNS_PER_VEC * lane + k; }
    static INLINE VecU8 part(VecU8 values, int) { return values; }
    static INLINE VecI32 start(int32_t initial) { return (FITS_16_BITS ? 0 : initial) - VecI32{}; }

    // Sums of 16 bits have no room for `initial`, so they get it at the end.
    static INLINE VecI32 total(VecI32 sums, int32_t initial) {
        return byte_dot_total<FITS_16_BITS>(sums) + (FITS_16_BITS ? initial : 0);
    }

    static INLINE void accumulate(VecI32& sums, auto inputs, VecU8 part) {
        byte_dot_accumulate<FITS_16_BITS>(sums, inputs, part);
    }
};

// Values of 8 bits meet inputs of 16, since inputs of 8 would double the error, and would be no faster with AVX2.
// The low bytes of a vector's words are one part, with two columns, and the high bytes are the other.
struct WordDot {
    using Input = int16_t;
    using InputVec = VecI16;
    static constexpr int NUM_PARTS = 2;

    static constexpr long byte_index(long lane, long k) { return 2 * index_in_dot_vector(lane, k % 2) + k / 2; }
    static INLINE VecI32 start(int32_t initial) { return initial - VecI32{}; }
    static INLINE VecI32 total(VecI32 sums, int32_t) { return sums; }

    static INLINE VecU8 part(VecU8 values, int part) {
        return (VecU8)(part == 0 ? (VecU16)values & 0xff : (VecU16)values >> 8);
    }

    static INLINE void accumulate(VecI32& sums, auto inputs, VecU8 part) { dot_accumulate(sums, inputs, (VecI16)part); }
};

// A packet takes BITS vectors. Codes of 3, 5 or 6 bits are cut into a plane of low bits and one of high bits, so that
// each plane's width divides a byte.
template <int CODE_BITS, int MAX_VALUE = (1 << CODE_BITS) - 1, bool HAS_CODEBOOK = false>
struct Codes {
    static constexpr int BITS = CODE_BITS;
    static constexpr int LOW_BITS = std::bit_floor(unsigned(BITS));
    static constexpr int HIGH_BITS = BITS - LOW_BITS;

    // The dot product for sums over SUM_COLUMNS columns. Two neighbouring bytes share each 16-bit sum.
    template <long SUM_COLUMNS>
    using Dot = std::conditional_t<(MAX_VALUE >= 64), WordDot,
                                   ByteDot<HAS_16_BIT_BYTE_DOT && SUM_COLUMNS / 2 * MAX_VALUE * INT8_MAX <= INT16_MAX>>;

    // The packet must be zeroed.
    static INLINE void pack(const VecU8* codes, VecU16* packet) {
        for (int vec = 0; vec < VECS_PER_PACKET; vec++) {
            insert<LOW_BITS>(packet, vec, (VecU16)codes[vec]);
            if constexpr (HIGH_BITS != 0) insert<HIGH_BITS>(packet + LOW_BITS, vec, (VecU16)codes[vec] >> LOW_BITS);
        }
    }

    static INLINE VecU8 values(const VecU16* packet, int vec, VecU8 codebook) {
        VecU16 codes = extract<LOW_BITS, 0>(packet, vec);
        if constexpr (HIGH_BITS != 0) codes |= extract<HIGH_BITS, LOW_BITS>(packet + LOW_BITS, vec);
        return HAS_CODEBOOK ? look_up_bytes(codebook, (VecU8)codes) : (VecU8)codes;
    }

private:
    // The shifts are of 16-bit words, because x86 has none of bytes.
    template <int WIDTH>
    static constexpr uint16_t MASK = ((1 << WIDTH) - 1) * 0x0101;

    template <int WIDTH>
    static INLINE void insert(VecU16* plane, int vec, VecU16 codes) {
        plane[vec * WIDTH / 8] |= (codes & MASK<WIDTH>) << uint16_t(vec * WIDTH % 8);
    }

    template <int WIDTH, int TO_BIT>
    static INLINE VecU16 extract(const VecU16* plane, int vec) {
        VecU16 words = plane[vec * WIDTH / 8];
        int shift = vec * WIDTH % 8 - TO_BIT;
        return (shift >= 0 ? words >> uint16_t(shift) : words << uint16_t(-shift)) & uint16_t(MASK<WIDTH> << TO_BIT);
    }
};

// A codebook has 16 values: below 32 in a narrow one, and any bytes in a wide one.
enum class CodeType { INT2, INT3, INT4, INT5, INT6, INT8, NARROW_CODEBOOK, WIDE_CODEBOOK };

// Calls `body` with the Codes of that type.
INLINE auto visit_codes(CodeType type, const auto& body) {
    switch (type) {
        case CodeType::INT2:
            return body(Codes<2>{});
        case CodeType::INT3:
            return body(Codes<3>{});
        case CodeType::INT4:
            return body(Codes<4>{});
        case CodeType::INT5:
            return body(Codes<5>{});
        case CodeType::INT6:
            return body(Codes<6>{});
        case CodeType::INT8:
            return body(Codes<8>{});
        case CodeType::NARROW_CODEBOOK:
            return body(Codes<4, 31, true>{});
        case CodeType::WIDE_CODEBOOK:
            return body(Codes<4, 255, true>{});
    }
    __builtin_unreachable();
}
