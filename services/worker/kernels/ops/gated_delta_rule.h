// The recurrence of Gated DeltaNet. Tokens are taken one by one, so any chunking gives the same bits.
#pragma once

#include "ops/recurrent_state.h"

// Neighbouring value heads share a key head.
struct DeltaNetParams {
    const float* decay_rates;  // [num_value_heads]
    const float* dt_bias;      // [num_value_heads]
    long num_key_heads;
    long num_value_heads;
    long key_dim;
    long value_dim;
    float* states;  // [state slot][num_value_heads][key_dim][value_dim]
};

// out = scale * x / |x|
inline void l2_normalize(const float* x, long size, float scale, float* out) {
    constexpr float EPSILON = 1e-6f;
    float sum_of_squares = EPSILON;
    for (long i = 0; i < size; i++) {
        sum_of_squares += x[i] * x[i];
    }
    for (long i = 0; i < size; i++) {
        out[i] = x[i] * (scale / std::sqrt(sum_of_squares));
    }
}

// One token of one value head.
struct DeltaRuleInputs {
    const float* q;  // [key_dim]
    const float* k;  // [key_dim]
    const float* v;  // [value_dim]
    float beta;
    float decay;
};

// For up to STRIP_WIDTH columns of the state:
// delta = beta * (v - decay * k * state); state = decay * state + k^T * delta; out = q * state
INLINE void delta_rule_strip(const DeltaRuleInputs& token, long key_dim, long first_column, long width, Rows state,
                             float* out) {
    VecF32 predicted[VECS_PER_STRIP] = {};
    VecF32 delta[VECS_PER_STRIP] = {};
    VecF32 result[VECS_PER_STRIP] = {};
    for (long i = 0; i < key_dim; i++) {
        for_each_vec(first_column, width, [&](int vec, long column, long num_remaining) {
            predicted[vec] = fma(broadcast(token.k[i]), load(state[i] + column, num_remaining), predicted[vec]);
        });
    }
    for_each_vec(first_column, width, [&](int vec, long column, long num_remaining) {
        delta[vec] = (load(token.v + column, num_remaining) - predicted[vec] * token.decay) * token.beta;
    });
    for (long i = 0; i < key_dim; i++) {
        for_each_vec(first_column, width, [&](int vec, long column, long num_remaining) {
            VecF32 decayed = load(state[i] + column, num_remaining) * token.decay;
            VecF32 updated = fma(broadcast(token.k[i]), delta[vec], decayed);
            store(state[i] + column, updated, num_remaining);
            result[vec] = fma(broadcast(token.q[i]), updated, result[vec]);
        });
    }
    for_each_vec(first_column, width,
                 [&](int vec, long column, long num_remaining) { store(out + column, result[vec], num_remaining); });
}

// A row of `qkv` is [queries | keys | values], and a row of `gates` is [b | a], with one of each for a value head.
inline void gated_delta_rule(ThreadPool& pool, Batch batch, Rows qkv, Rows gates, DeltaNetParams params, Rows out) {
    long key_dim = params.key_dim;
    long value_dim = params.value_dim;
    auto sequences = batch.sequence_ranges(batch.num_tokens);
    pool.parallel_for(sequences.size() * params.num_value_heads, [&](long task) {
        RowRange rows = sequences[task / params.num_value_heads];
        long head = task % params.num_value_heads;
        long key_head = head / (params.num_value_heads / params.num_key_heads);
        long state_index = batch.state_slots[rows.start] * params.num_value_heads + head;
        Rows state{params.states + state_index * key_dim * value_dim, value_dim};
        if (batch.positions[rows.start] == 0) std::fill_n(state.data, key_dim * value_dim, 0.0f);
        float* q = thread_scratch<struct NormalizedQueryAndKey>(2 * key_dim);
        float* k = q + key_dim;
        for (long row = rows.start; row < rows.end; row++) {
            l2_normalize(qkv[row] + key_head * key_dim, key_dim, 1 / std::sqrt(float(key_dim)), q);
            l2_normalize(qkv[row] + (params.num_key_heads + key_head) * key_dim, key_dim, 1, k);
            const float* v = qkv[row] + 2 * params.num_key_heads * key_dim + head * value_dim;
            float beta = 1 / (1 + std::exp(-gates[row][head]));
            float dt = softplus(gates[row][params.num_value_heads + head] + params.dt_bias[head]);
            float decay = std::exp(-params.decay_rates[head] * dt);
            for_each_strip(value_dim, [&](long column, auto width) {
                delta_rule_strip({q, k, v, beta, decay}, key_dim, column, width, state, out[row] + head * value_dim);
            });
        }
    });
}
