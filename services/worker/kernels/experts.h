// Choosing each row's experts, and adding their results up.
#pragma once

#include <utility>

#include "rowwise.h"

inline void route(Pool& pool, Rows logits, long rows, long experts, long count, bool normalize, int32_t* choices,
                  float* weights) {
    for_each_row(pool, rows, 8 * experts, [&](long row) {
        float* odds = scratch<struct Odds>(experts);
        float peak = *std::max_element(logits[row], logits[row] + experts), all = 0, chosen = 0;
        for (long expert = 0; expert < experts; expert++) all += odds[expert] = std::exp(logits[row][expert] - peak);
        for (long i = row * count; i < (row + 1) * count; i++) {
            float* best = std::max_element(odds, odds + experts);
            choices[i] = best - odds;
            chosen += weights[i] = std::exchange(*best, -1);
        }
        for (long i = row * count; i < (row + 1) * count; i++) weights[i] /= normalize ? chosen : all;
    });
}

inline void blend(Pool& pool, Rows x, const float* weights, long rows, long count, long width, Rows out) {
    for_each_row(pool, rows, count * width, [&](long row) {
        std::fill_n(out[row], width, 0.0f);
        for (long part = row * count; part < (row + 1) * count; part++)
            for (long i = 0; i < width; i++) out[row][i] += x[part][i] * weights[part];
    });
}
