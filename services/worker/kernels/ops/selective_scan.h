// The recurrence of Mamba-2. Tokens are taken one by one, so any chunking gives the same bits.
#pragma once

#include "ops/recurrent_state.h"

// All heads share one B and one C.
struct ScanParams {
    const float* decay_rates;  // [num_heads]
    const float* dt_bias;      // [num_heads]
    const float* skip;         // [num_heads]
    long num_heads;
    long state_dim;
    long head_dim;
    float* states;  // [state slot][num_heads][state_dim][head_dim]
};

// One token of one head.
struct ScanInputs {
    const float* x;  // [head_dim]
    const float* b;  // [state_dim]
    const float* c;  // [state_dim]
    float dt;
    float decay;
    float skip;
};

// For up to STRIP_WIDTH columns of the state: state = decay * state + b^T * dt * x; out = c * state + skip * x
INLINE void scan_strip(const ScanInputs& token, long state_dim, long first_column, long width, Rows state, float* out) {
    VecF32 update[VECS_PER_STRIP] = {};
    VecF32 result[VECS_PER_STRIP] = {};
    for_each_vec(first_column, width, [&](int vec, long column, long num_remaining) {
        VecF32 x = load(token.x + column, num_remaining);
        update[vec] = x * token.dt;
        result[vec] = x * token.skip;
    });
    for (long i = 0; i < state_dim; i++) {
        for_each_vec(first_column, width, [&](int vec, long column, long num_remaining) {
            VecF32 decayed = load(state[i] + column, num_remaining) * token.decay;
            VecF32 updated = fma(broadcast(token.b[i]), update[vec], decayed);
            store(state[i] + column, updated, num_remaining);
            result[vec] = fma(broadcast(token.c[i]), updated, result[vec]);
        });
    }
    for_each_vec(first_column, width,
                 [&](int vec, long column, long num_remaining) { store(out + column, result[vec], num_remaining); });
}

// A row of `xbc` is [x of each head | b | c], and a row of `dt` has an entry for each head.
inline void selective_scan(ThreadPool& pool, Batch batch, Rows xbc, Rows dt, ScanParams params, Rows out) {
    long state_dim = params.state_dim;
    long head_dim = params.head_dim;
    auto sequences = batch.sequence_ranges(batch.num_tokens);
    pool.parallel_for(sequences.size() * params.num_heads, [&](long task) {
        RowRange rows = sequences[task / params.num_heads];
        long head = task % params.num_heads;
        long state_index = batch.state_slots[rows.start] * params.num_heads + head;
        Rows state{params.states + state_index * state_dim * head_dim, head_dim};
        if (batch.positions[rows.start] == 0) std::fill_n(state.data, state_dim * head_dim, 0.0f);
        for (long row = rows.start; row < rows.end; row++) {
            const float* b = xbc[row] + params.num_heads * head_dim;
            float step = softplus(dt[row][head] + params.dt_bias[head]);
            const ScanInputs token{
                .x = xbc[row] + head * head_dim,
                .b = b,
                .c = b + state_dim,
                .dt = step,
                .decay = std::exp(-params.decay_rates[head] * step),
                .skip = params.skip[head],
            };
            for_each_strip(head_dim, [&](long column, auto width) {
                scan_strip(token, state_dim, column, width, state, out[row] + head * head_dim);
            });
        }
    });
}
