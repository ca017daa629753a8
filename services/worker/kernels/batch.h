// What the kernels see of tokenbus_worker.batch.Batch.
#pragma once

#include <cstdint>

constexpr int BLOCK = 16;  // positions in a block of the KV cache

struct Batch {
    long rows, sequences;
    const int32_t *slots, *positions, *states;  // [rows]
    const int32_t* starts;                      // [sequences + 1]: each sequence's first row
    const int32_t *tokens, *tables;             // [slot][position] and [slot][position / BLOCK]
    long slot_stride;

    long token(long row) const { return tokens[slots[row] * slot_stride + positions[row]]; }
    bool continues(long row) const { return slots[row] == slots[row - 1] && positions[row] == positions[row - 1] + 1; }
    const int32_t* table(long row) const { return tables + slots[row] * slot_stride; }
};
