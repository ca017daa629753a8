// The ids with which grouped_linear finds a row's matrix in a stack. A row without an adapter gets -1.
#pragma once

#include "runtime/thread_pool.h"

// For a matrix for each head of each adapter. Without `adapter_indices`, every row counts as adapter 0.
inline void head_matrix_ids(ThreadPool&, const int32_t* adapter_indices, long num_rows, long num_heads, int32_t* ids) {
    for (long row = 0; row < num_rows; row++) {
        long adapter = adapter_indices ? adapter_indices[row] : 0;
        for (long head = 0; head < num_heads; head++) {
            ids[row * num_heads + head] = adapter < 0 ? -1 : adapter * num_heads + head;
        }
    }
}

// For a matrix for each expert of each adapter. `expert_ids` and `ids` are [num_rows][top_k].
inline void expert_lora_ids(ThreadPool&, const int32_t* adapter_indices, const int32_t* expert_ids, long num_rows,
                            long top_k, long num_experts, int32_t* ids) {
    for (long index = 0; index < num_rows * top_k; index++) {
        long adapter = adapter_indices[index / top_k];
        ids[index] = adapter < 0 ? -1 : adapter * num_experts + expert_ids[index];
    }
}
