// The register tile: the GEMM micro-kernel under both the linear layers and attention.
//
// Each output is one chain of multiply-adds in the order of k, whatever the tile's shape. That is why a row has the
// same bits alone and in any batch.
#pragma once

#include <bit>
#include <utility>

#include "runtime/memory.h"
#include "simd/dtypes.h"

constexpr int MAX_TILE_PANELS = 4;

// Memory to prefetch while a tile computes: `address + k * stride` at each k.
struct Prefetch {
    const void* address;
    long stride;  // in bytes

    const char* bytes() const { return static_cast<const char*>(address); }
};

// One panel of a product's right-hand side, and what to prefetch while that panel is read.
template <class Element>
struct PanelInput {
    const Element* data;  // [k][PANEL_WIDTH]
    Prefetch prefetch;
};

// [NUM_ROWS][NUM_PANELS * PANEL_WIDTH] accumulators, which stay in registers.
template <int NUM_ROWS, int NUM_PANELS = 1>
struct Tile {
    static constexpr int VECS_PER_ROW = NUM_PANELS * VECS_PER_PANEL;

    VecF32 sums[NUM_ROWS][VECS_PER_ROW] = {};

    INLINE void load_from(Rows from) {
        for (int row = 0; row < NUM_ROWS; row++) {
            for (int v = 0; v < VECS_PER_ROW; v++) {
                sums[row][v] = load(from[row] + v * NUM_LANES);
            }
        }
    }

    INLINE void store_to(Rows to) const {
        for (int row = 0; row < NUM_ROWS; row++) {
            for (int v = 0; v < VECS_PER_ROW; v++) {
                store(to[row] + v * NUM_LANES, sums[row][v]);
            }
        }
    }

    // sums += x[NUM_ROWS][size_k] * panels[NUM_PANELS][size_k][PANEL_WIDTH]. `get_panel(panel)` gives a PanelInput.
    INLINE void accumulate(Rows x, long size_k, const auto& get_panel) {
#pragma GCC unroll 2
        for (long k = 0; k < size_k; k++) {
#pragma GCC unroll 4
            for (int panel = 0; panel < NUM_PANELS; panel++) {
                auto [data, prefetch] = get_panel(panel);
                VecF32 columns[VECS_PER_PANEL];
                load_panel_row(data + k * PANEL_WIDTH, columns);
                __builtin_prefetch(prefetch.bytes() + k * prefetch.stride);
#pragma GCC unroll 6
                for (int row = 0; row < NUM_ROWS; row++) {
                    VecF32 input = broadcast(x[row][k]);
                    for (int v = 0; v < VECS_PER_PANEL; v++) {
                        VecF32& sum = sums[row][panel * VECS_PER_PANEL + v];
                        sum = fma(input, columns[v], sum);
                    }
                }
            }
        }
    }
};

// The number of panels for which a tile of `num_rows` rows has registers.
constexpr int num_tile_panels(int num_rows, int max_tile_rows = MAX_TILE_ROWS) {
    unsigned num_fitting = max_tile_rows * FULL_TILE_PANELS / num_rows;
    return std::min<int>(MAX_TILE_PANELS, std::bit_floor(num_fitting));
}

// Calls `body` with `num_rows`, which is from 1 to MAX_ROWS, as a compile-time constant.
template <int MAX_ROWS = MAX_TILE_ROWS, class Body>
INLINE void dispatch_tile_rows(long num_rows, const Body& body) {
    if (num_rows == MAX_ROWS) return body(std::integral_constant<int, MAX_ROWS>{});
    if constexpr (MAX_ROWS > 1) dispatch_tile_rows<MAX_ROWS - 1>(num_rows, body);
}

// Calls `body(first_row, tile_rows)` for tiles of nearly equal height: 8 rows are 4 + 4, since 6 + 2 is slower.
// `tile_rows` is a compile-time constant.
template <int MAX_ROWS = MAX_TILE_ROWS, class Body>
INLINE void for_each_tile(long num_rows, const Body& body) {
    long first_row = 0;
    for (long num_tiles_left = ceil_div(num_rows, MAX_ROWS); num_tiles_left != 0; num_tiles_left--) {
        long height = ceil_div(num_rows - first_row, num_tiles_left);
        dispatch_tile_rows<MAX_ROWS>(height, [&](auto tile_rows) { body(first_row, tile_rows); });
        first_row += height;
    }
}
