// Linear layers over packed weights, and the embedding lookup that reads the same packing.
#pragma once

#include "batch.h"
#include "pool.h"
#include "tile.h"

constexpr int PIECE_PANELS = 4;
constexpr int PIECE_COLUMNS = PIECE_PANELS * PANEL;  // packed matrices are padded to a multiple of this

template <class Weight>
struct Matrix {
    Weight* panels;  // [outputs / PANEL][inputs][PANEL]
    float* bias;     // [outputs], or null
    long outputs, inputs;
    Weight* at(long column, long depth) const { return panels + column * inputs + depth * PANEL; }
};

// Fills a zeroed matrix from row-major weights of `outputs` rows.
template <class Weight>
void pack(Pool& pool, const void* rows, long outputs, const Matrix<Weight>& matrix) {
    pool.run(ceil_div(outputs, PANEL), [&](long panel) {
        for (long column = 0; column < std::min<long>(PANEL, outputs - panel * PANEL); column++) {
            auto from = static_cast<const Weight*>(rows) + (panel * PANEL + column) * matrix.inputs;
            Weight* to = matrix.at(panel * PANEL, 0) + place_in_row<Weight>(column);
            for (long k = 0; k < matrix.inputs; k++) to[k * PANEL] = from[k];
        }
    });
}

// Continues the sums in `out` over `depth` inputs from `start` on.
template <int ROWS, int PANELS, class Weight>
__attribute__((noinline)) void multiply_tile(Rows x, const Matrix<Weight>& matrix, Rows out, long column, long start,
                                             long depth, Ahead ahead) {
    Tile<ROWS, PANELS> tile;
    if (start) tile.read(out.from(0, column));
    else if (matrix.bias) tile.read({matrix.bias + column, 0});
    tile.accumulate(x.from(0, start), matrix.at(column, start), depth, ahead, matrix.inputs * PANEL);
    tile.write(out.from(0, column));
}

// Few rows are bound by memory: read the weights once, several panels at a time where registers allow.
template <class Weight>
void stream_piece(Rows x, long rows, const Matrix<Weight>& matrix, Rows out, long first) {
    constexpr long LEAD = 32;  // panel rows between a prefetch and its use
    with_rows(rows, [&](auto height) {
        constexpr int PANELS = height * 4 <= TILE_ROWS ? 4 : height * 2 <= TILE_ROWS ? 2 : 1;
        for (long column = first; column < first + PIECE_COLUMNS; column += PANELS * PANEL) {
            Ahead ahead{matrix.at(column, LEAD * 4 / PANELS), PANEL * sizeof(Weight)};
            multiply_tile<height, PANELS>(x, matrix, out, column, 0, matrix.inputs, ahead);
        }
    });
}

// Many rows are bound by arithmetic: a stretch of one panel stays in L1 for all the tiles, each of which fetches
// its part of the next stretch.
template <class Weight>
void block_piece(Rows x, long rows, const Matrix<Weight>& matrix, Rows out, long first) {
    constexpr long STRETCH_BYTES = 20 << 10, ROW_BYTES = PANEL * sizeof(Weight);
    long stretch = ceil_div(matrix.inputs, ceil_div(matrix.inputs * ROW_BYTES, STRETCH_BYTES));
    long step = ceil_div(ROW_BYTES, ceil_div(rows, TILE_ROWS)), end = first + PIECE_COLUMNS;
    for (long start = 0; start < matrix.inputs; start += stretch) {
        long depth = std::min(stretch, matrix.inputs - start);
        for (long column = first; column < end; column += PANEL) {
            auto next = reinterpret_cast<const char*>(column + PANEL < end            ? matrix.at(column + PANEL, start)
                                                      : start + depth < matrix.inputs ? matrix.at(first, start + depth)
                                                                                      : matrix.at(end, 0));
            for_each_tile(rows, [&](long row, auto height) {
                multiply_tile<height, 1>(x.from(row), matrix, out.from(row), column, start, depth, {next, step});
                next += step * depth;
            });
        }
    }
}

// out[rows][outputs] = x[rows][inputs] * matrix^T + bias
template <class Weight>
void linear(Pool& pool, Rows x, long rows, const Matrix<Weight>& matrix, Rows out) {
    constexpr long BAND_ROWS = 96;  // a stretch of this many rows of x stays in L2
    long band = ceil_div(ceil_div(rows, ceil_div(rows, BAND_ROWS)), TILE_ROWS) * TILE_ROWS;
    long across = matrix.outputs / PIECE_COLUMNS;
    pool.run(ceil_div(rows, band) * across, [&](long piece) {
        long row = piece / across * band, height = std::min(band, rows - row);
        auto multiply = height <= TILE_ROWS ? stream_piece<Weight> : block_piece<Weight>;
        multiply(x.from(row), height, matrix, out.from(row), piece % across * PIECE_COLUMNS);
    });
}

// The matrix holds the tokens from `first` up to `end`. Other tokens, which other ranks hold, give zeros.
template <class Weight>
void embed(Pool& pool, const Batch& batch, const Matrix<Weight>& matrix, long first, long end, Rows out) {
    pool.run(batch.rows, [&](long row) {
        long token = batch.token(row), index = token - first, lane = index % PANEL;
        if (token < first || token >= end) return void(std::fill_n(out[row], matrix.inputs, 0.0f));
        for (long k = 0; k < matrix.inputs; k++) {
            Vec columns[PANEL_VECS];
            widen(matrix.at(index - lane, k), columns);
            out[row][k] = columns[lane / WIDTH][lane % WIDTH];
        }
    });
}
