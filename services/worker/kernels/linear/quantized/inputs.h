// The activations as a QuantizedWeight multiplies them: in the order of its columns, and rounded to integers.
//
// They are rounded in steps of 32 columns, or of 16 where the weights' groups are that small.
#pragma once

#include <limits>

#include "linear/quantized/weight.h"
#include "linear/rounding.h"

inline long step_columns(const QuantizedWeight& matrix) {
    return std::min(matrix.format.group_size, PACKET_COLUMNS);
}

// One row's part of one step.
struct InputStep {
    float scale;
    float sum;             // of the rounded inputs, which meets the weights' offset
    int32_t zero_product;  // of the inputs' codes and minus the weights' zero, with which the dot product starts
};

// One row's part of one chunk.
template <class Input>
struct InputChunk {
    Input codes[CHUNK_COLUMNS];
    InputStep steps[CHUNK_COLUMNS / MIN_GROUP_SIZE];

    // The inputs that meet one part of a vector of values.
    InEveryLane broadcast(long vec, int part) const { return {codes + vec * COLUMNS_PER_VEC + part * 2}; }
};

// For precise inputs, each row of x becomes two terms: its rounded values, and what the rounding has left over.
struct QuantizedInputs {
    char* chunks;  // [chunk][row][term] of InputChunk, so that the tiles of one chunk read one sequential stream
    long term_bytes;
    long terms_per_row;
    long num_rows;

    QuantizedInputs starting_at(long row) const { return starting_at_term(row * terms_per_row); }

    QuantizedInputs starting_at_term(long term) const {
        return {chunks + term * term_bytes, term_bytes, terms_per_row, num_rows};
    }

    template <class Input>
    InputChunk<Input>* terms_of(long chunk) const {
        return reinterpret_cast<InputChunk<Input>*>(chunks) + chunk * num_rows * terms_per_row;
    }
};

template <class Input, long STEP_COLUMNS>
void round_row(const float* x, const QuantizedWeight& matrix, const Columns& columns, QuantizedInputs to) {
    constexpr int MAX_CODE = std::numeric_limits<Input>::max();
    for (long chunk = 0; chunk < matrix.num_chunks; chunk++) {
        long size = matrix.layout(chunk).num_columns;
        float buffer[CHUNK_COLUMNS];
        const float* values = columns.gather(x, chunk * CHUNK_COLUMNS, size, buffer);
        for (long term = 0; term < to.terms_per_row; term++) {
            InputChunk<Input>& rounded = to.terms_of<Input>(chunk)[term];
            for (long k = 0; k < size; k += STEP_COLUMNS) {
                auto [scale, code_sum] = round_group(values + k, STEP_COLUMNS, MAX_CODE, rounded.codes + k);
                rounded.steps[k / STEP_COLUMNS] = {
                    .scale = scale,
                    .sum = code_sum * scale,
                    .zero_product = -code_sum * matrix.format.common_zero(),
                };
            }
            for (long k = 0; term + 1 < to.terms_per_row && k < size; k++) {
                buffer[k] = values[k] - rounded.codes[k] * rounded.steps[k / STEP_COLUMNS].scale;
            }
            values = buffer;
        }
    }
}

inline QuantizedInputs prepare_inputs(ThreadPool& pool, Rows x, const std::vector<RowBlock>& blocks,
                                      const QuantizedWeight& stack) {
    bool has_word_inputs = visit_codes(stack.format.code_type, []<class Codes>(Codes) {
        return std::is_same_v<typename Codes::template Dot<PACKET_COLUMNS>, WordDot>;
    });
    auto round = has_word_inputs ? round_row<int16_t, PACKET_COLUMNS> : round_row<int8_t, PACKET_COLUMNS>;
    if (step_columns(stack) == MIN_GROUP_SIZE) {
        round = has_word_inputs ? round_row<int16_t, MIN_GROUP_SIZE> : round_row<int8_t, MIN_GROUP_SIZE>;
    }
    QuantizedInputs inputs{
        .term_bytes = long(has_word_inputs ? sizeof(InputChunk<int16_t>) : sizeof(InputChunk<int8_t>)),
        .terms_per_row = stack.format.has_precise_inputs && !has_word_inputs ? 2 : 1,
        .num_rows = count_rows(blocks),
    };
    long num_terms = stack.num_chunks * inputs.num_rows * inputs.terms_per_row;
    inputs.chunks = thread_scratch<QuantizedInputs, char>(num_terms * inputs.term_bytes);
    parallel_for_rows(pool, inputs.num_rows, stack.columns.count, [&](long row) {
        round(x[row], stack, stack.columns.select(matrix_of_row(blocks, row)), inputs.starting_at(row));
    });
    return inputs;
}
