// The part of the KV cache that attention reads at a time.
#pragma once

#include "attention/kv_cache.h"

constexpr long SPLIT_SIZE = 256;  // positions
constexpr long PAGES_PER_SPLIT = SPLIT_SIZE / BLOCK_SIZE;

// The pages of one split that a tile of queries reads: first their keys, and then their values.
struct Pages {
    static constexpr long PREFETCH_DISTANCE = 4;  // pages

    const long* indices;
    long count;
    bool are_cold;  // whether this tile is the first to read them

    // Past the end this repeats the last page, which fills up a tile. Nothing reads the sums from a repeat.
    long clamped(long i) const { return indices[std::min(i, count - 1)]; }

    // What to prefetch while the keys of page `i` are read. The last pages of keys prefetch the first of values.
    template <class Element>
    const Element* after_keys(const KVCache<Element>& cache, long i) const {
        if (i + PREFETCH_DISTANCE < count) return cache.page_keys(indices[i + PREFETCH_DISTANCE]);
        return cache.page_values(clamped(i % PREFETCH_DISTANCE));
    }

    template <class Element>
    const Element* after_values(const KVCache<Element>& cache, long i) const {
        return cache.page_values(clamped(i + PREFETCH_DISTANCE));
    }
};
