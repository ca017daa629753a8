// The two ends of a mixture of experts: routing each token, and summing its experts' outputs.
#pragma once

#include <algorithm>
#include <cmath>

#include "runtime/thread_pool.h"

// Writes each row's `top_k` likeliest experts and their softmax weights, both as [num_rows][top_k].
// With `renormalize`, a row's weights sum to 1.
inline void topk_softmax(ThreadPool& pool, Rows logits, long num_rows, long num_experts, long top_k, bool renormalize,
                         int32_t* topk_ids, float* topk_weights) {
    constexpr long COST_PER_EXPERT = 8;
    constexpr float ALREADY_CHOSEN = -1;  // below every weight
    parallel_for_rows(pool, num_rows, COST_PER_EXPERT * num_experts, [&](long row) {
        float* weights = thread_scratch<struct ExpertWeights>(num_experts);
        float max_logit = *std::max_element(logits[row], logits[row] + num_experts);
        float total = 0;
        for (long expert = 0; expert < num_experts; expert++) {
            weights[expert] = std::exp(logits[row][expert] - max_logit);
            total += weights[expert];
        }
        float topk_total = 0;
        for (long i = row * top_k; i < (row + 1) * top_k; i++) {
            float* best = std::max_element(weights, weights + num_experts);
            float weight = *best;
            *best = ALREADY_CHOSEN;
            topk_ids[i] = best - weights;
            topk_weights[i] = weight;
            topk_total += weight;
        }
        for (long i = row * top_k; i < (row + 1) * top_k; i++) {
            topk_weights[i] /= renormalize ? topk_total : total;
        }
    });
}

// out[row] is the weighted sum of the `top_k` rows of x from row * top_k on.
inline void moe_combine(ThreadPool& pool, Rows x, const float* topk_weights, long num_rows, long top_k, long width,
                        Rows out) {
    parallel_for_rows(pool, num_rows, top_k * width, [&](long row) {
        std::fill_n(out[row], width, 0.0f);
        for (long x_row = row * top_k; x_row < (row + 1) * top_k; x_row++) {
            for (long i = 0; i < width; i++) {
                out[row][i] += x[x_row][i] * topk_weights[x_row];
            }
        }
    });
}
