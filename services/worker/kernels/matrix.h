// What the kinds of matrix share. Each kind has `pack`, `read_weights`, `prepare` and `multiply_piece`.
#pragma once

#include "pool.h"
#include "tile.h"

constexpr int PIECE_COLUMNS = MOST_PANELS * PANEL;  // packed matrices are padded to a multiple of this

// What the sums of up to PIECE_COLUMNS columns start from.
inline Rows bias_rows(float* bias, long column) {
    alignas(64) static float zeros[PIECE_COLUMNS];
    return {bias ? bias + column : zeros, 0};
}

// A matrix to pack: row-major weights, or the tensors of a tokenbus_worker.weights.coded.Coded.
struct Source {
    const void *weights, *scales, *zeros;
    long outputs;
};

// Neighbouring rows that go through one matrix of a stack.
struct Band { long row, height, choice; };
