// The depthwise causal convolution of recurrent layers. Tokens are taken one by one, so any chunking gives the same
// bits.
#pragma once

#include "runtime/batch.h"
#include "runtime/thread_pool.h"

struct Conv1dParams {
    const float* weight;  // [kernel_size][num_channels], the oldest input's first
    const float* bias;    // [num_channels], or null
    long kernel_size;
    long num_channels;
    float* states;  // [state slot][kernel_size - 1][num_channels]: a sequence's last inputs
};

inline void causal_conv1d(ThreadPool& pool, Batch batch, Rows x, Conv1dParams params, Rows out) {
    constexpr long CHANNELS_PER_TASK = 512;
    long tasks_per_sequence = ceil_div(params.num_channels, CHANNELS_PER_TASK);
    long state_len = params.kernel_size - 1;
    auto sequences = batch.sequence_ranges(batch.num_tokens);
    pool.parallel_for(sequences.size() * tasks_per_sequence, [&](long task) {
        RowRange rows = sequences[task / tasks_per_sequence];
        long first_channel = task % tasks_per_sequence * CHANNELS_PER_TASK;
        long width = std::min(CHANNELS_PER_TASK, params.num_channels - first_channel);
        Rows all_states{params.states, params.num_channels};
        Rows state = all_states.starting_at(batch.state_slots[rows.start] * state_len, first_channel);
        if (batch.positions[rows.start] == 0) {
            for (long i = 0; i < state_len; i++) {
                std::fill_n(state[i], width, 0.0f);
            }
        }
        // The inputs from before this step are in the state.
        auto input_at = [&](long row) {
            return row < rows.start ? state[row - rows.start + state_len] : x[row] + first_channel;
        };
        for (long row = rows.start; row < rows.end; row++) {
            float* sums = out[row] + first_channel;
            for (long i = 0; i < width; i++) {
                sums[i] = params.bias ? params.bias[first_channel + i] : 0;
            }
            for (long tap = 0; tap < params.kernel_size; tap++) {
                const float* inputs = input_at(row - state_len + tap);
                const float* weights = params.weight + tap * params.num_channels + first_channel;
                for (long i = 0; i < width; i++) {
                    sums[i] += inputs[i] * weights[i];
                }
            }
        }
        for (long i = 0; i < state_len; i++) {
            std::copy_n(input_at(rows.end - state_len + i), width, state[i]);
        }
    });
}
