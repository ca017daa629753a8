// The product of activations and an Int12Weight.
//
// The activations are rounded to 14 bits, group by group. A group's products are then summed exactly, in any order, and
// the groups are added as floats, in the order of k. So a row has the same bits in a tile of any shape.
#pragma once

#include "linear/int12.h"
#include "linear/totals.h"
#include "simd/prefetch.h"

constexpr int MAX_INT14_CODE = 8191;
static_assert(Int12Weight::GROUP_SIZE * Int12Weight::MAX_CODE * MAX_INT14_CODE <= INT32_MAX);

// The groups come first, so that the tiles of one group read one sequential stream.
struct Int14Inputs {
    int16_t* codes;  // [group][row][GROUP_SIZE]
    float* scales;   // [group][row]
    long num_rows;

    Int14Inputs starting_at(long row, long group = 0) const {
        long index = group * num_rows + row;
        return {codes + index * Int12Weight::GROUP_SIZE, scales + index, num_rows};
    }

    InEveryLane pair(long row, long k) const { return {codes + row * Int12Weight::GROUP_SIZE + k}; }
};

inline Int14Inputs prepare_inputs(ThreadPool& pool, Rows x, const std::vector<RowBlock>& blocks,
                                  const Int12Weight& stack) {
    constexpr long GROUP_SIZE = Int12Weight::GROUP_SIZE;
    long num_rows = count_rows(blocks);
    Int14Inputs inputs{
        .codes = thread_scratch<Int14Inputs, int16_t>(stack.num_groups() * num_rows * GROUP_SIZE),
        .scales = thread_scratch<Int14Inputs, float>(stack.num_groups() * num_rows),
        .num_rows = num_rows,
    };
    parallel_for_rows(pool, num_rows, stack.in_features, [&](long row) {
        for (long group = 0; group < stack.num_groups(); group++) {
            const float* values = x[row] + group * GROUP_SIZE;
            long num_values = stack.in_features - group * GROUP_SIZE;
            float padded[GROUP_SIZE];
            if (num_values < stack.group_size(group)) {
                std::fill(std::copy_n(values, num_values, padded), std::end(padded), 0.0f);
                values = padded;
            }
            Int14Inputs to = inputs.starting_at(row, group);
            *to.scales = round_group(values, stack.group_size(group), MAX_INT14_CODE, to.codes).scale;
        }
    });
    return inputs;
}

// One group of neighbouring panels.
struct Int12Group {
    const char* first_panel;
    long panel_bytes;
    long size;  // in columns

    const float* scales(long panel) const { return reinterpret_cast<const float*>(first_panel + panel * panel_bytes); }
    const Quad* quads(long panel) const { return reinterpret_cast<const Quad*>(scales(panel) + PANEL_WIDTH); }
};

// The integer sums of one group, which stay in registers.
template <int NUM_ROWS, int NUM_PANELS>
struct Int12Tile {
    VecI32 sums[NUM_ROWS][NUM_PANELS][VECS_PER_PANEL] = {};

    // `totals` is [row][BLOCK_N].
    INLINE void add_to(float* totals, Int14Inputs x, const Int12Group& weights) const {
#pragma GCC unroll 4
        for (int panel = 0; panel < NUM_PANELS; panel++) {
#pragma GCC unroll 4
            for (int v = 0; v < VECS_PER_PANEL; v++) {
                VecF32 weight_scales = load(weights.scales(panel) + v * NUM_LANES);
#pragma GCC unroll 8
                for (int row = 0; row < NUM_ROWS; row++) {
                    float* total = totals + row * BLOCK_N + panel * PANEL_WIDTH + v * NUM_LANES;
                    store(total, fma(to_float(sums[row][panel][v]), weight_scales * x.scales[row], load(total)));
                }
            }
        }
    }
};

// Multiplies the packed codes, and also writes them to `unpacked` for the other tiles.
// `prefetch` covers the first panel, and advances with each quad.
template <int NUM_ROWS>
NOINLINE void multiply_packed_tile(Int14Inputs x, const Int12Group& group, Prefetch prefetch, UnpackedGroup* unpacked,
                                   float* totals) {
    constexpr int NUM_PANELS = FULL_TILE_PANELS;
    constexpr long NUM_PREFETCHES = ceil_div(sizeof(Quad), 2 * CACHE_LINE_BYTES);  // two or more tiles share the work
    const Int12Group weights = group;
    Int12Tile<NUM_ROWS, NUM_PANELS> tile;
    for (long quad = 0; quad < weights.size / Quad::NUM_COLUMNS; quad++) {
#pragma GCC unroll 4
        for (int panel = 0; panel < NUM_PANELS; panel++) {
            const char* upcoming = prefetch.bytes() + quad * prefetch.stride + panel * weights.panel_bytes;
#pragma GCC unroll 4
            for (int line = 0; line < NUM_PREFETCHES; line++) {
                prefetch_to_l2(upcoming + line * CACHE_LINE_BYTES);
            }
            VecI16 codes[4];
            weights.quads(panel)[quad].unpack(codes);
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                unpacked[panel].vecs[4 * quad + i] = codes[i];
                long k = quad * Quad::NUM_COLUMNS + i / VECS_PER_PANEL * 2;
#pragma GCC unroll 8
                for (int row = 0; row < NUM_ROWS; row++) {
                    dot_accumulate(tile.sums[row][panel][i % VECS_PER_PANEL], VecI16(x.pair(row, k)), codes[i]);
                }
            }
        }
    }
    tile.add_to(totals, x, weights);
}

// `prefetch` covers the first panel, and advances with each pair of columns.
template <int NUM_ROWS>
NOINLINE void multiply_unpacked_tile(Int14Inputs x, const Int12Group& group, Prefetch prefetch,
                                     const UnpackedGroup* unpacked, float* totals) {
    constexpr int NUM_PANELS = FULL_TILE_PANELS;
    const Int12Group weights = group;
    Int12Tile<NUM_ROWS, NUM_PANELS> tile;
    const char* upcoming = prefetch.bytes();
    for (long first_k = 0; first_k < weights.size; first_k += 4) {
#pragma GCC unroll 4
        for (int panel = 0; panel < NUM_PANELS; panel++) {
            prefetch_to_l2(upcoming + panel * weights.panel_bytes);
        }
        upcoming += 2 * prefetch.stride;
        __builtin_prefetch(x.starting_at(NUM_ROWS).codes + first_k * MAX_TILE_ROWS);  // the next tile's inputs
#pragma GCC unroll 2
        for (long step = 0; step < 4; step += 2) {
            long k = first_k + step;
            VecI16 codes[NUM_PANELS * VECS_PER_PANEL];
#pragma GCC unroll 16
            for (int v = 0; v < NUM_PANELS * VECS_PER_PANEL; v++) {
                codes[v] = unpacked[v / VECS_PER_PANEL].vecs[k / 2 * VECS_PER_PANEL + v % VECS_PER_PANEL];
            }
#pragma GCC unroll 8
            for (int row = 0; row < NUM_ROWS; row++) {
                VecI16 inputs = x.pair(row, k);
#pragma GCC unroll 16
                for (int v = 0; v < NUM_PANELS * VECS_PER_PANEL; v++) {
                    dot_accumulate(tile.sums[row][v / VECS_PER_PANEL][v % VECS_PER_PANEL], inputs, codes[v]);
                }
            }
        }
    }
    tile.add_to(totals, x, weights);
}

// Few rows, as in decode, are bound by memory, which is fastest as one sequential stream. So this reads one panel after
// the other, and unpacks the codes in registers.
template <int NUM_ROWS>
NOINLINE void multiply_few_rows(Int14Inputs x, const Int12Weight& matrix, long n, float* totals) {
    const StreamPrefetch prefetch = NUM_ROWS == 1 ? INT12_ROW_PREFETCH : THROUGH_L2;
    const char* packed = matrix.group_data(n, 0);
    for (long group = 0; group < matrix.num_groups(); group++, packed += Int12Weight::GROUP_BYTES) {
        Int12Group weights{packed, matrix.panel_bytes(), matrix.group_size(group)};
        Int14Inputs inputs = x.starting_at(0, group);
        prefetch(packed, Int12Weight::SCALE_BYTES);
        Int12Tile<NUM_ROWS, 1> tile;
        for (long quad = 0; quad < weights.size / Quad::NUM_COLUMNS; quad++) {
            prefetch(weights.quads(0) + quad, sizeof(Quad));
            VecI16 codes[4];
            weights.quads(0)[quad].unpack(codes);
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                long k = quad * Quad::NUM_COLUMNS + i / VECS_PER_PANEL * 2;
#pragma GCC unroll 8
                for (int row = 0; row < NUM_ROWS; row++) {
                    dot_accumulate(tile.sums[row][0][i % VECS_PER_PANEL], inputs.pair(row, k), codes[i]);
                }
            }
        }
        tile.add_to(totals, inputs, weights);
    }
}

// Many rows, as in prefill, are bound by arithmetic. The first tile unpacks a group into L1, where the other tiles read
// it. Each tile prefetches its share of the next group.
inline void multiply_many_rows(Int14Inputs x, long num_rows, const Int12Weight& matrix, long first_n, float* totals) {
    constexpr int FIRST_TILE_ROWS = MAX_PACKED_TILE_ROWS;
    constexpr long PAIRS_PER_QUAD = Quad::NUM_COLUMNS / 2;
    long num_tiles = 1 + ceil_div(num_rows - FIRST_TILE_ROWS, MAX_TILE_ROWS);
    UnpackedGroup unpacked[FULL_TILE_PANELS];
    for (long group = 0; group < matrix.num_groups(); group++) {
        long num_pairs = matrix.group_size(group) / 2;
        long bytes_per_pair = ceil_div(Int12Weight::GROUP_BYTES, num_tiles * num_pairs);
        for (long n = first_n; n < first_n + BLOCK_N; n += FULL_TILE_PANELS * PANEL_WIDTH) {
            Int12Group weights{matrix.group_data(n, group), matrix.panel_bytes(), matrix.group_size(group)};
            bool is_last_group = group + 1 == matrix.num_groups();
            const char* upcoming = is_last_group ? matrix.group_data(n + BLOCK_N, 0) : matrix.group_data(n, group + 1);
            float* tile_totals = totals + (n - first_n);
            multiply_packed_tile<FIRST_TILE_ROWS>(x.starting_at(0, group), weights,
                                                  {upcoming, bytes_per_pair * PAIRS_PER_QUAD}, unpacked, tile_totals);
            for_each_tile(num_rows - FIRST_TILE_ROWS, [&](long later_row, auto tile_rows) {
                long row = FIRST_TILE_ROWS + later_row;
                upcoming += bytes_per_pair * num_pairs;
                multiply_unpacked_tile<tile_rows>(x.starting_at(row, group), weights, {upcoming, bytes_per_pair},
                                                  unpacked, tile_totals + row * BLOCK_N);
            });
        }
    }
}

inline void multiply_panel(Int14Inputs x, long num_rows, const Int12Weight& matrix, Rows out, long n) {
    Totals totals(num_rows, PANEL_WIDTH);
    for_each_tile<MAX_PACKED_TILE_ROWS>(num_rows, [&](long row, auto tile_rows) {
        multiply_few_rows<tile_rows>(x.starting_at(row), matrix, n, totals[row]);
    });
    totals.write(out, matrix.bias, n);
}

inline void multiply_block(Int14Inputs x, long num_rows, const Int12Weight& matrix, Rows out, long first_n) {
    if (num_rows <= MAX_PACKED_TILE_ROWS) {
        for (long n = first_n; n < first_n + BLOCK_N; n += PANEL_WIDTH) {
            multiply_panel(x, num_rows, matrix, out, n);
        }
        return;
    }
    Totals totals(num_rows, BLOCK_N);
    multiply_many_rows(x, num_rows, matrix, first_n, totals[0]);
    totals.write(out, matrix.bias, first_n);
}
