// The packed layout of weight matrices that are quantized in groups to int4, int8 or fp8.
//
// A weight is scale * (code - zero). A matrix has `num_columns` codes for each output, which is in_features and some
// padding, in groups that share a scale and a zero.
#pragma once

#include "linear/matrix.h"

constexpr long MAX_GROUP_SIZE = 128;

template <int CODE_BITS>
struct IntFormat {
    static constexpr int BITS = CODE_BITS;
    static constexpr int CODES_PER_WORD = 16 / BITS;
    static constexpr uint16_t CODE_MASK = (1 << BITS) - 1;
    static constexpr int MAX_ROWS = MAX_INT_TILE_ROWS;
    using Input = int16_t;

    struct GroupHeader {
        Float16 scales[PANEL_WIDTH];
        Float16 zeros[PANEL_WIDTH];
    };

    // A group's 16-bit words are [k / (2 * CODES_PER_WORD)][VECS_PER_PANEL] vectors. One shift and one mask of a
    // vector give each output's codes for two neighbouring inputs, as `dot_accumulate` takes them.
    static long word_index(long k, long n_in_panel) {
        long vec = k / (2 * CODES_PER_WORD) * VECS_PER_PANEL + n_in_panel / NUM_LANES;
        return vec * 2 * NUM_LANES + index_in_dot_vector(n_in_panel % NUM_LANES, k % 2);
    }

    static long shift_in_word(long k) { return k / 2 % CODES_PER_WORD * BITS; }
};

// A group's codes are an ordinary panel: [k][output].
struct Fp8Format {
    static constexpr int BITS = 8;
    static constexpr int MAX_ROWS = MAX_TILE_ROWS;
    using Input = float;

    struct GroupHeader {
        float scales[PANEL_WIDTH];
    };
};

template <class Format>
constexpr bool IS_INT_FORMAT = !std::is_same_v<Format, Fp8Format>;

template <class Format>
struct QuantizedWeight {
    using GroupHeader = typename Format::GroupHeader;

    // [out_features / BLOCK_N][group][panel][header | codes], so that a task reads one sequential stream.
    char* data;
    float* bias;  // [out_features], or null
    long out_features;
    long in_features;
    long num_columns;
    long group_size;
    const int32_t* input_perm;  // [num_columns], or null where the columns are in the order of the inputs

    long num_groups() const { return num_columns / group_size; }

    // The size of one group of one panel.
    long group_bytes() const { return sizeof(GroupHeader) + group_size * PANEL_WIDTH * Format::BITS / 8; }

    // The header of a group in the panel that holds output `n`. The group's codes follow the header.
    GroupHeader* group_header(long n, long group) const {
        long panel = n / PANEL_WIDTH;
        long group_row = panel / PANELS_PER_BLOCK_N * num_groups() + group;
        long index = group_row * PANELS_PER_BLOCK_N + panel % PANELS_PER_BLOCK_N;
        return reinterpret_cast<GroupHeader*>(data + index * group_bytes());
    }

    // The input that a column multiplies, or -1 for padding.
    long input_index(long column) const {
        if (input_perm) return input_perm[column];
        return column < in_features ? column : -1;
    }

    QuantizedWeight select(long matrix_index) const {
        return {
            .data = reinterpret_cast<char*>(group_header(matrix_index * out_features, 0)),
            .bias = bias,
            .out_features = out_features,
            .in_features = in_features,
            .num_columns = num_columns,
            .group_size = group_size,
            .input_perm = input_perm ? input_perm + matrix_index * num_columns : nullptr,
        };
    }
};

// The matrix's memory must be zeroed.
template <class Format>
void pack_weight(ThreadPool& pool, const UnpackedWeight& source, const QuantizedWeight<Format>& matrix) {
    long num_groups = matrix.num_groups();
    long group_size = matrix.group_size;
    pool.parallel_for(ceil_div(source.out_features, PANEL_WIDTH), [&](long panel) {
        for (long n = panel * PANEL_WIDTH; n < std::min(source.out_features, (panel + 1) * PANEL_WIDTH); n++) {
            long n_in_panel = n % PANEL_WIDTH;
            for (long group = 0; group < num_groups; group++) {
                long source_group = n * num_groups + group;
                auto header = matrix.group_header(n, group);
                auto codes = static_cast<const uint8_t*>(source.data) + source_group * group_size;
                if constexpr (IS_INT_FORMAT<Format>) {
                    header->scales[n_in_panel] = static_cast<const Float16*>(source.scales)[source_group];
                    header->zeros[n_in_panel] = static_cast<const Float16*>(source.zeros)[source_group];
                    auto words = reinterpret_cast<uint16_t*>(header + 1);
                    for (long k = 0; k < group_size; k++) {
                        words[Format::word_index(k, n_in_panel)] |= codes[k] << Format::shift_in_word(k);
                    }
                } else {
                    float scale = static_cast<const float*>(source.scales)[source_group];
                    header->scales[n_in_panel] = scale * FP8_SCALE_CORRECTION;
                    auto packed_codes = reinterpret_cast<uint8_t*>(header + 1);
                    for (long k = 0; k < group_size; k++) {
                        packed_codes[k * PANEL_WIDTH + n_in_panel] = codes[k];
                    }
                }
            }
        }
    });
}

template <class Format>
void read_weight_row(const QuantizedWeight<Format>& matrix, long n, float* out) {
    long n_in_panel = n % PANEL_WIDTH;
    for (long group = 0; group < matrix.num_groups(); group++) {
        auto header = matrix.group_header(n, group);
        float scale = load_panel_element(header->scales, n_in_panel);
        for (long k = 0; k < matrix.group_size; k++) {
            float unscaled;
            if constexpr (IS_INT_FORMAT<Format>) {
                int word = reinterpret_cast<const uint16_t*>(header + 1)[Format::word_index(k, n_in_panel)];
                int code = (word >> Format::shift_in_word(k)) & Format::CODE_MASK;
                unscaled = code - load_panel_element(header->zeros, n_in_panel);
            } else {
                auto codes = reinterpret_cast<const Float8*>(header + 1);
                unscaled = load_panel_element(codes + k * PANEL_WIDTH, n_in_panel);
            }
            long input = matrix.input_index(group * matrix.group_size + k);
            if (input >= 0) out[input] = unscaled * scale;
        }
    }
}
