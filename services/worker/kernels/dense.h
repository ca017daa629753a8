// Matrices of floats, packed in panels.
#pragma once

#include "matrix.h"

template <class Weight>
struct Dense {
    Weight* panels;  // [outputs / PANEL][inputs][PANEL]
    float* bias;     // [outputs], or null
    long outputs, inputs;

    Weight* at(long column, long depth) const { return panels + column * inputs + depth * PANEL; }
    Dense operator[](long choice) const { return {at(choice * outputs, 0), bias, outputs, inputs}; }
};

// Turns some row-major weights into rows of a panel.
template <class Weight>
void transpose(const Weight* from, long stride, long columns, long depth, Weight* to) {
    for (long column = 0; column < std::min<long>(PANEL, columns); column++)
        for (long k = 0; k < depth; k++) to[k * PANEL + place_in_row<Weight>(column)] = from[column * stride + k];
}

// Fills a zeroed matrix.
template <class Weight>
void pack(Pool& pool, const Source& source, const Dense<Weight>& matrix) {
    pool.run(ceil_div(source.outputs, PANEL), [&](long panel) {
        long column = panel * PANEL, inputs = matrix.inputs;
        auto from = static_cast<const Weight*>(source.weights) + column * inputs;
        transpose(from, inputs, source.outputs - column, inputs, matrix.at(column, 0));
    });
}

template <class Weight>
void read_weights(const Dense<Weight>& matrix, long output, float* out) {
    for (long lane = output % PANEL, k = 0; k < matrix.inputs; k++)
        out[k] = widen_one(matrix.at(output - lane, k), lane);
}

template <class Weight>
Rows prepare(Pool&, Rows x, const std::vector<Band>&, const Dense<Weight>&) { return x; }

// Continues the sums in `out` over `depth` inputs from `start` on.
template <int ROWS, int PANELS, class Weight>
__attribute__((noinline)) void multiply_tile(Rows x, const Dense<Weight>& matrix, Rows out, long column, long start,
                                             long depth, Ahead ahead) {
    Tile<ROWS, PANELS> tile;
    tile.read(start ? out.from(0, column) : bias_rows(matrix.bias, column));
    tile.accumulate(x.from(0, start), depth, [&](long panel) {
        long offset = panel * PANEL * matrix.inputs;
        auto wanted = static_cast<const Weight*>(ahead.address) + offset;
        return std::pair(matrix.at(column, start) + offset, Ahead{wanted, ahead.step});
    });
    tile.write(out.from(0, column));
}

// Few rows are bound by memory: read the weights once, several panels at a time where registers allow. From the turn
// on, each panel fetches the start of the one that follows in its place.
template <class Weight>
void stream_piece(Rows x, long rows, const Dense<Weight>& matrix, Rows out, long first) {
    constexpr long IN_FLIGHT = 128, STEP = PANEL * sizeof(Weight);  // panel rows. Half as many cost up to a fifth.
    with_rows(rows, [&](auto height) {
        constexpr int PANELS = panels_beside(height), ACROSS = PANELS * PANEL;
        long lead = std::min(IN_FLIGHT / PANELS, matrix.inputs), turn = matrix.inputs - lead;
        for (long column = first; column < first + PIECE_COLUMNS; column += ACROSS) {
            multiply_tile<height, PANELS>(x, matrix, out, column, 0, turn, {matrix.at(column, lead), STEP});
            multiply_tile<height, PANELS>(x, matrix, out, column, turn, lead, {matrix.at(column + ACROSS, 0), STEP});
        }
    });
}

// Many rows are bound by arithmetic: a stretch of a tile's panels stays in L1 for all the tiles, each of which fetches
// its part of the next stretch.
template <class Weight>
void block_piece(Rows x, long rows, const Dense<Weight>& matrix, Rows out, long first) {
    constexpr long STRETCH_BYTES = 20 << 10, ROW_BYTES = PANEL * sizeof(Weight), ACROSS = TILE_PANELS * PANEL;
    long stretch = ceil_div(matrix.inputs, ceil_div(matrix.inputs * ROW_BYTES * TILE_PANELS, STRETCH_BYTES));
    long step = ceil_div(ROW_BYTES, ceil_div(rows, TILE_ROWS)), end = first + PIECE_COLUMNS;
    for (long start = 0; start < matrix.inputs; start += stretch) {
        long depth = std::min(stretch, matrix.inputs - start);
        for (long column = first; column < end; column += ACROSS) {
            auto following = column + ACROSS < end           ? matrix.at(column + ACROSS, start)
                             : start + depth < matrix.inputs ? matrix.at(first, start + depth)
                                                             : matrix.at(end, 0);
            auto next = reinterpret_cast<const char*>(following);
            for_each_tile(rows, [&](long row, auto height) {
                Ahead ahead{next, step};
                multiply_tile<height, TILE_PANELS>(x.from(row), matrix, out.from(row), column, start, depth, ahead);
                next += step * depth;
            });
        }
    }
}

template <class Weight>
void multiply_piece(Rows x, long rows, const Dense<Weight>& matrix, Rows out, long first) {
    (rows <= TILE_ROWS ? stream_piece<Weight> : block_piece<Weight>)(x, rows, matrix, out, first);
}
