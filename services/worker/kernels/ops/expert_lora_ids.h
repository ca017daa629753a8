// The ids with which grouped_linear finds the LoRA weights of a token's adapter for each of the token's experts.
#pragma once

#include "runtime/thread_pool.h"

inline void expert_lora_ids(ThreadPool&, const int32_t* adapter_indices, const int32_t* expert_ids, long num_rows,
                            long top_k, long num_experts, int32_t* ids) {
    for (long index = 0; index < num_rows * top_k; index++) {
        long adapter = adapter_indices[index / top_k];
        ids[index] = adapter < 0 ? -1 : adapter * num_experts + expert_ids[index];
    }
}
