// The register tile under both the linear layers and attention.
//
// Each output is one chain of multiply-adds in the order of the depth, whatever the tile's shape. That is why a
// row has the same bits alone and in any batch.
#pragma once

#include <bit>
#include <utility>
#include <vector>

#include "types.h"

// A row-major matrix of floats.
struct Rows {
    float* data;
    long stride;
    float* operator[](long row) const { return data + row * stride; }
    Rows from(long row, long column = 0) const { return {(*this)[row] + column, stride}; }
};

// Memory of the calling thread's own, which the next call with the same `Use` takes over.
template <class Use, class T = float>
T* scratch(size_t count) {
    thread_local std::vector<T> memory;
    if (memory.size() < count + 64) memory.resize(count + 64);
    return memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64 / sizeof(T);
}

// Memory to fetch while a tile computes: `step` bytes further for each step of depth.
struct Ahead {
    const void* address;
    long step;
};

template <int ROWS, int PANELS = 1>
struct Tile {
    Vec sums[ROWS][PANELS * PANEL_VECS] = {};

    INLINE void read(Rows from) {
        for (int row = 0; row < ROWS; row++)
            for (int v = 0; v < PANELS * PANEL_VECS; v++) sums[row][v] = load(from[row] + v * WIDTH);
    }

    INLINE void write(Rows to) const {
        for (int row = 0; row < ROWS; row++)
            for (int v = 0; v < PANELS * PANEL_VECS; v++) store(to[row] + v * WIDTH, sums[row][v]);
    }

    // sums += x[ROWS][depth] * weights[PANELS][depth][PANEL]. `panel_of` gives each one's weights and `Ahead`.
    INLINE void accumulate(Rows x, long depth, const auto& panel_of) {
#pragma GCC unroll 2
        for (long k = 0; k < depth; k++) {
#pragma GCC unroll 4
            for (int panel = 0; panel < PANELS; panel++) {
                auto [weights, ahead] = panel_of(panel);
                Vec columns[PANEL_VECS];
                widen(weights + k * PANEL, columns);
                __builtin_prefetch(static_cast<const char*>(ahead.address) + k * ahead.step);
#pragma GCC unroll 6
                for (int row = 0; row < ROWS; row++) {
                    Vec factor = splat(x[row][k]);
                    for (int v = 0; v < PANEL_VECS; v++) {
                        Vec& sum = sums[row][panel * PANEL_VECS + v];
                        sum = fma(factor, columns[v], sum);
                    }
                }
            }
        }
    }
};

// How many panels a tile of that many rows has registers for.
constexpr int MOST_PANELS = 4;
constexpr int panels_beside(int rows, int tile_rows = TILE_ROWS) {
    return std::min<int>(MOST_PANELS, std::bit_floor(unsigned(tile_rows * TILE_PANELS / rows)));
}

// Calls `work` with `rows`, from 1 to TILE_ROWS, as a compile-time constant.
template <int MOST = TILE_ROWS, class Work>
INLINE void with_rows(long rows, const Work& work) {
    if (rows == MOST) return work(std::integral_constant<int, MOST>{});
    if constexpr (MOST > 1) with_rows<MOST - 1>(rows, work);
}

// Calls `work(first row, rows)` for tiles of nearly equal height: 8 rows are 4 + 4, since 6 + 2 is slower.
template <int MOST = TILE_ROWS, class Work>
INLINE void for_each_tile(long rows, const Work& work) {
    for (long first = 0, tiles = ceil_div(rows, MOST); tiles; tiles--) {
        long height = ceil_div(rows - first, tiles);
        with_rows<MOST>(height, [&](auto constant) { work(first, constant); });
        first += height;
    }
}
