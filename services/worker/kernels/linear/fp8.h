// Weight matrices in e4m3, with a scale for each group of columns. The codes are decoded in registers, and multiplied
// in fp32.
#pragma once

#include "linear/columns.h"

struct Fp8Weight {
    static constexpr long SCALE_BYTES = PANEL_WIDTH * sizeof(float);

    // [out_features / BLOCK_N][group][panel][scales | codes], so that a task reads one sequential stream.
    // A group's codes are an ordinary panel: [k][output].
    char* data;
    float* bias;  // [out_features], or null
    long out_features;
    long in_features;
    Columns columns;
    long group_size;

    long num_groups() const { return columns.count / group_size; }
    long row_bytes() const { return num_groups() * group_bytes() / PANEL_WIDTH; }

    // The size of one group of one panel.
    long group_bytes() const { return SCALE_BYTES + group_size * PANEL_WIDTH; }

    // One group of the panel that holds output `n`.
    char* group_data(long n, long group) const {
        long panel = n / PANEL_WIDTH;
        long group_row = panel / PANELS_PER_BLOCK_N * num_groups() + group;
        return data + (group_row * PANELS_PER_BLOCK_N + panel % PANELS_PER_BLOCK_N) * group_bytes();
    }

    Fp8Weight select(long matrix_index) const {
        char* first_group = group_data(matrix_index * out_features, 0);
        return {first_group, bias, out_features, in_features, columns.select(matrix_index), group_size};
    }
};

// The matrix's memory must be zeroed.
inline void pack_weight(ThreadPool& pool, const UnpackedWeight& source, const Fp8Weight& matrix) {
    pool.parallel_for(ceil_div(source.out_features, PANEL_WIDTH), [&](long panel) {
        for (long n = panel * PANEL_WIDTH; n < std::min(source.out_features, (panel + 1) * PANEL_WIDTH); n++) {
            long n_in_panel = n % PANEL_WIDTH;
            for (long group = 0; group < matrix.num_groups(); group++) {
                long source_group = n * matrix.num_groups() + group;
                char* packed = matrix.group_data(n, group);
                float scale = static_cast<const float*>(source.scales)[source_group];
                reinterpret_cast<float*>(packed)[n_in_panel] = scale * FP8_SCALE_CORRECTION;
                auto codes = static_cast<const char*>(source.data) + source_group * matrix.group_size;
                for (long k = 0; k < matrix.group_size; k++) {
                    packed[Fp8Weight::SCALE_BYTES + k * PANEL_WIDTH + n_in_panel] = codes[k];
                }
            }
        }
    });
}

inline void read_weight_row(const Fp8Weight& matrix, long n, float* out) {
    long n_in_panel = n % PANEL_WIDTH;
    for (long group = 0; group < matrix.num_groups(); group++) {
        const char* packed = matrix.group_data(n, group);
        float scale = reinterpret_cast<const float*>(packed)[n_in_panel];
        auto codes = reinterpret_cast<const Float8*>(packed + Fp8Weight::SCALE_BYTES);
        for (long k = 0; k < matrix.group_size; k++) {
            long input = matrix.columns.input_index(group * matrix.group_size + k);
            if (input >= 0) out[input] = load_panel_element(codes + k * PANEL_WIDTH, n_in_panel) * scale;
        }
    }
}

// The activations in the order of the matrix's columns.
inline Rows prepare_inputs(ThreadPool& pool, Rows x, const std::vector<RowBlock>& blocks, const Fp8Weight& stack) {
    long num_columns = stack.columns.count;
    if (!stack.columns.input_perm && num_columns == stack.in_features) return x;
    long num_rows = count_rows(blocks);
    Rows gathered{thread_scratch<Fp8Weight>(num_rows * num_columns), num_columns};
    parallel_for_rows(pool, num_rows, num_columns, [&](long row) {
        stack.columns.select(matrix_of_row(blocks, row)).gather(x[row], 0, num_columns, gathered[row]);
    });
    return gathered;
}

// Adds the products of a range of groups to `out`, for the panels from `n` on.
// `prefetch` advances one stride for each cache line that is read.
template <int NUM_ROWS, int NUM_PANELS>
NOINLINE void multiply_fp8_tile(Rows x, const Fp8Weight& matrix, long n, long first_group, long end_group,
                                Prefetch prefetch, Rows out) {
    constexpr long PANEL_ROWS_PER_LINE = CACHE_LINE_BYTES / PANEL_WIDTH;
    long group_size = matrix.group_size;
    long group_bytes = matrix.group_bytes();
    const char* first_panel = matrix.group_data(n, first_group);
    const char* prefetch_address = prefetch.bytes();
    for (long group = first_group; group < end_group; group++) {
        for (int panel = 0; panel < NUM_PANELS; panel++) {  // A panel's scales are one cache line.
            __builtin_prefetch(prefetch_address + panel * prefetch.stride);
        }
        Prefetch per_row{prefetch_address + NUM_PANELS * prefetch.stride,
                         NUM_PANELS * prefetch.stride / PANEL_ROWS_PER_LINE};
        Tile<NUM_ROWS, NUM_PANELS> tile;
        tile.accumulate(x.starting_at(0, group * group_size), group_size, [&](long panel) {
            const char* codes = first_panel + panel * group_bytes + Fp8Weight::SCALE_BYTES;
            return PanelInput<Float8>{reinterpret_cast<const Float8*>(codes), per_row};
        });
#pragma GCC unroll 8
        for (int row = 0; row < NUM_ROWS; row++) {
#pragma GCC unroll 16
            for (int v = 0; v < NUM_PANELS * VECS_PER_PANEL; v++) {
                const char* scales = first_panel + v / VECS_PER_PANEL * group_bytes;
                float* total = out[row] + v * NUM_LANES;
                store(total, fma(tile.sums[row][v], load(scales + v % VECS_PER_PANEL * sizeof(VecF32)), load(total)));
            }
        }
        prefetch_address += NUM_PANELS * (group_bytes / CACHE_LINE_BYTES) * prefetch.stride;
        first_panel += PANELS_PER_BLOCK_N * group_bytes;
    }
}

// A pass covers as many groups as stay in L1 while all the tiles read them. Each tile prefetches its share of the next
// pass, and a lone tile prefetches a fixed distance ahead.
inline void multiply_block(Rows x, long num_rows, const Fp8Weight& matrix, Rows out, long first_n) {
    constexpr long L1_BUDGET_BYTES = 16 << 10;
    constexpr long LONE_TILE_PREFETCH_BYTES = 8 << 10;
    for (long row = 0; row < num_rows; row++) {
        std::copy_n(bias_or_zeros(matrix.bias, first_n).data, BLOCK_N, out[row] + first_n);
    }
    long num_groups = matrix.num_groups();
    long group_bytes = matrix.group_bytes();
    long num_tiles = ceil_div(num_rows, MAX_TILE_ROWS);
    long prefetch_stride = ceil_div(CACHE_LINE_BYTES, num_tiles);
    long num_passes = ceil_div(num_groups * PANELS_PER_BLOCK_N * group_bytes, L1_BUDGET_BYTES);
    long groups_per_pass = ceil_div(num_groups, num_passes);
    long pass_bytes = groups_per_pass * PANELS_PER_BLOCK_N * group_bytes;
    for (long first_group = 0; first_group < num_groups; first_group += groups_per_pass) {
        long end_group = std::min(first_group + groups_per_pass, num_groups);
        long prefetch_distance = num_tiles == 1 ? LONE_TILE_PREFETCH_BYTES : pass_bytes;
        const char* prefetch_address = matrix.group_data(first_n, first_group) + prefetch_distance;
        for_each_tile(num_rows, [&](long row, auto tile_rows) {
            constexpr int NUM_PANELS = num_tile_panels(tile_rows);
            for (long n = first_n; n < first_n + BLOCK_N; n += NUM_PANELS * PANEL_WIDTH) {
                multiply_fp8_tile<tile_rows, NUM_PANELS>(x.starting_at(row), matrix, n, first_group, end_group,
                                                         {prefetch_address, prefetch_stride}, out.starting_at(row, n));
                long num_lines_read = (end_group - first_group) * NUM_PANELS * (group_bytes / CACHE_LINE_BYTES);
                prefetch_address += num_lines_read * prefetch_stride;
            }
        });
    }
}
