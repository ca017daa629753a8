// Attention's two matrix products in 16-bit integers. The sums are exact, so a tile's shape changes no bit.
#pragma once

#include "attention/int16_cache.h"
#include "attention/pages.h"
#include "simd/prefetch.h"
#include "simd/tile.h"

// Holds the queries of one task, in the thread's scratch memory.
class Int16Products {
public:
    Int16Products(const KVCache<int16_t>& cache, long num_queries)
        : cache(cache),
          query_codes(thread_scratch<Int16Products, int16_t>(num_queries * cache.padded_head_dim())),
          query_scales(thread_scratch<Int16Products, float>(num_queries)) {}

    void set_query(long query, const float* head, float scale) {
        int16_t* codes = query_codes + query * cache.padded_head_dim();
        float norm = euclidean_norm(head, cache.head_dim);
        query_scales[query] = round_head(head, cache.head_dim, norm, MAX_NORM, codes) * scale;
    }

    void begin_split(Pages) {}

    // scores = queries * keys^T
    template <int NUM_ROWS>
    INLINE void multiply_keys(long first_query, Pages pages, Rows scores) const {
        for (long page = 0; page < pages.count; page += num_tile_panels(NUM_ROWS)) {
            multiply_key_tile<NUM_ROWS>(first_query, pages, page, scores.starting_at(0, page * BLOCK_SIZE));
        }
    }

    // out = weights * values, which overwrites `weights`.
    template <int NUM_ROWS>
    INLINE void multiply_values(Rows weights, Pages pages, Rows out) const {
        alignas(CACHE_LINE_BYTES) int16_t codes[NUM_ROWS * SPLIT_SIZE];
        float scales[NUM_ROWS];
        for (int row = 0; row < NUM_ROWS; row++) {
            scales[row] = round_weights(weights[row], pages, codes + row * SPLIT_SIZE);
        }
        for (long column = 0; column < cache.head_dim; column += num_tile_panels(NUM_ROWS) * PANEL_WIDTH) {
            multiply_value_tile<NUM_ROWS>(codes, scales, pages, column, out.starting_at(0, column));
        }
    }

private:
    template <int NUM_PANELS>
    struct Panels {
        const int16_t* data[NUM_PANELS];
        const int16_t* upcoming[NUM_PANELS];
        bool are_cold;
    };

    // sums += x[NUM_ROWS][k and k + 1] * panels[k and k + 1]
    template <int NUM_ROWS, int NUM_VECS, int NUM_PANELS>
    static INLINE void accumulate_pair(VecI32 (&sums)[NUM_ROWS][NUM_VECS], const int16_t* x, long x_stride,
                                       const Panels<NUM_PANELS>& panels, long k) {
        if (panels.are_cold) {
#pragma GCC unroll 4
            for (int panel = 0; panel < NUM_PANELS; panel++) {
                prefetch_to_l2(panels.upcoming[panel] + k * PANEL_WIDTH);
            }
        }
        VecI16 codes[NUM_VECS];
#pragma GCC unroll 16
        for (int v = 0; v < NUM_VECS; v++) {
            long n = v % VECS_PER_PANEL * NUM_LANES;
            codes[v] = load<VecI16>(panels.data[v / VECS_PER_PANEL] + k * PANEL_WIDTH + index_in_int16_panel(0, n));
        }
#pragma GCC unroll 8
        for (int row = 0; row < NUM_ROWS; row++) {
            VecI16 inputs = InEveryLane{x + row * x_stride + k};
#pragma GCC unroll 16
            for (int v = 0; v < NUM_VECS; v++) {
                dot_accumulate(sums[row][v], inputs, codes[v]);
            }
        }
    }

    template <int NUM_ROWS>
    NOINLINE void multiply_key_tile(long first_query, Pages pages, long first_page, Rows scores) const {
        constexpr int NUM_PANELS = num_tile_panels(NUM_ROWS);
        constexpr int NUM_VECS = NUM_PANELS * VECS_PER_PANEL;
        long head_dim = cache.padded_head_dim();
        Panels<NUM_PANELS> keys{.are_cold = pages.are_cold};
        const float* key_scales[NUM_PANELS];
#pragma GCC unroll 4
        for (int panel = 0; panel < NUM_PANELS; panel++) {
            long page = pages.clamped(first_page + panel);
            keys.data[panel] = cache.page_keys(page);
            key_scales[panel] = cache.key_scales(page);
            if (pages.are_cold) {
                keys.upcoming[panel] = pages.after_keys(cache, first_page + panel);
                __builtin_prefetch(cache.key_scales(page));
                __builtin_prefetch(cache.value_scales(page));
            }
        }
        VecI32 sums[NUM_ROWS][NUM_VECS] = {};
        for (long k = 0; k < head_dim; k += 2) {
            accumulate_pair(sums, query_codes + first_query * head_dim, head_dim, keys, k);
        }
#pragma GCC unroll 16
        for (int v = 0; v < NUM_VECS; v++) {
            VecF32 scales = load(key_scales[v / VECS_PER_PANEL] + v % VECS_PER_PANEL * NUM_LANES);
#pragma GCC unroll 8
            for (int row = 0; row < NUM_ROWS; row++) {
                store(scores[row] + v * NUM_LANES, to_float(sums[row][v]) * scales * query_scales[first_query + row]);
            }
        }
    }

    template <int NUM_ROWS>
    NOINLINE void multiply_value_tile(const int16_t* weight_codes, const float* weight_scales, Pages pages, long column,
                                      Rows out) const {
        constexpr int NUM_PANELS = num_tile_panels(NUM_ROWS);
        constexpr int NUM_VECS = NUM_PANELS * VECS_PER_PANEL;
        VecI32 sums[NUM_ROWS][NUM_VECS] = {};
        for (long page = 0; page < pages.count; page++) {
            Panels<NUM_PANELS> values{.are_cold = pages.are_cold};
#pragma GCC unroll 4
            for (int panel = 0; panel < NUM_PANELS; panel++) {
                long offset = cache.value_panel_offset(column + panel * PANEL_WIDTH);
                values.data[panel] = cache.page_values(pages.indices[page]) + offset;
                values.upcoming[panel] = pages.after_values(cache, page) + offset;
            }
#pragma GCC unroll 1
            for (long k = 0; k < BLOCK_SIZE; k += 2) {
                accumulate_pair(sums, weight_codes + page * BLOCK_SIZE, SPLIT_SIZE, values, k);
            }
        }
#pragma GCC unroll 8
        for (int row = 0; row < NUM_ROWS; row++) {
#pragma GCC unroll 16
            for (int v = 0; v < NUM_VECS; v++) {
                store(out[row] + v * NUM_LANES, to_float(sums[row][v]) * weight_scales[row]);
            }
        }
    }

    // Rounds one query's weights, times the scales of their values, and returns the scale of the codes.
    NOINLINE float round_weights(float* weights, Pages pages, int16_t* codes) const {
        constexpr float MIN_SCALE = 1e-30f;  // for a query that sees none of these positions
        long num_weights = pages.count * BLOCK_SIZE;
        VecF32 maxima{};
        VecF32 sums{};
        for (long page = 0; page < pages.count; page++) {
            for (long i = 0; i < BLOCK_SIZE; i += NUM_LANES) {
                float* at = weights + page * BLOCK_SIZE + i;
                VecF32 scaled = load(at) * load(cache.value_scales(pages.indices[page]) + i);
                store(at, scaled);
                maxima = max(scaled, maxima);
                sums += scaled;
            }
        }
        float scale = std::max({reduce_max(maxima) / INT16_MAX, reduce_sum(sums) / MAX_WEIGHT_SUM, MIN_SCALE});
        float inverse_scale = 1 / scale;
        for (long i = 0; i < num_weights; i += NUM_LANES) {
            store_int16(codes + i, load(weights + i) * inverse_scale);
        }
        return scale;
    }

    KVCache<int16_t> cache;
    int16_t* query_codes;  // [query][padded_head_dim]
    float* query_scales;
};
