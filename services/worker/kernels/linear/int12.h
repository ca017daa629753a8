// The packed form of bf16 and fp16 weight matrices: 12-bit integers, with a scale for each group of 128 inputs.
//
// It takes a quarter less memory than 16 bits do, and CPUs multiply 16-bit integers at twice the rate of floats.
// A weight moves by at most 1/4094 of its group's largest.
#pragma once

#include "linear/matrix.h"
#include "linear/rounding.h"

struct Int12Weight {
    static constexpr int MAX_CODE = 2047;
    static constexpr long GROUP_SIZE = 128;
    static constexpr long COLUMN_MULTIPLE = 32;  // in_features are padded to this, so only the last group can be short
    static constexpr long SCALE_BYTES = PANEL_WIDTH * sizeof(float);
    static constexpr long COLUMN_BYTES = PANEL_WIDTH * 12 / 8;
    static constexpr long GROUP_BYTES = SCALE_BYTES + GROUP_SIZE * COLUMN_BYTES;

    // [out_features / PANEL_WIDTH][group][scales | quads]
    char* data;
    float* bias;  // [out_features], or null
    long out_features;
    long in_features;

    long num_columns() const { return round_up(in_features, COLUMN_MULTIPLE); }
    long num_groups() const { return ceil_div(in_features, GROUP_SIZE); }
    long group_size(long group) const { return std::min(GROUP_SIZE, num_columns() - group * GROUP_SIZE); }
    long panel_bytes() const { return num_groups() * SCALE_BYTES + num_columns() * COLUMN_BYTES; }
    long row_bytes() const { return panel_bytes() / PANEL_WIDTH; }

    // One group of the panel that holds output `n`.
    char* group_data(long n, long group) const { return data + n / PANEL_WIDTH * panel_bytes() + group * GROUP_BYTES; }

    Int12Weight select(long matrix_index) const {
        return {group_data(matrix_index * out_features, 0), bias, out_features, in_features};
    }
};

// Four vectors of 12-bit codes in the space of three. The first three have the top 12 bits of the words, and the fourth
// has the low 4 bits of each.
struct Quad {
    static constexpr long NUM_COLUMNS = 4 * 2 * NUM_LANES / PANEL_WIDTH;

    VecU16 words[3];

    static INLINE Quad pack(const VecI16* codes) {
        auto code = [&](int v) { return (VecU16)codes[v]; };
        return {{
            (code(0) << 4) | ((code(3) >> 8) & 0xf),
            (code(1) << 4) | ((code(3) >> 4) & 0xf),
            (code(2) << 4) | (code(3) & 0xf),
        }};
    }

    INLINE void unpack(VecI16* codes) const {
        VecU16 first = words[0];
        VecU16 second = words[1];
        VecU16 third = words[2];
        codes[0] = (VecI16)first >> 4;
        codes[1] = (VecI16)second >> 4;
        codes[2] = (VecI16)third >> 4;
        VecI16 high_bits = (VecI16)(first << 12) >> 4;
        codes[3] = high_bits | (VecI16)(((second << 4) & 0xf0) | (third & 0xf));
    }
};

// One group of one panel, with 16 bits for a code.
struct UnpackedGroup {
    static constexpr long NUM_VECS = Int12Weight::GROUP_SIZE / 2 * VECS_PER_PANEL;

    VecI16 vecs[NUM_VECS];  // [k / 2][VECS_PER_PANEL], as `dot_accumulate` takes them

    int16_t& code(long k, long n_in_panel) {
        long vec = k / 2 * VECS_PER_PANEL + n_in_panel / NUM_LANES;
        return reinterpret_cast<int16_t*>(vecs + vec)[index_in_dot_vector(n_in_panel % NUM_LANES, k % 2)];
    }
};

// Converts `size` weights of one row to fp32, and fills up the group with zeros.
inline void widen_group(const uint16_t* weights, long size, bool is_bf16, float* out) {
    uint16_t padded[Int12Weight::GROUP_SIZE];
    if (size < Int12Weight::GROUP_SIZE) {
        std::fill(std::copy_n(weights, size, padded), std::end(padded), 0);
        weights = padded;
    }
    for (long k = 0; k < Int12Weight::GROUP_SIZE; k += NUM_LANES) {
        auto bits = load<HalfVecU16>(weights + k);
        store(out + k, is_bf16 ? (VecF32)(u16_to_u32(bits) << 16) : fp16_to_fp32(bits));
    }
}

// The matrix's memory must be zeroed.
inline void pack_weight(ThreadPool& pool, const UnpackedWeight& source, const Int12Weight& matrix) {
    constexpr long GROUP_SIZE = Int12Weight::GROUP_SIZE;
    pool.parallel_for(ceil_div(source.out_features, PANEL_WIDTH), [&](long panel) {
        long first_n = panel * PANEL_WIDTH;
        long size_n = std::min<long>(PANEL_WIDTH, source.out_features - first_n);
        UnpackedGroup unpacked{};
        for (long group = 0; group < matrix.num_groups(); group++) {
            long first_k = group * GROUP_SIZE;
            auto scales = reinterpret_cast<float*>(matrix.group_data(first_n, group));
            for (long n = 0; n < size_n; n++) {
                auto row = static_cast<const uint16_t*>(source.data) + (first_n + n) * matrix.in_features;
                float weights[GROUP_SIZE];
                widen_group(row + first_k, std::min(GROUP_SIZE, matrix.in_features - first_k), source.is_bf16, weights);
                int16_t codes[GROUP_SIZE];
                scales[n] = round_group(weights, GROUP_SIZE, Int12Weight::MAX_CODE, codes).scale;
                for (long k = 0; k < GROUP_SIZE; k += 2) {
                    unpacked.code(k, n) = codes[k];
                    unpacked.code(k + 1, n) = codes[k + 1];
                }
            }
            auto quads = reinterpret_cast<Quad*>(scales + PANEL_WIDTH);
            for (long quad = 0; quad < matrix.group_size(group) / Quad::NUM_COLUMNS; quad++) {
                quads[quad] = Quad::pack(unpacked.vecs + 4 * quad);
            }
        }
    });
}

inline void read_weight_row(const Int12Weight& matrix, long n, float* out) {
    long n_in_panel = n % PANEL_WIDTH;
    UnpackedGroup unpacked;
    for (long group = 0; group < matrix.num_groups(); group++) {
        auto scales = reinterpret_cast<const float*>(matrix.group_data(n, group));
        auto quads = reinterpret_cast<const Quad*>(scales + PANEL_WIDTH);
        for (long quad = 0; quad < matrix.group_size(group) / Quad::NUM_COLUMNS; quad++) {
            quads[quad].unpack(unpacked.vecs + 4 * quad);
        }
        long first_k = group * Int12Weight::GROUP_SIZE;
        for (long k = 0; k < std::min(Int12Weight::GROUP_SIZE, matrix.in_features - first_k); k++) {
            out[first_k + k] = unpacked.code(k, n_in_panel) * scales[n_in_panel];
        }
    }
}
