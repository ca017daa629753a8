// The ids with which grouped_linear sends each head of a token through a matrix of its own.
#pragma once

#include "runtime/thread_pool.h"

// Without `adapter_indices`, every row counts as adapter 0.
inline void head_matrix_ids(ThreadPool&, const int32_t* adapter_indices, long num_rows, long num_heads, int32_t* ids) {
    for (long row = 0; row < num_rows; row++) {
        long adapter = adapter_indices ? adapter_indices[row] : 0;
        for (long head = 0; head < num_heads; head++) {
            ids[row * num_heads + head] = adapter < 0 ? -1 : adapter * num_heads + head;
        }
    }
}
