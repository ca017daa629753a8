// Weight matrices in fp32, packed in panels.
#pragma once

#include "linear/matrix.h"

constexpr long FP32_PANEL_ROW_BYTES = PANEL_WIDTH * sizeof(float);

struct Fp32Weight {
    float* panels;  // [out_features / PANEL_WIDTH][in_features][PANEL_WIDTH]
    float* bias;    // [out_features], or null
    long out_features;
    long in_features;

    long row_bytes() const { return in_features * sizeof(float); }

    // Row `k` of the panel whose first output is `n`.
    float* panel_row(long n, long k) const { return panels + n * in_features + k * PANEL_WIDTH; }

    Fp32Weight select(long matrix_index) const {
        return {panel_row(matrix_index * out_features, 0), bias, out_features, in_features};
    }
};

// The matrix's memory must be zeroed.
inline void pack_weight(ThreadPool& pool, const UnpackedWeight& source, const Fp32Weight& matrix) {
    pool.parallel_for(ceil_div(source.out_features, PANEL_WIDTH), [&](long panel) {
        long first_n = panel * PANEL_WIDTH;
        for (long n = first_n; n < std::min(source.out_features, first_n + PANEL_WIDTH); n++) {
            auto row = static_cast<const float*>(source.data) + n * matrix.in_features;
            for (long k = 0; k < matrix.in_features; k++) {
                matrix.panel_row(first_n, k)[n - first_n] = row[k];
            }
        }
    });
}

inline void read_weight_row(const Fp32Weight& matrix, long n, float* out) {
    long n_in_panel = n % PANEL_WIDTH;
    for (long k = 0; k < matrix.in_features; k++) {
        out[k] = matrix.panel_row(n - n_in_panel, k)[n_in_panel];
    }
}

inline Rows prepare_inputs(ThreadPool&, Rows x, const std::vector<RowBlock>&, const Fp32Weight&) {
    return x;
}

// Sums over `size_k` inputs from `first_k` on, starting from the bias or, past the first input, from the sums in `out`.
template <int NUM_ROWS, int NUM_PANELS>
NOINLINE void multiply_tile(Rows x, const Fp32Weight& matrix, Rows out, long n, long first_k, long size_k,
                            Prefetch prefetch) {
    Tile<NUM_ROWS, NUM_PANELS> tile;
    tile.load_from(first_k != 0 ? out.starting_at(0, n) : bias_or_zeros(matrix.bias, n));
    tile.accumulate(x.starting_at(0, first_k), size_k, [&](long panel) {
        long offset = panel * PANEL_WIDTH * matrix.in_features;
        auto prefetch_address = static_cast<const float*>(prefetch.address) + offset;
        return PanelInput<float>{matrix.panel_row(n, first_k) + offset, {prefetch_address, prefetch.stride}};
    });
    tile.store_to(out.starting_at(0, n));
}

// Few rows, as in decode, are bound by memory. The weights are read once, several panels at a time where the registers
// allow. Each panel prefetches further along itself, and near its end the start of its successor in the next tile.
inline void multiply_few_rows(Rows x, long num_rows, const Fp32Weight& matrix, Rows out, long first_n) {
    constexpr long NUM_PREFETCHED_ROWS = 128;  // over all of a tile's panels; half as many cost up to a fifth in speed
    dispatch_tile_rows(num_rows, [&](auto tile_rows) {
        constexpr int NUM_PANELS = num_tile_panels(tile_rows);
        constexpr int TILE_N = NUM_PANELS * PANEL_WIDTH;
        long prefetch_distance = std::min(NUM_PREFETCHED_ROWS / NUM_PANELS, matrix.in_features);
        long tail_k = matrix.in_features - prefetch_distance;
        for (long n = first_n; n < first_n + BLOCK_N; n += TILE_N) {
            Prefetch same_panels{matrix.panel_row(n, prefetch_distance), FP32_PANEL_ROW_BYTES};
            multiply_tile<tile_rows, NUM_PANELS>(x, matrix, out, n, 0, tail_k, same_panels);
            Prefetch next_panels{matrix.panel_row(n + TILE_N, 0), FP32_PANEL_ROW_BYTES};
            multiply_tile<tile_rows, NUM_PANELS>(x, matrix, out, n, tail_k, prefetch_distance, next_panels);
        }
    });
}

// Many rows, as in prefill, are bound by arithmetic. `block_k` rows of a tile's panels stay in L2 while all the tiles
// pass, and each tile prefetches its share of the weights that come next.
inline void multiply_many_rows(Rows x, long num_rows, const Fp32Weight& matrix, Rows out, long first_n) {
    constexpr long L2_BUDGET_BYTES = 96 << 10;  // Blocks that fit L1 are slower, since each reloads the sums.
    constexpr long TILE_N = FULL_TILE_PANELS * PANEL_WIDTH;
    long num_k_blocks = ceil_div(matrix.in_features * FP32_PANEL_ROW_BYTES * FULL_TILE_PANELS, L2_BUDGET_BYTES);
    long block_k = ceil_div(matrix.in_features, num_k_blocks);
    long prefetch_stride = ceil_div(FP32_PANEL_ROW_BYTES, ceil_div(num_rows, MAX_TILE_ROWS));
    long end_n = first_n + BLOCK_N;
    for (long k = 0; k < matrix.in_features; k += block_k) {
        long size_k = std::min(block_k, matrix.in_features - k);
        for (long n = first_n; n < end_n; n += TILE_N) {
            const float* next_weights;
            if (n + TILE_N < end_n) {
                next_weights = matrix.panel_row(n + TILE_N, k);
            } else if (k + size_k < matrix.in_features) {
                next_weights = matrix.panel_row(first_n, k + size_k);
            } else {
                next_weights = matrix.panel_row(end_n, 0);
            }
            auto prefetch_address = reinterpret_cast<const char*>(next_weights);
            for_each_tile(num_rows, [&](long row, auto tile_rows) {
                Prefetch prefetch{prefetch_address, prefetch_stride};
                multiply_tile<tile_rows, FULL_TILE_PANELS>(x.starting_at(row), matrix, out.starting_at(row), n, k,
                                                           size_k, prefetch);
                prefetch_address += prefetch_stride * size_k;
            });
        }
    }
}

inline void multiply_block(Rows x, long num_rows, const Fp32Weight& matrix, Rows out, long first_n) {
    auto multiply = num_rows <= MAX_TILE_ROWS ? multiply_few_rows : multiply_many_rows;
    multiply(x, num_rows, matrix, out, first_n);
}
