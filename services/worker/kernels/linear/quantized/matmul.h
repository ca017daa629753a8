// The product of activations and a QuantizedWeight, which is never dequantized in memory.
//
// A step's products are summed exactly, and the steps are added as floats, in the order of k. So a row has the same
// bits in a tile of any shape. Here a row is one term of the inputs.
#pragma once

#include <bit>

#include "linear/quantized/inputs.h"
#include "linear/quantized/packing.h"
#include "linear/totals.h"
#include "simd/prefetch.h"

constexpr int MAX_FEW_ROWS = 4;  // So few rows, as in decode, are bound by memory.
constexpr int STRIPS_PER_TILE = FULL_TILE_PANELS * VECS_PER_PANEL;

INLINE VecF32 add_step(VecF32 total, VecI32 sums, const GroupParams& weights, bool has_offsets,
                       const InputStep& inputs) {
    if (has_offsets) total = fma(weights.offset, broadcast(inputs.sum), total);
    return fma(to_float(sums), weights.scale * inputs.scale, total);
}

// A step's index, shifted right by this, is its group's.
inline int steps_per_group_log2(const QuantizedWeight& matrix) {
    return std::countr_zero(unsigned(matrix.format.group_size / step_columns(matrix)));
}

// Reads one strip as a sequential stream, and unpacks it in registers. `totals` is [row][BLOCK_N].
template <int NUM_ROWS, class Codes, long STEP_COLUMNS>
NOINLINE void multiply_strip(QuantizedInputs x, const QuantizedWeight& matrix, long n, VecU8 codebook, float* totals) {
    using Dot = typename Codes::template Dot<STEP_COLUMNS>;
    constexpr long VECS_PER_STEP = STEP_COLUMNS / COLUMNS_PER_VEC;
    constexpr long STEPS_PER_PACKET = PACKET_COLUMNS / STEP_COLUMNS;
    const StreamPrefetch prefetch = NUM_ROWS == 1 ? QUANTIZED_ROW_PREFETCH : THROUGH_L2;
    int group_shift = steps_per_group_log2(matrix);
    bool has_offsets = matrix.format.has_offsets();
    for (long chunk = 0; chunk < matrix.num_chunks; chunk++) {
        const ChunkLayout& layout = matrix.layout(chunk);
        const char* packed = matrix.chunk_data(n, chunk);
        prefetch(packed, layout.packets);
        ChunkParams params;
        decode_params(matrix.format, layout, packed, params);
        const auto* inputs = x.terms_of<typename Dot::Input>(chunk);
        VecF32 row_totals[NUM_ROWS];
#pragma GCC unroll 4
        for (int row = 0; row < NUM_ROWS; row++) {
            row_totals[row] = load(totals + row * BLOCK_N);
        }
        auto packet = reinterpret_cast<const VecU16*>(packed + layout.packets);
        long num_steps = layout.num_columns / STEP_COLUMNS;
        for (long first_step = 0; first_step < num_steps; first_step += STEPS_PER_PACKET, packet += Codes::BITS) {
            prefetch(packet, Codes::BITS * sizeof(VecU16));
#pragma GCC unroll 2
            for (int step_in_packet = 0; step_in_packet < STEPS_PER_PACKET; step_in_packet++) {
                long step = first_step + step_in_packet;
                VecI32 sums[NUM_ROWS];
#pragma GCC unroll 4
                for (int row = 0; row < NUM_ROWS; row++) {
                    sums[row] = Dot::start(inputs[row].steps[step].zero_product);
                }
#pragma GCC unroll 8
                for (int vec = 0; vec < VECS_PER_STEP; vec++) {
                    VecU8 values = Codes::values(packet, step_in_packet * VECS_PER_STEP + vec, codebook);
#pragma GCC unroll 2
                    for (int part = 0; part < Dot::NUM_PARTS; part++) {
#pragma GCC unroll 4
                        for (int row = 0; row < NUM_ROWS; row++) {
                            InEveryLane row_inputs = inputs[row].broadcast(step * VECS_PER_STEP + vec, part);
                            Dot::accumulate(sums[row], row_inputs, Dot::part(values, part));
                        }
                    }
                }
                const GroupParams& group = params[step >> group_shift];
#pragma GCC unroll 4
                for (int row = 0; row < NUM_ROWS; row++) {
                    const InputStep& row_step = inputs[row].steps[step];
                    VecI32 row_sums = Dot::total(sums[row], row_step.zero_product);
                    row_totals[row] = add_step(row_totals[row], row_sums, group, has_offsets, row_step);
                }
            }
        }
#pragma GCC unroll 4
        for (int row = 0; row < NUM_ROWS; row++) {
            store(totals + row * BLOCK_N, row_totals[row]);
        }
    }
}

// One chunk of STRIPS_PER_TILE strips, unpacked.
struct UnpackedStrips {
    UnpackedChunk strips[STRIPS_PER_TILE];
    long num_steps;
    long vecs_per_step;
    int group_shift;
    long strip_bytes;  // of the packed matrix
};

// `prefetch` covers the first strip, and advances with each step.
template <int NUM_ROWS, class Dot, bool HAS_OFFSETS>
NOINLINE void multiply_unpacked_strips(const InputChunk<typename Dot::Input>* inputs, const UnpackedStrips& weights,
                                       Prefetch prefetch, float* totals) {
    long vec = 0;
    for (long step = 0; step < weights.num_steps; step++) {
        for (long byte = 0; byte < prefetch.stride; byte += CACHE_LINE_BYTES) {
#pragma GCC unroll 4
            for (int strip = 0; strip < STRIPS_PER_TILE; strip++) {
                prefetch_to_l2(prefetch.bytes() + step * prefetch.stride + byte + strip * weights.strip_bytes);
            }
        }
        auto zero_product = [&](int row) { return HAS_OFFSETS ? 0 : inputs[row].steps[step].zero_product; };
        VecI32 sums[NUM_ROWS][STRIPS_PER_TILE];
#pragma GCC unroll 8
        for (int row = 0; row < NUM_ROWS; row++) {
#pragma GCC unroll 4
            for (int strip = 0; strip < STRIPS_PER_TILE; strip++) {
                sums[row][strip] = Dot::start(zero_product(row));
            }
        }

        long end_vec = vec + weights.vecs_per_step;
        do {
#pragma GCC unroll 2
            for (int part = 0; part < Dot::NUM_PARTS; part++) {
                VecU8 values[STRIPS_PER_TILE];
#pragma GCC unroll 4
                for (int strip = 0; strip < STRIPS_PER_TILE; strip++) {
                    values[strip] = Dot::part(weights.strips[strip].values[vec], part);
                }
#pragma GCC unroll 8
                for (int row = 0; row < NUM_ROWS; row++) {
                    typename Dot::InputVec row_inputs = inputs[row].broadcast(vec, part);
#pragma GCC unroll 4
                    for (int strip = 0; strip < STRIPS_PER_TILE; strip++) {
                        Dot::accumulate(sums[row][strip], row_inputs, values[strip]);
                    }
                }
            }
        } while (++vec < end_vec);

#pragma GCC unroll 4
        for (int strip = 0; strip < STRIPS_PER_TILE; strip++) {
            const GroupParams params = weights.strips[strip].params[step >> weights.group_shift];
#pragma GCC unroll 8
            for (int row = 0; row < NUM_ROWS; row++) {
                float* total = totals + row * BLOCK_N + strip * NUM_LANES;
                VecI32 row_sums = Dot::total(sums[row][strip], zero_product(row));
                store(total, add_step(load(total), row_sums, params, HAS_OFFSETS, inputs[row].steps[step]));
                // Without this barrier, the compiler moves the totals to registers, and spills the sums.
                asm volatile("" ::: "memory");
            }
        }
    }
}

using UnpackChunk = void (*)(const QuantizedWeight&, long n, long chunk, VecU8 codebook, UnpackedChunk&);

// Many rows, as in prefill, are bound by arithmetic. A chunk is unpacked into L1, where all the tiles read it. Each
// tile prefetches its share of the next chunk.
template <class Dot>
NOINLINE void multiply_many_rows(QuantizedInputs x, long num_rows, const QuantizedWeight& matrix, UnpackChunk unpack,
                                 long first_n, float* totals) {
    VecU8 codebook = matrix.format.codebook_vector();
    long num_tiles = ceil_div(num_rows, MAX_TILE_ROWS);
    UnpackedStrips weights;
    weights.vecs_per_step = step_columns(matrix) / COLUMNS_PER_VEC;
    weights.group_shift = steps_per_group_log2(matrix);
    weights.strip_bytes = matrix.strip_bytes();
    for (long chunk = 0; chunk < matrix.num_chunks; chunk++) {
        long num_vecs = matrix.layout(chunk).num_columns / COLUMNS_PER_VEC;
        weights.num_steps = num_vecs / weights.vecs_per_step;
        long bytes_per_step = ceil_div(matrix.full_chunk.end, num_tiles * weights.num_steps);
        for (long n = first_n; n < first_n + BLOCK_N; n += STRIPS_PER_TILE * NUM_LANES) {
            for (int strip = 0; strip < STRIPS_PER_TILE; strip++) {
                unpack(matrix, n + strip * NUM_LANES, chunk, codebook, weights.strips[strip]);
            }
            bool is_last_chunk = chunk + 1 == matrix.num_chunks;
            const char* upcoming = is_last_chunk ? matrix.chunk_data(n + BLOCK_N, 0) : matrix.chunk_data(n, chunk + 1);
            for_each_tile(num_rows, [&](long row, auto tile_rows) {
                auto multiply = matrix.format.has_offsets() ? multiply_unpacked_strips<tile_rows, Dot, true>
                                                            : multiply_unpacked_strips<tile_rows, Dot, false>;
                multiply(x.terms_of<typename Dot::Input>(chunk) + row, weights, {upcoming, bytes_per_step},
                         totals + row * BLOCK_N + (n - first_n));
                upcoming += bytes_per_step * weights.num_steps;
            });
        }
    }
}

// Calls `body(codes, step_columns)` with the matrix's Codes, and its step as a compile-time constant.
INLINE void visit_format(const QuantizedWeight& matrix, const auto& body) {
    visit_codes(matrix.format.code_type, [&](auto codes) {
        if (step_columns(matrix) == MIN_GROUP_SIZE) return body(codes, std::integral_constant<long, MIN_GROUP_SIZE>{});
        body(codes, std::integral_constant<long, PACKET_COLUMNS>{});
    });
}

inline void multiply_panel(QuantizedInputs x, long num_rows, const QuantizedWeight& matrix, Rows out, long first_n) {
    Totals totals(num_rows, PANEL_WIDTH, x.terms_per_row);
    VecU8 codebook = matrix.format.codebook_vector();
    for_each_tile<MAX_FEW_ROWS>(num_rows * x.terms_per_row, [&](long term, auto tile_rows) {
        constexpr int NUM_ROWS = tile_rows;
        decltype(&multiply_strip<1, Codes<4>, PACKET_COLUMNS>) multiply = nullptr;
        visit_format(matrix, [&]<class Codes>(Codes, auto step) { multiply = multiply_strip<NUM_ROWS, Codes, step>; });
        for (long n = 0; n < PANEL_WIDTH; n += NUM_LANES) {
            multiply(x.starting_at_term(term), matrix, first_n + n, codebook, totals[term] + n);
        }
    });
    totals.write(out, matrix.bias, first_n);
}

inline void multiply_block(QuantizedInputs x, long num_rows, const QuantizedWeight& matrix, Rows out, long first_n) {
    long num_terms = num_rows * x.terms_per_row;
    if (num_terms <= MAX_FEW_ROWS) {
        for (long n = first_n; n < first_n + BLOCK_N; n += PANEL_WIDTH) {
            multiply_panel(x, num_rows, matrix, out, n);
        }
        return;
    }
    Totals totals(num_rows, BLOCK_N, x.terms_per_row);
    visit_format(matrix, [&]<class Codes>(Codes, auto step) {
        using Dot = typename Codes::template Dot<step>;
        multiply_many_rows<Dot>(x, num_terms, matrix, unpack_chunk<Codes>, first_n, totals[0]);
    });
    totals.write(out, matrix.bias, first_n);
}
