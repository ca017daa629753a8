// bf16 weight matrices, compressed without loss to 12 bits a weight. Decode is bound by memory, and gains up to a
// third.
//
// The unit of compression is a slab: SLAB_K rows of one panel. Nearly all the weights of a slab lie within 16 exponents
// of its largest, so 4 bits of exponent above a base are enough. The rest are outliers, which are listed in full.
// Slabs are decompressed into L1 and then multiplied, which gives the same bits as a DenseWeight does.
#pragma once

#include "linear/dense.h"

struct Bf16In12Bits {
    static constexpr long SLAB_K = 64;
    static constexpr long SLAB_SIZE = SLAB_K * PANEL_WIDTH;
    static constexpr long PANEL_ROW_BYTES = PANEL_WIDTH * 12 / 8;
    static constexpr uint16_t MAGNITUDE_MASK = 0x7fff;

    // A code is a weight's bits less its slab's base: the sign, 4 bits of exponent and 7 of mantissa. Four vectors of
    // codes are stored in three, with the fourth spread over the unused bits 11 to 14 of the others.
    static constexpr uint16_t CODE_MASK = 0x87ff;
    static constexpr uint16_t MAX_CODE_MAGNITUDE = CODE_MASK & MAGNITUDE_MASK;
    static constexpr long WEIGHTS_PER_FOUR_VECS = 4 * sizeof(VecU16) / sizeof(BFloat16);

    struct SlabHeader {
        int32_t first_outlier;
        int32_t base;
    };

    struct Outlier {
        uint16_t index;  // within its slab
        uint16_t bits;
    };

    // [out_features / BLOCK_N][in_features / SLAB_K][panel][a slab's codes], so that a task reads one sequential
    // stream.
    char* codes;
    float* bias;  // [out_features], or null
    long out_features;
    long in_features;
    SlabHeader* slab_headers;  // one for each slab, and one more that ends the last slab's outliers
    Outlier* outliers;

    long slab_index(long n, long k) const {
        long panel = n / PANEL_WIDTH;
        long slab_row = panel / PANELS_PER_BLOCK_N * ceil_div(in_features, SLAB_K) + k / SLAB_K;
        return slab_row * PANELS_PER_BLOCK_N + panel % PANELS_PER_BLOCK_N;
    }

    char* slab_codes(long slab) const { return codes + slab * SLAB_K * PANEL_ROW_BYTES; }

    Bf16In12Bits select(long matrix_index) const {
        long first_slab = slab_index(matrix_index * out_features, 0);
        return {slab_codes(first_slab), bias, out_features, in_features, slab_headers + first_slab, outliers};
    }

    // Writes SLAB_SIZE weights to `out`, which must be aligned as a vector. `prefetch` advances with the panel's rows.
    INLINE void decompress_slab(long slab, BFloat16* out, Prefetch prefetch = {}) const {
        constexpr long ROWS_PER_FOUR_VECS = WEIGHTS_PER_FOUR_VECS / PANEL_WIDTH;
        constexpr long ROWS_PER_PREFETCH = 4;
        auto from = reinterpret_cast<const VecU16*>(slab_codes(slab));
        auto to = reinterpret_cast<VecU16*>(out);
        uint16_t base = slab_headers[slab].base;
        for (long i = 0; i < SLAB_SIZE; i += WEIGHTS_PER_FOUR_VECS) {
            // With the test of the stride in an `if` around this loop, GCC moves the prefetches out of line.
            for (long row = 0; prefetch.stride != 0 && row < ROWS_PER_FOUR_VECS; row += ROWS_PER_PREFETCH) {
                __builtin_prefetch(prefetch.bytes() + (i / PANEL_WIDTH + row) * prefetch.stride);
            }
            VecU16 first = from[0];
            VecU16 second = from[1];
            VecU16 third = from[2];
            to[0] = (first & CODE_MASK) + base;
            to[1] = (second & CODE_MASK) + base;
            to[2] = (third & CODE_MASK) + base;
            VecU16 low_bits = (first >> 11) & 0xf;
            VecU16 middle_bits = (second >> 7) & 0xf0;
            VecU16 high_bits_and_sign = (VecU16)((VecI16)(third << 1) >> 4) & 0x8700;
            to[3] = (low_bits | middle_bits | high_bits_and_sign) + base;
            from += 3;
            to += 4;
        }
        for (long i = slab_headers[slab].first_outlier; i < slab_headers[slab + 1].first_outlier; i++) {
            out[outliers[i].index].bits = outliers[i].bits;
        }
    }

    // The reverse of `decompress_slab`, for a slab whose header and the next one are filled.
    void compress_slab(long slab, const BFloat16* weights) const {
        uint16_t base = slab_headers[slab].base;
        long outlier = slab_headers[slab].first_outlier;
        for (long i = 0; outlier < slab_headers[slab + 1].first_outlier; i++) {
            if ((weights[i].bits & MAGNITUDE_MASK) < base) {
                outliers[outlier] = {.index = uint16_t(i), .bits = weights[i].bits};
                outlier++;
            }
        }
        auto from = reinterpret_cast<const VecU16*>(weights);
        auto to = reinterpret_cast<VecU16*>(slab_codes(slab));
        for (long i = 0; i < SLAB_SIZE; i += WEIGHTS_PER_FOUR_VECS) {
            auto code = [&](int v) { return (from[v] - base) & CODE_MASK; };
            VecU16 fourth = code(3);
            to[0] = code(0) | ((fourth & 0xf) << 11);
            to[1] = code(1) | ((fourth & 0xf0) << 7);
            to[2] = code(2) | ((fourth & 0x700) << 3) | ((fourth & 0x8000) >> 1);
            from += 4;
            to += 3;
        }
    }
};

// Calls `body(slab, weights, size_n, size_k)`, where `weights` is the slab's first element in the row-major source.
void for_each_slab(ThreadPool& pool, const UnpackedWeight& source, const Bf16In12Bits& matrix, const auto& body) {
    pool.parallel_for(ceil_div(source.out_features, PANEL_WIDTH), [&](long panel) {
        long n = panel * PANEL_WIDTH;
        long size_n = std::min<long>(PANEL_WIDTH, source.out_features - n);
        auto weights = static_cast<const BFloat16*>(source.data) + n * matrix.in_features;
        for (long k = 0; k < matrix.in_features; k += Bf16In12Bits::SLAB_K) {
            long size_k = std::min(Bf16In12Bits::SLAB_K, matrix.in_features - k);
            body(matrix.slab_index(n, k), weights + k, size_n, size_k);
        }
    });
}

// The first pass of packing, over zeroed headers. Sets each slab's base, and writes its number of outliers to the next
// header's `first_outlier`. The caller turns those numbers into offsets with a cumulative sum.
inline void count_outliers(ThreadPool& pool, const UnpackedWeight& source, const Bf16In12Bits& matrix) {
    for_each_slab(pool, source, matrix, [&](long slab, const BFloat16* weights, long size_n, long size_k) {
        auto for_each_magnitude = [&](const auto& body) {
            for (long n = 0; n < size_n; n++) {
                for (long k = 0; k < size_k; k++) {
                    body(int16_t(weights[n * matrix.in_features + k].bits & Bf16In12Bits::MAGNITUDE_MASK));
                }
            }
        };
        int16_t largest = 0;
        for_each_magnitude([&](int16_t magnitude) { largest = std::max(largest, magnitude); });
        int16_t base = std::max(0, largest - Bf16In12Bits::MAX_CODE_MAGNITUDE);
        int16_t num_outliers = 0;
        for_each_magnitude([&](int16_t magnitude) { num_outliers += magnitude < base ? 1 : 0; });
        matrix.slab_headers[slab].base = base;
        matrix.slab_headers[slab + 1].first_outlier = num_outliers;
    });
}

// The second pass, after `count_outliers`.
inline void pack_weight(ThreadPool& pool, const UnpackedWeight& source, const Bf16In12Bits& matrix) {
    for_each_slab(pool, source, matrix, [&](long slab, const BFloat16* from, long size_n, long size_k) {
        alignas(CACHE_LINE_BYTES) BFloat16 weights[Bf16In12Bits::SLAB_SIZE];
        BFloat16 padding{uint16_t(matrix.slab_headers[slab].base)};  // zeros would be outliers
        std::fill_n(weights, Bf16In12Bits::SLAB_SIZE, padding);
        transpose_to_panel(from, matrix.in_features, size_n, size_k, weights);
        matrix.compress_slab(slab, weights);
    });
}

inline void read_weight_row(const Bf16In12Bits& matrix, long n, float* out) {
    alignas(CACHE_LINE_BYTES) BFloat16 weights[Bf16In12Bits::SLAB_SIZE];
    for (long k = 0; k < matrix.in_features; k++) {
        long k_in_slab = k % Bf16In12Bits::SLAB_K;
        if (k_in_slab == 0) matrix.decompress_slab(matrix.slab_index(n, k), weights);
        out[k] = load_panel_element(weights + k_in_slab * PANEL_WIDTH, n % PANEL_WIDTH);
    }
}

inline Rows prepare_inputs(ThreadPool&, Rows x, const std::vector<RowBlock>&, const Bf16In12Bits&) {
    return x;
}

// The rows of each panel that are decompressed at a time, and stay in L1 while all the tiles pass.
constexpr long MAX_DECOMPRESSED_K = 3 * Bf16In12Bits::SLAB_K;

// out = initial + x * panels. The prefetches go in the order of memory, which keeps the hardware prefetcher running.
template <int NUM_ROWS, int NUM_PANELS>
NOINLINE void multiply_tile(Rows x, long size_k, const BFloat16* panels, const char* prefetch_address,
                            long prefetch_stride, Rows initial, Rows out) {
    Tile<NUM_ROWS, NUM_PANELS> tile;
    tile.load_from(initial);
    tile.accumulate(x, size_k, [&](long panel) {
        // Two neighbouring panels prefetch the same address.
        Prefetch prefetch{prefetch_address + panel / 2 * 2 * prefetch_stride, NUM_PANELS * prefetch_stride};
        return PanelInput<BFloat16>{panels + panel * MAX_DECOMPRESSED_K * PANEL_WIDTH, prefetch};
    });
    tile.store_to(out);
}

// Each tile prefetches its share of the codes that come next. With few rows the limit is memory, which must never be
// idle, so only one slab of each panel is decompressed at a time, and half the prefetches are made meanwhile.
inline void multiply_block(Rows x, long num_rows, const Bf16In12Bits& matrix, Rows out, long first_n) {
    constexpr long SLAB_K = Bf16In12Bits::SLAB_K;
    constexpr long MAX_MEMORY_BOUND_ROWS = 4;
    constexpr long HEADERS_PER_LINE = CACHE_LINE_BYTES / sizeof(Bf16In12Bits::SlabHeader);
    constexpr long OUTLIER_PREFETCH_DISTANCE = 8;
    alignas(CACHE_LINE_BYTES) BFloat16 panels[PANELS_PER_BLOCK_N][MAX_DECOMPRESSED_K * PANEL_WIDTH];

    bool is_memory_bound = num_rows <= MAX_MEMORY_BOUND_ROWS;
    long decompress_prefetch_stride = is_memory_bound ? Bf16In12Bits::PANEL_ROW_BYTES / 2 : 0;
    long slab = matrix.slab_index(first_n, 0);
    long num_tiles = ceil_div(num_rows, MAX_TILE_ROWS);
    long tile_prefetch_stride = ceil_div(Bf16In12Bits::PANEL_ROW_BYTES - decompress_prefetch_stride, num_tiles);
    long first_k = 0;
    while (first_k < matrix.in_features) {
        long size_k = std::min(is_memory_bound ? SLAB_K : MAX_DECOMPRESSED_K, matrix.in_features - first_k);
        long num_slabs_ahead = (ceil_div(size_k, SLAB_K) + 1) * PANELS_PER_BLOCK_N;
        const char* prefetch_address = matrix.slab_codes(slab + num_slabs_ahead);
        for (long k = 0; k < size_k; k += SLAB_K) {
            for (auto& panel : panels) {
                matrix.decompress_slab(slab++, panel + k * PANEL_WIDTH, {prefetch_address, decompress_prefetch_stride});
                prefetch_address += decompress_prefetch_stride * SLAB_K;
            }
        }
        __builtin_prefetch(matrix.slab_headers + slab + HEADERS_PER_LINE);
        __builtin_prefetch(matrix.slab_headers + slab + 2 * HEADERS_PER_LINE);
        __builtin_prefetch(matrix.outliers + matrix.slab_headers[slab].first_outlier + OUTLIER_PREFETCH_DISTANCE);

        for_each_tile(num_rows, [&](long row, auto tile_rows) {
            constexpr int NUM_PANELS = num_tile_panels(tile_rows);
            for (long panel = 0; panel < PANELS_PER_BLOCK_N; panel += NUM_PANELS) {
                long n = first_n + panel * PANEL_WIDTH;
                Rows sums = out.starting_at(row, n);
                Rows initial = first_k != 0 ? sums : bias_or_zeros(matrix.bias, n);
                multiply_tile<tile_rows, NUM_PANELS>(x.starting_at(row, first_k), size_k, panels[panel],
                                                     prefetch_address, tile_prefetch_stride, initial, sums);
                prefetch_address += NUM_PANELS * tile_prefetch_stride * size_k;
            }
        });
        first_k += size_k;
    }
}
