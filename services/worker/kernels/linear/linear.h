// Linear layers over any format of packed matrix, and the embedding lookup that reads the same packing.
#pragma once

#include "linear/fp32.h"
#include "linear/fp8.h"
#include "linear/int12_matmul.h"
#include "linear/quantized/matmul.h"

constexpr long MAX_BLOCK_M = 264;  // a group of inputs and the block's totals then stay in L2
constexpr long MIN_BLOCK_M = 24;   // below this, unpacking the weights again costs too much

// Cuts `num_rows` rows into `num_blocks` blocks of nearly equal height, in whole tiles.
inline void append_row_blocks(std::vector<RowBlock>& blocks, long first_row, long num_rows, long num_blocks,
                              long matrix_index) {
    long block_m = round_up(ceil_div(num_rows, num_blocks), MAX_TILE_ROWS);
    for (long row = 0; row < num_rows; row += block_m) {
        blocks.push_back({
            .first_row = first_row + row,
            .num_rows = std::min(block_m, num_rows - row),
            .matrix_index = matrix_index,
        });
    }
}

// The share of the threads' time that equal tasks fill.
inline float occupancy(const ThreadPool& pool, long num_tasks) {
    return float(num_tasks) / round_up(num_tasks, pool.num_threads());
}

// The fewest blocks of rows that keep the threads busy, or else the number that comes nearest.
inline long count_row_blocks(const ThreadPool& pool, long num_rows, long out_features) {
    constexpr float GOOD_OCCUPANCY = 0.93f;
    auto occupancy_with = [&](long num_blocks) { return occupancy(pool, num_blocks * out_features / BLOCK_N); };
    long best = ceil_div(num_rows, MAX_BLOCK_M);
    for (long more = best + 1; more <= num_rows / MIN_BLOCK_M && occupancy_with(best) < GOOD_OCCUPANCY; more++) {
        if (occupancy_with(more) > occupancy_with(best)) best = more;
    }
    return best;
}

// Whether a task is one panel, and not a block of them. Panels divide more evenly among the threads, but the more rows
// there are, the slower they are.
inline bool splits_into_panels(const ThreadPool& pool, const std::vector<RowBlock>& blocks, long out_features) {
    long max_rows = std::ranges::max(blocks, {}, &RowBlock::num_rows).num_rows;
    float relative_speed = max_rows <= MAX_FEW_ROWS ? 0.98f : max_rows <= MAX_PACKED_TILE_ROWS ? 0.85f : 0.7f;
    long num_blocks = blocks.size() * out_features / BLOCK_N;
    return relative_speed * occupancy(pool, num_blocks * PANELS_PER_BLOCK_N) > occupancy(pool, num_blocks);
}

template <class Matrix>
void multiply_row_blocks(ThreadPool& pool, Rows x, const std::vector<RowBlock>& blocks, const Matrix& stack, Rows out) {
    auto inputs = prepare_inputs(pool, x, blocks, stack);
    auto run_tasks = [&](long task_n, const auto& multiply) {
        long tasks_per_block = stack.out_features / task_n;
        pool.parallel_for(blocks.size() * tasks_per_block, [&](long task) {
            auto [first_row, num_rows, matrix_index] = blocks[task / tasks_per_block];
            multiply(inputs.starting_at(first_row), num_rows, stack.select(matrix_index), out.starting_at(first_row),
                     task % tasks_per_block * task_n);
        });
    };
    if constexpr (requires { multiply_panel(inputs, 0, stack, out, 0); }) {
        if (splits_into_panels(pool, blocks, stack.out_features)) {
            return run_tasks(PANEL_WIDTH, [](const auto&... arguments) { multiply_panel(arguments...); });
        }
    }
    run_tasks(BLOCK_N, [](const auto&... arguments) { multiply_block(arguments...); });
}

// out[num_rows][out_features] = x[num_rows][in_features] * matrix^T + bias
template <class Matrix>
void linear(ThreadPool& pool, Rows x, long num_rows, const Matrix& matrix, Rows out) {
    if (num_rows == 0) return;
    std::vector<RowBlock> blocks;
    append_row_blocks(blocks, 0, num_rows, count_row_blocks(pool, num_rows, matrix.out_features), 0);
    multiply_row_blocks(pool, x, blocks, matrix, out);
}

// The rows that have a matrix, sorted by it.
struct RowsByMatrix {
    std::vector<long> rows;
    std::vector<RowBlock> blocks;  // whose `first_row` is an index into `rows`
};

// Not inlined, so that it is compiled once and not for each format.
NOINLINE inline RowsByMatrix sort_rows_by_matrix(const int32_t* matrix_indices, long num_rows) {
    std::vector<long> rows;
    for (long row = 0; row < num_rows; row++) {
        if (matrix_indices[row] >= 0) rows.push_back(row);
    }
    std::ranges::sort(rows, {}, [&](long row) { return matrix_indices[row]; });

    std::vector<RowBlock> blocks;
    long start = 0;
    while (start < std::ssize(rows)) {
        long matrix_index = matrix_indices[rows[start]];
        long end = start + 1;
        while (end < std::ssize(rows) && matrix_indices[rows[end]] == matrix_index) {
            end++;
        }
        append_row_blocks(blocks, start, end - start, ceil_div(end - start, MAX_BLOCK_M), matrix_index);
        start = end;
    }
    return {std::move(rows), std::move(blocks)};
}

// out[row] = x[row / top_k] * stack[matrix_indices[row]]^T, or zeros where that index is negative.
// The rows are sorted by their matrix, so that each matrix is read once.
template <class Matrix>
void grouped_linear(ThreadPool& pool, Rows x, long top_k, const int32_t* matrix_indices, long num_rows,
                    const Matrix& stack, Rows out) {
    for (long row = 0; row < num_rows; row++) {
        if (matrix_indices[row] < 0) std::fill_n(out[row], stack.out_features, 0.0f);
    }
    RowsByMatrix sorted = sort_rows_by_matrix(matrix_indices, num_rows);
    long num_sorted = sorted.rows.size();
    if (num_sorted == 0) return;

    Rows sorted_x{thread_scratch<struct SortedInputs>(num_sorted * stack.in_features), stack.in_features};
    Rows sorted_out{thread_scratch<struct SortedOutputs>(num_sorted * stack.out_features), stack.out_features};
    parallel_for_rows(pool, num_sorted, stack.in_features,
                      [&](long i) { std::copy_n(x[sorted.rows[i] / top_k], stack.in_features, sorted_x[i]); });
    multiply_row_blocks(pool, sorted_x, sorted.blocks, stack, sorted_out);
    parallel_for_rows(pool, num_sorted, stack.out_features,
                      [&](long i) { std::copy_n(sorted_out[i], stack.out_features, out[sorted.rows[i]]); });
}

// The matrix holds the embeddings from `first_index` up to `end_index`. Other ranks hold the rest, which give zeros
// here.
template <class Matrix>
void embed(ThreadPool& pool, const int32_t* indices, long num_rows, const Matrix& matrix, long first_index,
           long end_index, float scale, Rows out) {
    pool.parallel_for(num_rows, [&](long row) {
        if (indices[row] < first_index || indices[row] >= end_index) {
            std::fill_n(out[row], matrix.in_features, 0.0f);
            return;
        }
        read_weight_row(matrix, indices[row] - first_index, out[row]);
        for (long k = 0; k < matrix.in_features; k++) {
            out[row][k] *= scale;
        }
    });
}
