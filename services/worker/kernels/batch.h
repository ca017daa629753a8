// What the kernels see of tokenbus_worker.batch.Batch.
//
// They find its sequences by themselves, so that one recording serves every batch with as many rows.
#pragma once

#include <cstdint>
#include <vector>

constexpr int BLOCK = 16;  // positions in a block of the KV cache

struct Batch {
    long rows;
    const int32_t *slots, *positions, *states;  // [rows]
    const int32_t *tokens, *tables;             // [slot][position] and [slot][position / BLOCK]
    long slot_stride;

    struct Run { long start, end; };

    long token(long row) const { return tokens[slots[row] * slot_stride + positions[row]]; }
    const int32_t* table(long row) const { return tables + slots[row] * slot_stride; }

    // Each sequence's rows, cut after every `longest`.
    std::vector<Run> runs(long longest) const {
        std::vector<Run> found;
        for (long row = 0; row < rows; row++) {
            bool follows = row && slots[row] == slots[row - 1] && positions[row] == positions[row - 1] + 1;
            if (!follows || row - found.back().start == longest) found.push_back({row, row});
            found.back().end++;
        }
        return found;
    }
};
