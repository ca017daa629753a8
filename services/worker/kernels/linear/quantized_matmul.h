// The product of activations and a QuantizedWeight, which is never dequantized in memory.
//
// For integer codes the activations are quantized to 16 bits, group by group. The integer sums are exact, and a CPU
// does twice as many of them as of floats. fp8 codes are decoded in registers, and multiplied in fp32.
#pragma once

#include "linear/quantized.h"

// Of one group of activations that are quantized to int16.
struct InputGroup {
    float scale;
    float sum;  // of the quantized values, which the weights' zero point multiplies
};

// The activations in the order of a matrix's columns.
template <class Input>
struct GroupedInputs {
    Input* values;       // [row][num_columns]
    InputGroup* groups;  // [row][num_groups]; unused with fp8
    long num_columns;
    long num_groups;

    GroupedInputs starting_at(long row) const {
        return {values + row * num_columns, groups + row * num_groups, num_columns, num_groups};
    }
};

inline InputGroup quantize_input_group(const float* x, long group_size, int16_t* out) {
    constexpr float MIN_SCALE = 1e-30f;  // for a group of zeros
    float scale = std::max(abs_max(x, group_size) / INT16_MAX, MIN_SCALE);
    float inverse_scale = 1 / scale;
    VecF32 sums{};  // exact, since they are integers below 2^24
    for (long i = 0; i < group_size; i += NUM_LANES) {
        VecI32 rounded = round_to_int(load(x + i) * inverse_scale);
        HalfVecU16 quantized = __builtin_convertvector(rounded, HalfVecU16);
        std::memcpy(out + i, &quantized, sizeof quantized);
        sums += to_float(rounded);
    }
    return {.scale = scale, .sum = reduce_sum(sums)};
}

template <class Format>
auto prepare_inputs(ThreadPool& pool, Rows x, const std::vector<RowBlock>& blocks,
                    const QuantizedWeight<Format>& stack) {
    using Input = typename Format::Input;
    using Inputs = GroupedInputs<Input>;
    long num_rows = blocks.back().first_row + blocks.back().num_rows;
    long num_groups = stack.num_groups();
    long group_size = stack.group_size;
    Inputs inputs{
        .values = thread_scratch<Inputs, Input>(num_rows * stack.num_columns),
        .groups = thread_scratch<Inputs, InputGroup>(num_rows * num_groups),
        .num_columns = stack.num_columns,
        .num_groups = num_groups,
    };
    parallel_for_rows(pool, num_rows, stack.num_columns, [&](long row) {
        auto starts_by_row = [&](const RowBlock& block) { return block.first_row <= row; };
        auto block = std::partition_point(blocks.begin(), blocks.end(), starts_by_row) - 1;
        auto matrix = stack.select(block->matrix_index);
        Inputs row_inputs = inputs.starting_at(row);
        for (long group = 0; group < num_groups; group++) {
            long first_column = group * group_size;
            float gathered[MAX_GROUP_SIZE];
            const float* values = x[row] + first_column;
            bool needs_gather = matrix.input_perm || first_column + group_size > matrix.in_features;
            if (needs_gather) {
                for (long k = 0; k < group_size; k++) {
                    long input = matrix.input_index(first_column + k);
                    gathered[k] = input < 0 ? 0 : x[row][input];
                }
                values = gathered;
            }
            if constexpr (IS_INT_FORMAT<Format>) {
                row_inputs.groups[group] = quantize_input_group(values, group_size, row_inputs.values + first_column);
            } else {
                std::copy_n(values, group_size, row_inputs.values + first_column);
            }
        }
    });
    return inputs;
}

// One group of weights, in each of a tile's panels.
struct WeightGroup {
    const char* first_panel;
    long panel_stride;  // in bytes

    template <class T>
    const T* in_panel(long panel, long byte_offset = 0) const {
        return reinterpret_cast<const T*>(first_panel + panel * panel_stride + byte_offset);
    }
};

// Adds one group's products to `out`: weight_scale * input_scale * (sum of code * input - zero * sum of inputs).
template <int NUM_ROWS, int NUM_PANELS, int BITS>
INLINE void accumulate_group(IntFormat<BITS>, GroupedInputs<int16_t> x, long group, long group_size,
                             WeightGroup weights, Prefetch prefetch, Rows out) {
    using Format = IntFormat<BITS>;
    using GroupHeader = typename Format::GroupHeader;
    VecI32 sums[NUM_ROWS][NUM_PANELS][VECS_PER_PANEL] = {};
    const char* prefetch_address = prefetch.bytes();
    const int16_t* inputs = x.values + group * group_size;
    const int16_t* inputs_end = inputs + group_size;
    long byte_offset = sizeof(GroupHeader);
    do {
#pragma GCC unroll 4
        for (int panel = 0; panel < NUM_PANELS; panel++) {
            __builtin_prefetch(prefetch_address + panel * prefetch.stride);
#pragma GCC unroll 4
            for (int pair = 0; pair < Format::CODES_PER_WORD; pair++) {
                bool is_top_of_word = pair + 1 == Format::CODES_PER_WORD;  // the shift alone isolates that code
                VecI16 codes[VECS_PER_PANEL];
#pragma GCC unroll 4
                for (int v = 0; v < VECS_PER_PANEL; v++) {
                    VecU16 shifted = weights.in_panel<VecU16>(panel, byte_offset)[v] >> uint16_t(pair * BITS);
                    codes[v] = (VecI16)(is_top_of_word ? shifted : shifted & Format::CODE_MASK);
                }
#pragma GCC unroll 8
                for (int row = 0; row < NUM_ROWS; row++) {
                    int32_t two_inputs = load<int32_t>(inputs + row * x.num_columns + 2 * pair);
                    VecI16 broadcast_inputs = (VecI16)(two_inputs - VecI32{});
#pragma GCC unroll 4
                    for (int v = 0; v < VECS_PER_PANEL; v++) {
                        dot_accumulate(sums[row][panel][v], broadcast_inputs, codes[v]);
                    }
                }
            }
        }
        byte_offset += sizeof(VecU16[VECS_PER_PANEL]);
        prefetch_address += NUM_PANELS * prefetch.stride;
        inputs += 2 * Format::CODES_PER_WORD;
    } while (inputs < inputs_end);

#pragma GCC unroll 4
    for (int panel = 0; panel < NUM_PANELS; panel++) {
        VecF32 scales[VECS_PER_PANEL];
        VecF32 zeros[VECS_PER_PANEL];
        load_panel_row(weights.in_panel<GroupHeader>(panel)->scales, scales);
        load_panel_row(weights.in_panel<GroupHeader>(panel)->zeros, zeros);
#pragma GCC unroll 8
        for (int row = 0; row < NUM_ROWS; row++) {
#pragma GCC unroll 4
            for (int v = 0; v < VECS_PER_PANEL; v++) {
                auto [input_scale, input_sum] = x.starting_at(row).groups[group];
                float* total = out[row] + panel * PANEL_WIDTH + v * NUM_LANES;
                VecF32 centered = fma(zeros[v], broadcast(-input_sum), to_float(sums[row][panel][v]));
                store(total, fma(centered, scales[v] * input_scale, load(total)));
            }
        }
    }
}

// Adds one group's products to `out`: weight_scale * sum of code * input.
template <int NUM_ROWS, int NUM_PANELS>
INLINE void accumulate_group(Fp8Format, GroupedInputs<float> x, long group, long group_size, WeightGroup weights,
                             Prefetch prefetch, Rows out) {
    using GroupHeader = Fp8Format::GroupHeader;
    constexpr long PANEL_ROWS_PER_LINE = CACHE_LINE_BYTES / PANEL_WIDTH;
    Tile<NUM_ROWS, NUM_PANELS> tile;
    tile.accumulate({x.values + group * group_size, x.num_columns}, group_size, [&](long panel) {
        Prefetch per_row{prefetch.address, NUM_PANELS * prefetch.stride / PANEL_ROWS_PER_LINE};
        return PanelInput<Float8>{weights.in_panel<Float8>(panel, sizeof(GroupHeader)), per_row};
    });
#pragma GCC unroll 8
    for (int row = 0; row < NUM_ROWS; row++) {
#pragma GCC unroll 16
        for (int v = 0; v < NUM_PANELS * VECS_PER_PANEL; v++) {
            const GroupHeader* header = weights.in_panel<GroupHeader>(v / VECS_PER_PANEL);
            VecF32 scales = load(header->scales + v % VECS_PER_PANEL * NUM_LANES);
            float* total = out[row] + v * NUM_LANES;
            store(total, fma(tile.sums[row][v], scales, load(total)));
        }
    }
}

// Adds the products of a range of groups to `out`. `prefetch` advances one stride for each cache line that is read.
template <int NUM_ROWS, int NUM_PANELS, class Format>
NOINLINE void multiply_tile(GroupedInputs<typename Format::Input> x, const QuantizedWeight<Format>& matrix,
                            WeightGroup weights, long first_group, long end_group, Prefetch prefetch, Rows out) {
    const char* prefetch_address = prefetch.bytes();
    for (long group = first_group; group < end_group; group++) {
        // A header is one cache line.
        for (int panel = 0; panel < NUM_PANELS; panel++) {
            __builtin_prefetch(prefetch_address + panel * prefetch.stride);
        }
        Prefetch after_headers{prefetch_address + NUM_PANELS * prefetch.stride, prefetch.stride};
        accumulate_group<NUM_ROWS, NUM_PANELS>(Format{}, x, group, matrix.group_size, weights, after_headers, out);
        prefetch_address += NUM_PANELS * (weights.panel_stride / CACHE_LINE_BYTES) * prefetch.stride;
        weights.first_panel += PANELS_PER_BLOCK_N * weights.panel_stride;
    }
}

// A pass covers as many groups as stay in L1 while all the tiles read them. Each tile prefetches its share of the next
// pass, and a lone tile prefetches a fixed distance ahead.
template <class Format>
void multiply_block(GroupedInputs<typename Format::Input> x, long num_rows, const QuantizedWeight<Format>& matrix,
                    Rows out, long first_n) {
    constexpr long L1_BUDGET_BYTES = 16 << 10;
    constexpr long LONE_TILE_PREFETCH_BYTES = 8 << 10;
    for (long row = 0; row < num_rows; row++) {
        std::copy_n(bias_or_zeros(matrix.bias, first_n).data, BLOCK_N, out[row] + first_n);
    }
    long group_bytes = matrix.group_bytes();
    long num_tiles = ceil_div(num_rows, Format::MAX_ROWS);
    long prefetch_stride = ceil_div(CACHE_LINE_BYTES, num_tiles);
    long num_passes = ceil_div(x.num_groups * PANELS_PER_BLOCK_N * group_bytes, L1_BUDGET_BYTES);
    long groups_per_pass = ceil_div(x.num_groups, num_passes);
    auto block_data = reinterpret_cast<const char*>(matrix.group_header(first_n, 0));
    for (long first_group = 0; first_group < x.num_groups; first_group += groups_per_pass) {
        long end_group = std::min(first_group + groups_per_pass, x.num_groups);
        const char* pass_data = block_data + first_group * PANELS_PER_BLOCK_N * group_bytes;
        long pass_bytes = groups_per_pass * PANELS_PER_BLOCK_N * group_bytes;
        const char* prefetch_address = pass_data + (num_tiles == 1 ? LONE_TILE_PREFETCH_BYTES : pass_bytes);
        for_each_tile<Format::MAX_ROWS>(num_rows, [&](long row, auto tile_rows) {
            constexpr int NUM_PANELS = num_tile_panels(tile_rows, Format::MAX_ROWS);
            for (long panel = 0; panel < PANELS_PER_BLOCK_N; panel += NUM_PANELS) {
                WeightGroup weights{.first_panel = pass_data + panel * group_bytes, .panel_stride = group_bytes};
                Rows sums = out.starting_at(row, first_n + panel * PANEL_WIDTH);
                multiply_tile<tile_rows, NUM_PANELS>(x.starting_at(row), matrix, weights, first_group, end_group,
                                                     {prefetch_address, prefetch_stride}, sums);
                long num_lines_read = (end_group - first_group) * NUM_PANELS * (group_bytes / CACHE_LINE_BYTES);
                prefetch_address += num_lines_read * prefetch_stride;
            }
        });
    }
}
