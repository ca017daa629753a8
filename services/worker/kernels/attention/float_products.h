// Attention's two matrix products in fp32, for a KV cache of fp16, int8 or fp8.
#pragma once

#include "attention/pages.h"
#include "simd/tile.h"

// Holds the queries of one task, in the thread's scratch memory.
template <class Element>
class FloatProducts {
public:
    FloatProducts(const KVCache<Element>& cache, long num_queries)
        : cache(cache), queries{thread_scratch<struct ScaledQueries>(num_queries * cache.head_dim), cache.head_dim} {}

    void set_query(long query, const float* head, float scale) {
        for (long i = 0; i < cache.head_dim; i++) {
            queries[query][i] = head[i] * scale;
        }
    }

    // Must be called for a split before its tiles. A latent cache's pages are then copied into the values' layout.
    void begin_split(Pages pages) {
        if (!cache.is_latent()) return;
        long page_size = cache.padded_head_dim() * BLOCK_SIZE;
        latent_values = thread_scratch<struct LatentValues, Element>(pages.count * page_size);
        for (long page = 0; page < pages.count; page++) {
            for (long offset = 0; offset < page_size; offset += PANEL_WIDTH * BLOCK_SIZE) {
                transpose(cache.page_keys(pages.indices[page]) + offset, latent_values + page * page_size + offset);
            }
        }
    }

    // scores = queries * keys^T
    template <int NUM_ROWS>
    INLINE void multiply_keys(long first_query, Pages pages, Rows scores) const {
        constexpr long NUM_PANELS = num_tile_panels(NUM_ROWS);
        for (long first_page = 0; first_page < pages.count; first_page += NUM_PANELS) {
            PanelInput<Element> panels[NUM_PANELS];
            for (long page = first_page; page < first_page + NUM_PANELS; page++) {
                Prefetch prefetch{pages.after_keys(cache, page), PANEL_ROW_BYTES};
                panels[page - first_page] = {cache.page_keys(pages.clamped(page)), prefetch};
            }
            Tile<NUM_ROWS, NUM_PANELS> tile;
            tile.accumulate(queries.starting_at(first_query), cache.head_dim, [&](long i) { return panels[i]; });
            tile.store_to(scores.starting_at(0, first_page * BLOCK_SIZE));
        }
        apply_kv_scales<NUM_ROWS>(scores, pages, [&](long page) { return cache.key_scales(page); });
    }

    // out = weights * values, which overwrites `weights`.
    template <int NUM_ROWS>
    INLINE void multiply_values(Rows weights, Pages pages, Rows out) const {
        constexpr long NUM_PANELS = num_tile_panels(NUM_ROWS);
        apply_kv_scales<NUM_ROWS>(weights, pages, [&](long page) { return cache.value_scales(page); });
        for (long column = 0; column < cache.head_dim; column += NUM_PANELS * PANEL_WIDTH) {
            Tile<NUM_ROWS, NUM_PANELS> tile;
            for (long page = 0; page < pages.count; page++) {
                const Element* values = cache.is_latent() ? latent_values + page * cache.padded_head_dim() * BLOCK_SIZE
                                                          : cache.page_values(pages.indices[page]);
                const Element* upcoming = pages.after_values(cache, page);
                tile.accumulate(weights.starting_at(0, page * BLOCK_SIZE), BLOCK_SIZE, [&](long panel) {
                    long offset = cache.value_panel_offset(column + panel * PANEL_WIDTH);
                    return PanelInput<Element>{values + offset, {upcoming + offset, PANEL_ROW_BYTES}};
                });
            }
            tile.store_to(out.starting_at(0, column));
        }
    }

private:
    static constexpr long PANEL_ROW_BYTES = PANEL_WIDTH * sizeof(Element);

    // [PANEL_WIDTH][BLOCK_SIZE] to [BLOCK_SIZE][PANEL_WIDTH]
    static void transpose(const Element* __restrict from, Element* __restrict to) {
        for (long dim = 0; dim < PANEL_WIDTH; dim++) {
            for (long position = 0; position < BLOCK_SIZE; position++) {
                to[position * PANEL_WIDTH + dim] = from[dim * BLOCK_SIZE + position];
            }
        }
    }

    // The scales of an 8-bit cache belong to positions, so they are applied to the scores, not to keys and values.
    template <int NUM_ROWS>
    INLINE void apply_kv_scales(Rows scores, Pages pages, const auto& scales_of) const {
        if constexpr (HAS_KV_SCALES<Element>) {
            for (long row = 0; row < NUM_ROWS; row++) {
                for (long i = 0; i < pages.count * BLOCK_SIZE; i += NUM_LANES) {
                    const float* scales = scales_of(pages.indices[i / BLOCK_SIZE]) + i % BLOCK_SIZE;
                    store(scores[row] + i, load(scores[row] + i) * load(scales));
                }
            }
        }
    }

    KVCache<Element> cache;
    Rows queries;
    Element* latent_values = nullptr;  // [page of the split] in the thread's scratch memory
};
