// Linear layers over any kind of packed matrix, and the embedding lookup that reads the same packing.
#pragma once

#include "coded.h"
#include "compact.h"
#include "dense.h"

inline void add_bands(std::vector<Band>& bands, long first, long rows, long choice) {
    constexpr long BAND_ROWS = 96;  // a stretch of this many rows of x stays in L2
    long height = ceil_div(ceil_div(rows, ceil_div(rows, BAND_ROWS)), TILE_ROWS) * TILE_ROWS;
    for (long row = 0; row < rows; row += height) bands.push_back({first + row, std::min(height, rows - row), choice});
}

template <class Matrix>
void multiply(Pool& pool, Rows x, const std::vector<Band>& bands, const Matrix& stack, Rows out) {
    auto inputs = prepare(pool, x, bands, stack);
    long across = stack.outputs / PIECE_COLUMNS;
    pool.run(bands.size() * across, [&](long piece) {
        auto [row, height, choice] = bands[piece / across];
        multiply_piece(inputs.from(row), height, stack[choice], out.from(row), piece % across * PIECE_COLUMNS);
    });
}

// out[rows][outputs] = x[rows][inputs] * matrix^T + bias
template <class Matrix>
void linear(Pool& pool, Rows x, long rows, const Matrix& matrix, Rows out) {
    std::vector<Band> bands;
    add_bands(bands, 0, rows, 0);
    multiply(pool, x, bands, matrix, out);
}

// Rows are sorted by their choice, so that each matrix is read once. A row of x serves `uses` choices.
template <class Matrix>
void linear_by_choice(Pool& pool, Rows x, long uses, const int32_t* choices, long rows, const Matrix& stack, Rows out) {
    std::vector<long> order;
    for (long row = 0; row < rows; row++)
        if (choices[row] < 0) std::fill_n(out[row], stack.outputs, 0.0f);
        else order.push_back(row);
    if (order.empty()) return;
    std::ranges::sort(order, {}, [&](long row) { return choices[row]; });
    std::vector<Band> bands;
    long count = order.size();
    for (long first = 0, end = 1; first < count; first = end++) {
        while (end < count && choices[order[end]] == choices[order[first]]) end++;
        add_bands(bands, first, end - first, choices[order[first]]);
    }
    Rows inputs{scratch<struct SortedInputs>(count * stack.inputs), stack.inputs};
    Rows outputs{scratch<struct SortedOutputs>(count * stack.outputs), stack.outputs};
    for_each_row(pool, count, stack.inputs, [&](long i) { std::copy_n(x[order[i] / uses], stack.inputs, inputs[i]); });
    multiply(pool, inputs, bands, stack, outputs);
    for_each_row(pool, count, stack.outputs, [&](long i) { std::copy_n(outputs[i], stack.outputs, out[order[i]]); });
}

// The matrix holds the indices from `first` up to `end`. Others, which other ranks hold, give zeros.
template <class Matrix>
void embed(Pool& pool, const int32_t* indices, long rows, const Matrix& matrix, long first, long end, float scale,
           Rows out) {
    pool.run(rows, [&](long row) {
        if (indices[row] < first || indices[row] >= end) return void(std::fill_n(out[row], matrix.inputs, 0.0f));
        read_weights(matrix, indices[row] - first, out[row]);
        for (long k = 0; k < matrix.inputs; k++) out[row][k] *= scale;
    });
}
