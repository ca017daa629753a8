// Prefetching the weights and the KV cache, which come from main memory.
//
// A core reads memory fastest as one sequential stream of which every line is prefetched.
#pragma once

#include "simd/memory.h"
#include "simd/vec.h"

// L1 has few miss buffers, and more lines can be on their way to L2.
INLINE void prefetch_to_l2(const void* data) {
    __builtin_prefetch(data, /*rw=*/0, /*locality=*/2);
}

// For a loop that is about to read `num_bytes` of its stream at `data`, and that does next to nothing but read.
INLINE void prefetch_stream(const void* data, long num_bytes) {
    constexpr long DISTANCE_BYTES = 8192;
#pragma GCC unroll 8
    for (long byte = 0; byte < num_bytes; byte += CACHE_LINE_BYTES) {
        __builtin_prefetch(static_cast<const char*>(data) + byte + DISTANCE_BYTES);
    }
}

// The same for a loop that also has much to compute.
INLINE void prefetch_stream_through_l2(const void* data, long num_bytes) {
    constexpr long L2_DISTANCE_BYTES = 8192;
    constexpr long L1_DISTANCE_BYTES = 1024;
#pragma GCC unroll 8
    for (long byte = 0; byte < num_bytes; byte += CACHE_LINE_BYTES) {
        prefetch_to_l2(static_cast<const char*>(data) + byte + L2_DISTANCE_BYTES);
        __builtin_prefetch(static_cast<const char*>(data) + byte + L1_DISTANCE_BYTES);
    }
}
