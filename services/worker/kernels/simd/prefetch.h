// Prefetching the weights and the KV cache, which come from main memory.
//
// A core reads memory fastest as one sequential stream of which every line is prefetched.
#pragma once

#include "runtime/cpu_features.h"
#include "runtime/memory.h"
#include "simd/vec.h"

// L1 has few miss buffers, and more lines can be on their way to L2.
INLINE void prefetch_to_l2(const void* data) {
    __builtin_prefetch(data, /*rw=*/0, /*locality=*/2);
}

// How many bytes ahead a loop prefetches its stream.
struct StreamPrefetch {
    long l1_distance;
    long l2_distance = 0;  // 0 for no prefetch to L2

    // The loop is about to read `num_bytes` at `data`.
    INLINE void operator()(const void* data, long num_bytes) const {
#pragma GCC unroll 8
        for (long byte = 0; byte < num_bytes; byte += CACHE_LINE_BYTES) {
            const char* line = static_cast<const char*>(data) + byte;
            if (l2_distance != 0) prefetch_to_l2(line + l2_distance);
            __builtin_prefetch(line + l1_distance);
        }
    }
};

// For a loop that has much to compute, as with several rows.
constexpr StreamPrefetch THROUGH_L2{.l1_distance = 1024, .l2_distance = 8192};

// A single row does next to nothing but read, and CPUs differ in what serves that best. These are timed on Zen 4 and 5.
inline const StreamPrefetch INT12_ROW_PREFETCH{.l1_distance = is_zen4() ? 4096 : 8192};
inline const StreamPrefetch QUANTIZED_ROW_PREFETCH = is_zen4() ? THROUGH_L2 : StreamPrefetch{.l1_distance = 8192};
