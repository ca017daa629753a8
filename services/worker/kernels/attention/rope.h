// Rotary position embedding, fused with the norms of queries and keys and with the write to the KV cache.
#pragma once

#include "attention/int16_cache.h"
#include "ops/norm.h"

struct RopeParams {
    const float* cos_sin_cache;  // [position][cosines | sines]
    long rotary_dim;             // the length of a row of cos_sin_cache; the rest of a head is not rotated
    const float* q_norm_weight;  // [head_dim] of an RMSNorm over each head ahead of the rotation, or null
    const float* k_norm_weight;
    const float* v_norm_weight;
    float epsilon;
    const float* q_scales;  // [position] of a factor for the queries, or null
};

// In the style of GPT-NeoX: element i is paired with element i + rotary_dim / 2.
inline void apply_rope(float* head, const float* cos_sin, long rotary_dim) {
    long half = rotary_dim / 2;
    for (long i = 0; i < half; i += NUM_LANES) {
        long num_remaining = half - i;
        VecF32 x1 = load(head + i, num_remaining);
        VecF32 x2 = load(head + half + i, num_remaining);
        VecF32 cos = load(cos_sin + i, num_remaining);
        VecF32 sin = load(cos_sin + half + i, num_remaining);
        store(head + i, x1 * cos - x2 * sin, num_remaining);
        store(head + half + i, x2 * cos + x1 * sin, num_remaining);
    }
}

// A row of `qkv` is [queries | keys | values], which are changed in place. For a latent cache it has no values.
// Without `has_kv` it has the queries alone, and nothing is cached.
template <class Element>
void rope_and_cache(ThreadPool& pool, const Batch& batch, Rows qkv, bool has_kv, const RopeParams& rope,
                    const KVCache<Element>& cache) {
    long head_dim = cache.head_dim;
    long num_kv_heads = has_kv ? cache.num_kv_heads : 0;
    long qkv_width = (cache.num_heads + 2 * num_kv_heads) * head_dim;
    auto normalize_head = [&](float* head, const float* weight) {
        if (weight) normalize_row(head, {.weight = weight, .bias = nullptr, .epsilon = rope.epsilon}, head_dim, head);
    };
    parallel_for_rows(pool, batch.num_tokens, qkv_width, [&](long row) {
        long position = batch.positions[row];
        long block = batch.block_table(row)[position / BLOCK_SIZE];
        const float* cos_sin = rope.cos_sin_cache + (position + batch.rope_offsets[row]) * rope.rotary_dim;
        for (long head = 0; head < cache.num_heads + num_kv_heads; head++) {
            float* x = qkv[row] + head * head_dim;
            normalize_head(x, head < cache.num_heads ? rope.q_norm_weight : rope.k_norm_weight);
            apply_rope(x, cos_sin, rope.rotary_dim);
        }
        for (long i = 0; rope.q_scales && i < cache.num_heads * head_dim; i++) {
            qkv[row][i] *= rope.q_scales[position];
        }
        for (long kv_head = 0; kv_head < num_kv_heads; kv_head++) {
            float* key = qkv[row] + (cache.num_heads + kv_head) * head_dim;
            float* value = cache.is_latent() ? key : key + num_kv_heads * head_dim;
            normalize_head(value, rope.v_norm_weight);
            write_kv(key, value, cache, cache.page_index(block, kv_head), position % BLOCK_SIZE);
        }
    });
}
