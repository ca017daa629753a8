// What the kernels see of tokenbus_worker.backends.batch.Batch: a row for each token to compute.
//
// The kernels find the sequences from the rows' slots and positions, so that one captured graph serves every batch
// with the same number of tokens.
#pragma once

#include <cstdint>
#include <vector>

constexpr int BLOCK_SIZE = 16;  // positions in a block of the KV cache

// Neighbouring rows of one sequence.
struct RowRange {
    long start;
    long end;
};

struct Batch {
    long num_tokens;
    const int32_t* slots;         // [num_tokens]
    const int32_t* positions;     // [num_tokens]
    const int32_t* rope_offsets;  // [num_tokens]: the position for rope, less the position in the KV cache
    const int32_t* state_slots;   // [num_tokens]
    const int32_t* token_ids;     // [slot][position]
    const int32_t* block_tables;  // [slot][position / BLOCK_SIZE]
    long slot_stride;             // of both token_ids and block_tables

    long token_id(long row) const { return token_ids[slots[row] * slot_stride + positions[row]]; }
    const int32_t* block_table(long row) const { return block_tables + slots[row] * slot_stride; }

    // The rows of each sequence, cut into ranges of at most `max_rows`.
    std::vector<RowRange> sequence_ranges(long max_rows) const {
        std::vector<RowRange> ranges;
        for (long row = 0; row < num_tokens; row++) {
            bool continues_sequence =
                row > 0 && slots[row] == slots[row - 1] && positions[row] == positions[row - 1] + 1;
            if (!continues_sequence || row - ranges.back().start == max_rows) {
                ranges.push_back({.start = row, .end = row});
            }
            ranges.back().end++;
        }
        return ranges;
    }
};
