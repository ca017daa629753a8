// What the formats of a packed weight matrix share.
//
// A linear layer is out[m][n] = sum over k of x[m][k] * weight[n][k], with n below out_features and k below
// in_features. Each format is a struct with `row_bytes()`, the memory that one output takes, and
// `select(matrix_index)`, for one matrix of a stack. It has overloads of these functions:
//   pack_weight       fills the matrix from an UnpackedWeight
//   read_weight_row   decodes weight[n] to fp32
//   prepare_inputs    brings x into the form that `multiply_block` reads
//   multiply_block    computes BLOCK_N outputs for the rows of one RowBlock, which is one task of the thread pool
//   multiply_panel    the same for PANEL_WIDTH outputs and with the same bits; a format need not have it
#pragma once

#include <vector>

#include "runtime/thread_pool.h"
#include "simd/tile.h"

constexpr int PANELS_PER_BLOCK_N = MAX_TILE_PANELS;
constexpr int BLOCK_N = PANELS_PER_BLOCK_N * PANEL_WIDTH;  // a packed matrix's out_features are padded to a multiple

// A row-major matrix to pack: floats, or the tensors of a tokenbus_worker.weights.quantization.weight.QuantizedWeight.
struct UnpackedWeight {
    const void* data;     // [out_features][in_features] floats, or [out_features][num_columns] codes of a byte each
    const void* scales;   // [out_features][num_groups], or null
    const void* offsets;  // the zeros or the mins, likewise
    const void* super_scales;  // [out_features][num_super_blocks], or null
    const void* super_mins;    // likewise
    long out_features;         // without padding
    bool is_bf16;              // whether 16-bit floats are bf16, and not fp16
};

// Neighbouring rows of x that go through one matrix of a stack.
struct RowBlock {
    long first_row;
    long num_rows;
    long matrix_index;
};

// The blocks cover the rows of x, in order.
inline long count_rows(const std::vector<RowBlock>& blocks) {
    return blocks.back().first_row + blocks.back().num_rows;
}

// The matrix that a row of x goes through.
inline long matrix_of_row(const std::vector<RowBlock>& blocks, long row) {
    auto starts_by_row = [&](const RowBlock& block) { return block.first_row <= row; };
    return (std::partition_point(blocks.begin(), blocks.end(), starts_by_row) - 1)->matrix_index;
}

// The initial sums of up to BLOCK_N outputs from `n` on. The stride is 0, so every row reads the same values.
inline Rows bias_or_zeros(float* bias, long n) {
    alignas(CACHE_LINE_BYTES) static float zeros[BLOCK_N];
    return {.data = bias ? bias + n : zeros, .stride = 0};
}
