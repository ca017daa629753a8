// One layer's paged KV memory, and the kernel that rotates queries and keys and writes to it.
#pragma once

#include "batch.h"
#include "rowwise.h"

static_assert(BLOCK == PANEL, "a block of keys is one panel");

// Both halves are panels, so that attention is the linear layers' tile twice.
struct Cache {
    Half* keys;    // [block][kv head][padded size][position]
    Half* values;  // [block][kv head][padded size / PANEL][position][PANEL]
    long heads, kv_heads, size;

    long padded_size() const { return ceil_div(size, PANEL) * PANEL; }
    long offset(long block, long kv_head) const { return (block * kv_heads + kv_head) * padded_size() * BLOCK; }
};

struct Rotation {
    const float* angles;                    // [position][cosines | sines]
    const float *query_scale, *key_scale;  // RMSNorm weights for each head, or null
    float epsilon;
};

inline void rotate(float* head, const float* angles, long size) {
    for (long half = size / 2, i = 0; i < half; i += WIDTH) {
        long left = half - i;
        Vec low = load(head + i, left), high = load(head + half + i, left);
        Vec cos = load(angles + i, left), sin = load(angles + half + i, left);
        store(head + i, low * cos - high * sin, left);
        store(head + half + i, high * cos + low * sin, left);
    }
}

// A row of qkv is [queries | keys | values]. The queries are rotated in place.
inline void rotate_and_store(Pool& pool, const Batch& batch, Rows qkv, const Rotation& rotation, const Cache& cache) {
    long size = cache.size;
    for_each_row(pool, batch.rows, (cache.heads + 2 * cache.kv_heads) * size, [&](long row) {
        long position = batch.positions[row], block = batch.table(row)[position / BLOCK], within = position % BLOCK;
        for (long head = 0; head < cache.heads + cache.kv_heads; head++) {
            float* x = qkv[row] + head * size;
            if (auto scale = head < cache.heads ? rotation.query_scale : rotation.key_scale)
                normalize(x, scale, size, rotation.epsilon, x);
            rotate(x, rotation.angles + position * size, size);
        }
        for (long head = 0; head < cache.kv_heads; head++) {
            const float *key = qkv[row] + (cache.heads + head) * size, *value = key + cache.kv_heads * size;
            Half *keys = cache.keys + cache.offset(block, head), *values = cache.values + cache.offset(block, head);
            for (long i = 0; i < size; i += WIDTH) {
                Shorts key_part = to_half(load(key + i, size - i)), value_part = to_half(load(value + i, size - i));
                for (int lane = 0; lane < WIDTH; lane++) keys[(i + lane) * BLOCK + within].bits = key_part[lane];
                std::memcpy(values + (i / PANEL * BLOCK + within) * PANEL + i % PANEL, &value_part, sizeof value_part);
            }
        }
    });
}
