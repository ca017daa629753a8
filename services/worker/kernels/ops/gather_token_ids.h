// Reading a step's input tokens from their sequences' slots.
#pragma once

#include "runtime/batch.h"
#include "runtime/thread_pool.h"

// `token_ids` is [num_tokens]. The work is too little to share among threads.
inline void gather_token_ids(ThreadPool&, Batch batch, int32_t* token_ids) {
    for (long row = 0; row < batch.num_tokens; row++) {
        token_ids[row] = batch.token_id(row);
    }
}
