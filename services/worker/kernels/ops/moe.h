// The two ends of a mixture of experts: routing each token, and summing its experts' outputs.
#pragma once

#include <algorithm>
#include <cmath>

#include "runtime/thread_pool.h"

// As tokenbus_worker.backends.interface.RoutingParams.
struct RoutingParams {
    long num_experts;
    long top_k;
    bool renormalize;
    bool has_sigmoid_scores;      // or else a softmax
    const float* selection_bias;  // [num_experts], or null
    const float* expert_scales;   // [num_experts], or null
    long num_groups;
    long top_k_groups;
};

inline void score_experts(const float* logits, const RoutingParams& params, float* scores) {
    long num_experts = params.num_experts;
    if (params.has_sigmoid_scores) {
        for (long expert = 0; expert < num_experts; expert++) {
            scores[expert] = 1 / (1 + std::exp(-logits[expert]));
        }
        return;
    }
    float max_logit = *std::max_element(logits, logits + num_experts);
    float total = 0;
    for (long expert = 0; expert < num_experts; expert++) {
        scores[expert] = std::exp(logits[expert] - max_logit);
        total += scores[expert];
    }
    for (long expert = 0; expert < num_experts; expert++) {
        scores[expert] /= total;
    }
}

// Rules out the experts of all but the `top_k_groups` best groups. A group is ranked by its two best experts.
inline void keep_best_groups(const RoutingParams& params, float* priorities) {
    long group_size = params.num_experts / params.num_groups;
    float* group_scores = thread_scratch<struct GroupScores>(params.num_groups);
    for (long group = 0; group < params.num_groups; group++) {
        float best = -INFINITY;
        float second = -INFINITY;
        for (long expert = group * group_size; expert < (group + 1) * group_size; expert++) {
            second = std::max(second, std::min(best, priorities[expert]));
            best = std::max(best, priorities[expert]);
        }
        group_scores[group] = best + second;
    }
    for (long num_kept = params.num_groups; num_kept > params.top_k_groups; num_kept--) {
        float* worst = std::min_element(group_scores, group_scores + params.num_groups);
        *worst = INFINITY;
        std::fill_n(priorities + (worst - group_scores) * group_size, group_size, -INFINITY);
    }
}

// Writes each row's `top_k` experts and their weights, both as [num_rows][top_k].
inline void select_experts(ThreadPool& pool, Rows logits, long num_rows, RoutingParams params, int32_t* topk_ids,
                           float* topk_weights) {
    constexpr long COST_PER_EXPERT = 8;
    constexpr float MIN_TOTAL = 1e-20f;  // for sigmoids that are all zero
    long num_experts = params.num_experts;
    parallel_for_rows(pool, num_rows, COST_PER_EXPERT * num_experts, [&](long row) {
        float* scores = thread_scratch<struct ExpertScores>(num_experts);
        float* priorities = thread_scratch<struct ExpertPriorities>(num_experts);
        score_experts(logits[row], params, scores);
        for (long expert = 0; expert < num_experts; expert++) {
            priorities[expert] = scores[expert] + (params.selection_bias ? params.selection_bias[expert] : 0);
        }
        if (params.top_k_groups < params.num_groups) keep_best_groups(params, priorities);

        int32_t* ids = topk_ids + row * params.top_k;
        float topk_total = MIN_TOTAL;
        for (long i = 0; i < params.top_k; i++) {
            ids[i] = std::max_element(priorities, priorities + num_experts) - priorities;
            priorities[ids[i]] = -INFINITY;
            topk_total += scores[ids[i]];
        }
        for (long i = 0; i < params.top_k; i++) {
            float weight = params.renormalize ? scores[ids[i]] / topk_total : scores[ids[i]];
            topk_weights[row * params.top_k + i] = weight * (params.expert_scales ? params.expert_scales[ids[i]] : 1);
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
