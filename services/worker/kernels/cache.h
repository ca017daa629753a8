// One layer's paged KV memory, and the kernel that rotates queries and keys and writes to it.
#pragma once

#include "batch.h"
#include "rowwise.h"

static_assert(BLOCK == PANEL, "a block of keys is one panel");

template <class Element>
constexpr bool SCALED = sizeof(Element) == 1;

// Both halves are panels, so that attention is the linear layers' tile twice.
template <class Element>
struct Cache {
    Element* keys;    // [block][kv head][padded size][position]
    Element* values;  // [block][kv head][padded size / PANEL][position][PANEL]
    float* scales;    // [block][kv head][keys | values][position]
    long heads, kv_heads, size;

    long padded_size() const { return ceil_div(size, PANEL) * PANEL; }
    long head(long block, long kv_head) const { return block * kv_heads + kv_head; }
    Element* keys_of(long head) const { return keys + head * padded_size() * BLOCK; }
    Element* values_of(long head) const { return values + head * padded_size() * BLOCK; }
    float* key_scales(long head) const { return scales + head * 2 * BLOCK; }
    float* value_scales(long head) const { return key_scales(head) + BLOCK; }
};

struct Rotation {
    const float* angles;  // [position][cosines | sines]
    long width;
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

// Notes the scale of a head's codes, which is finite whatever they are, and returns the factor that gives them.
template <class Element>
float fit_scale(const float* x, long size, float& noted) {
    constexpr bool FP8 = std::is_same_v<Element, Fp8>;
    float scale = std::clamp(peak_of(x, size) / (FP8 ? 448 : 127), 1e-20f, 1e20f);
    noted = scale * (FP8 ? FP8_SHORTFALL : 1);
    return 1 / scale;
}

template <class Element>
void store_head(const float* key, const float* value, const Cache<Element>& cache, long head, long within) {
    long size = cache.size;
    float key_factor = 1, value_factor = 1;
    if constexpr (SCALED<Element>) {
        key_factor = fit_scale<Element>(key, size, cache.key_scales(head)[within]);
        value_factor = fit_scale<Element>(value, size, cache.value_scales(head)[within]);
    }
    Element *keys = cache.keys_of(head), *values = cache.values_of(head), part[WIDTH];
    for (long i = 0; i < size; i += WIDTH) {
        narrow(load(key + i, size - i) * key_factor, part);
        for (int lane = 0; lane < WIDTH; lane++) keys[(i + lane) * BLOCK + within] = part[lane];
        narrow(load(value + i, size - i) * value_factor, part);
        std::copy_n(part, WIDTH, values + (i / PANEL * BLOCK + within) * PANEL + i % PANEL);
    }
}

// A row of qkv is [queries | keys | values]. The queries are rotated in place.
template <class Element>
void rotate_and_store(Pool& pool, const Batch& batch, Rows qkv, const Rotation& rotation, const Cache<Element>& cache) {
    long size = cache.size;
    for_each_row(pool, batch.rows, (cache.heads + 2 * cache.kv_heads) * size, [&](long row) {
        long position = batch.positions[row], block = batch.table(row)[position / BLOCK];
        for (long head = 0; head < cache.heads + cache.kv_heads; head++) {
            float* x = qkv[row] + head * size;
            if (auto scale = head < cache.heads ? rotation.query_scale : rotation.key_scale)
                normalize(x, {scale, nullptr, rotation.epsilon}, size, x);
            rotate(x, rotation.angles + position * rotation.width, rotation.width);
        }
        for (long head = 0; head < cache.kv_heads; head++) {
            const float* key = qkv[row] + (cache.heads + head) * size;
            store_head(key, key + cache.kv_heads * size, cache, cache.head(block, head), position % BLOCK);
        }
    });
}
