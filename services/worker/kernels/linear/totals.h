// Where a task adds up its products, before it writes them out.
//
// The rows of the output itself are often a power of two apart, and would compete for the same few sets of the cache.
#pragma once

#include "linear/matrix.h"

// [row * terms_per_row + term][BLOCK_N] in the thread's scratch memory, of which `width` columns are used.
class Totals {
public:
    Totals(long num_rows, long width, long terms_per_row = 1)
        : data(thread_scratch<Totals>(num_rows * terms_per_row * BLOCK_N)),
          num_rows(num_rows),
          width(width),
          terms_per_row(terms_per_row) {
        std::fill_n(data, (num_rows * terms_per_row - 1) * BLOCK_N + width, 0.0f);
    }

    float* operator[](long term) const { return data + term * BLOCK_N; }

    // Writes the sum of each row's terms and the bias to the outputs from `first_n` on.
    void write(Rows out, float* bias, long first_n) const {
        const float* initial = bias_or_zeros(bias, first_n).data;
        for (long row = 0; row < num_rows; row++) {
            for (long n = 0; n < width; n += NUM_LANES) {
                VecF32 sum = load(initial + n);
                for (long term = row * terms_per_row; term < (row + 1) * terms_per_row; term++) {
                    sum += load((*this)[term] + n);
                }
                store(out[row] + first_n + n, sum);
            }
        }
    }

private:
    float* data;
    long num_rows;
    long width;
    long terms_per_row;
};
