// The layers that carry a state along a sequence. Rows are taken one by one, so any chunks give the same bits.
#pragma once

#include "batch.h"
#include "pool.h"
#include "tile.h"

struct Convolution {
    const float *weights, *bias;  // [taps][channels], and [channels] or null
    long taps, channels;
    float* states;  // [state][taps - 1][channels]
};

inline void convolve(Pool& pool, const Batch& batch, Rows x, const Convolution& layer, Rows out) {
    constexpr long STRIP = 512;
    long strips = ceil_div(layer.channels, STRIP), kept = layer.taps - 1;
    auto runs = batch.runs(batch.rows);
    pool.run(runs.size() * strips, [&](long piece) {
        long start = runs[piece / strips].start, end = runs[piece / strips].end;
        long first = piece % strips * STRIP, width = std::min(STRIP, layer.channels - first);
        Rows state = Rows{layer.states, layer.channels}.from(batch.states[start] * kept, first);
        for (long tap = 0; tap < kept && batch.positions[start] == 0; tap++) std::fill_n(state[tap], width, 0.0f);
        auto input = [&](long row) { return row < start ? state[row - start + kept] : x[row] + first; };
        for (long row = start; row < end; row++) {
            float* sums = out[row] + first;
            for (long i = 0; i < width; i++) sums[i] = layer.bias ? layer.bias[first + i] : 0;
            for (long tap = 0; tap < layer.taps; tap++) {
                const float *inputs = input(row - kept + tap), *weights = layer.weights + tap * layer.channels + first;
                for (long i = 0; i < width; i++) sums[i] += inputs[i] * weights[i];
            }
        }
        for (long tap = 0; tap < kept; tap++) std::copy_n(input(end - kept + tap), width, state[tap]);
    });
}

struct Delta {
    const float *rates, *biases;  // [heads]
    long key_heads, heads, key_size, value_size;
    float* states;  // [state][heads][key size][value size]
};

inline void to_length(const float* x, long size, float length, float* out) {
    float squares = 1e-6f;
    for (long i = 0; i < size; i++) squares += x[i] * x[i];
    for (long i = 0; i < size; i++) out[i] = x[i] * (length / std::sqrt(squares));
}

// A row of qkv is [queries | keys | values], and one of `gates` is [b | a].
inline void recur(Pool& pool, const Batch& batch, Rows qkv, Rows gates, const Delta& layer, Rows out) {
    long keys = layer.key_size, values = layer.value_size;
    auto runs = batch.runs(batch.rows);
    pool.run(runs.size() * layer.heads, [&](long piece) {
        auto [start, end] = runs[piece / layer.heads];
        long head = piece % layer.heads, key_head = head / (layer.heads / layer.key_heads);
        Rows state{layer.states + (batch.states[start] * layer.heads + head) * keys * values, values};
        if (batch.positions[start] == 0) std::fill_n(state.data, keys * values, 0.0f);
        float *query = scratch<Delta>(2 * keys), *key = query + keys;
        for (long row = start; row < end; row++) {
            to_length(qkv[row] + key_head * keys, keys, 1 / std::sqrt(float(keys)), query);
            to_length(qkv[row] + (layer.key_heads + key_head) * keys, keys, 1, key);
            const float* value = qkv[row] + 2 * layer.key_heads * keys + head * values;
            float strength = 1 / (1 + std::exp(-gates[row][head]));
            float a = gates[row][layer.heads + head] + layer.biases[head];
            float decay = std::exp(-layer.rates[head] * (a > 20 ? a : std::log1p(std::exp(a))));

            // A strip of columns at a time, with enough of them to hide the latency of a sum.
            constexpr int VECS = 4;
            for (long first = 0; first < values; first += VECS * WIDTH) {
                Vec recalled[VECS] = {}, surprise[VECS] = {}, result[VECS] = {};
                auto each_vec = [&](const auto& work) {
#pragma GCC unroll 4
                    for (int v = 0; v < VECS; v++)
                        if (long i = first + v * WIDTH; i < values) work(v, i, values - i);
                };
                for (long k = 0; k < keys; k++)
                    each_vec([&](int v, long i, long left) {
                        recalled[v] = fma(splat(key[k]), load(state[k] + i, left), recalled[v]);
                    });
                each_vec([&](int v, long i, long left) {
                    surprise[v] = (load(value + i, left) - recalled[v] * decay) * strength;
                });
                for (long k = 0; k < keys; k++)
                    each_vec([&](int v, long i, long left) {
                        Vec cell = fma(splat(key[k]), surprise[v], load(state[k] + i, left) * decay);
                        store(state[k] + i, cell, left);
                        result[v] = fma(splat(query[k]), cell, result[v]);
                    });
                each_vec([&](int v, long i, long left) { store(out[row] + head * values + i, result[v], left); });
            }
        }
    });
}
