// One layer's paged KV cache: its layout, and writing a token's key and value to it.
#pragma once

#include "runtime/batch.h"
#include "runtime/memory.h"
#include "simd/dtypes.h"

static_assert(BLOCK_SIZE == PANEL_WIDTH, "a block of keys is one panel");

// All caches but fp16 have a scale for each token's key and value in each head.
template <class Element>
constexpr bool HAS_KV_SCALES = !std::is_same_v<Element, Float16>;

// Keys and values are both stored as panels, so that both of attention's products are ordinary tiles.
// A page is one KV head's part of one block.
template <class Element>
struct KVCache {
    Element* keys;    // [block][KV head][padded_head_dim][BLOCK_SIZE]
    Element* values;  // [block][KV head][padded_head_dim / PANEL_WIDTH][BLOCK_SIZE][PANEL_WIDTH]
    float* scales;    // [block][KV head][keys | values][BLOCK_SIZE], or null
    long num_heads;
    long num_kv_heads;
    long head_dim;

    // In a latent cache the keys are also the values, and are stored once, in the keys' layout. It is never int16.
    bool is_latent() const { return values == keys; }

    long padded_head_dim() const { return round_up(head_dim, PANEL_WIDTH); }
    long page_index(long block, long kv_head) const { return block * num_kv_heads + kv_head; }
    Element* page_keys(long page) const { return keys + page * padded_head_dim() * BLOCK_SIZE; }
    Element* page_values(long page) const { return values + page * padded_head_dim() * BLOCK_SIZE; }
    float* key_scales(long page) const { return scales + page * 2 * BLOCK_SIZE; }
    float* value_scales(long page) const { return key_scales(page) + BLOCK_SIZE; }

    // Where the panel of a page's values from `column` on begins. Past the end of a head this repeats the last panel,
    // which fills up a tile. Nothing reads the sums from a repeat.
    long value_panel_offset(long column) const {
        return std::min(column, padded_head_dim() - PANEL_WIDTH) * BLOCK_SIZE;
    }
};

// Chooses the scale of one 8-bit key or value, and writes it to `stored_scale`. Returns the factor that brings `x` into
// the range of Element. The scale is finite whatever `x` holds.
template <class Element>
float choose_kv_scale(const float* x, long head_dim, float& stored_scale) {
    constexpr bool IS_FP8 = std::is_same_v<Element, Float8>;
    constexpr float MAX_CODE = IS_FP8 ? FP8_MAX : INT8_MAX;
    constexpr float CORRECTION = IS_FP8 ? FP8_SCALE_CORRECTION : 1;
    constexpr float MIN_SCALE = 1e-20f;
    constexpr float MAX_SCALE = 1e20f;
    float scale = std::clamp(abs_max(x, head_dim) / MAX_CODE, MIN_SCALE, MAX_SCALE);
    stored_scale = scale * CORRECTION;
    return 1 / scale;
}

template <class Element>
void write_kv(const float* key, const float* value, const KVCache<Element>& cache, long page, long block_offset) {
    long head_dim = cache.head_dim;
    float key_factor = 1;
    float value_factor = 1;
    if constexpr (HAS_KV_SCALES<Element>) {
        key_factor = choose_kv_scale<Element>(key, head_dim, cache.key_scales(page)[block_offset]);
        value_factor = choose_kv_scale<Element>(value, head_dim, cache.value_scales(page)[block_offset]);
    }
    Element* keys = cache.page_keys(page);
    Element* values = cache.page_values(page);
    Element converted[NUM_LANES];
    for (long i = 0; i < head_dim; i += NUM_LANES) {
        convert_to(converted, load(key + i, head_dim - i) * key_factor);
        for (int lane = 0; lane < NUM_LANES; lane++) {
            keys[(i + lane) * BLOCK_SIZE + block_offset] = converted[lane];
        }
        if (cache.is_latent()) continue;
        convert_to(converted, load(value + i, head_dim - i) * value_factor);
        long panel_row = i / PANEL_WIDTH * BLOCK_SIZE + block_offset;
        std::copy_n(converted, NUM_LANES, values + panel_row * PANEL_WIDTH + i % PANEL_WIDTH);
    }
}
