// bf16 matrices in 12 bits for each weight, with no loss. Few rows are bound by memory, and so gain up to a third.
//
// Nearly all the weights of a slab lie within 16 exponents of its largest, so 4 bits of exponent over a base do. The
// others are listed whole, as patches. A stretch is unpacked into L1, and then gives the bits of a Dense matrix.
#pragma once

#include "dense.h"

struct Compact {
    static constexpr long DEPTH = 64, ROW_BYTES = PANEL * 3 / 2, SLAB = DEPTH * PANEL;  // a slab is DEPTH panel rows

    // A code is a weight less its base, and has only these bits. Three vectors hold a code in each lane, and a fourth
    // in their gaps.
    static constexpr uint16_t CODE_BITS = 0x87ff;
    static constexpr long LANES = sizeof(Words) / sizeof(BFloat);

    struct Head { int32_t first_patch, base; };
    struct Patch { uint16_t place, bits; };

    char* panels;  // [piece][inputs / DEPTH][panel][a slab's codes], so that a piece is one stream
    float* bias;
    long outputs, inputs;
    Head* heads;  // of each slab, and one more
    Patch* patches;

    long slab(long column, long depth) const {
        long panel = column / PANEL;
        return (panel / MOST_PANELS * ceil_div(inputs, DEPTH) + depth / DEPTH) * MOST_PANELS + panel % MOST_PANELS;
    }

    char* codes(long slab) const { return panels + slab * DEPTH * ROW_BYTES; }

    Compact operator[](long choice) const {
        long first = slab(choice * outputs, 0);
        return {codes(first), bias, outputs, inputs, heads + first, patches};
    }

    INLINE void unpack(long slab, BFloat* out, Ahead ahead = {}) const {
        auto from = reinterpret_cast<const Words*>(codes(slab));
        auto to = reinterpret_cast<Words*>(out);
        uint16_t base = heads[slab].base;
        for (long i = 0; i < SLAB; i += 4 * LANES, from += 3, to += 4) {
            for (long row = 0; ahead.step && row < 4 * LANES / PANEL; row += 4)
                __builtin_prefetch(static_cast<const char*>(ahead.address) + (i / PANEL + row) * ahead.step);
            Words a = from[0], b = from[1], c = from[2];
            to[0] = (a & CODE_BITS) + base, to[1] = (b & CODE_BITS) + base, to[2] = (c & CODE_BITS) + base;
            to[3] = ((a >> 11 & 0xf) | (b >> 7 & 0xf0) | ((Words)((Pairs)(c << 1) >> 4) & 0x8700)) + base;
        }
        for (long i = heads[slab].first_patch; i < heads[slab + 1].first_patch; i++)
            out[patches[i].place].bits = patches[i].bits;
    }
};

// Calls `work(slab, weights, columns, depth)` with each slab's corner in the row-major source.
void for_each_slab(Pool& pool, const Source& source, const Compact& matrix, const auto& work) {
    pool.run(ceil_div(source.outputs, PANEL), [&](long panel) {
        long column = panel * PANEL, columns = std::min<long>(PANEL, source.outputs - column);
        auto from = static_cast<const BFloat*>(source.weights) + column * matrix.inputs;
        for (long start = 0; start < matrix.inputs; start += Compact::DEPTH)
            work(matrix.slab(column, start), from + start, columns, std::min(Compact::DEPTH, matrix.inputs - start));
    });
}

// Fills zeroed heads: each one's base, and its count of patches in the next one. The caller sums those up.
inline void survey(Pool& pool, const Source& source, const Compact& matrix) {
    for_each_slab(pool, source, matrix, [&](long slab, const BFloat* weights, long columns, long depth) {
        auto for_each_size = [&](const auto& work) {
            for (long column = 0; column < columns; column++)
                for (long k = 0; k < depth; k++) work(int16_t(weights[column * matrix.inputs + k].bits & 0x7fff));
        };
        int16_t largest = 0, patches = 0;
        for_each_size([&](int16_t size) { largest = std::max(largest, size); });
        int16_t base = std::max(0, largest - 0x7ff);
        for_each_size([&](int16_t size) { patches += size < base; });
        matrix.heads[slab].base = base, matrix.heads[slab + 1].first_patch = patches;
    });
}

// For a matrix that has been surveyed.
inline void pack(Pool& pool, const Source& source, const Compact& matrix) {
    for_each_slab(pool, source, matrix, [&](long slab, const BFloat* from, long columns, long depth) {
        uint16_t base = matrix.heads[slab].base;
        alignas(64) BFloat weights[Compact::SLAB];
        std::fill_n(weights, Compact::SLAB, BFloat{base});  // so padding needs no patch
        transpose(from, matrix.inputs, columns, depth, weights);
        for (long i = matrix.heads[slab].first_patch, place = 0; i < matrix.heads[slab + 1].first_patch; place++)
            if ((weights[place].bits & 0x7fff) < base) matrix.patches[i++] = {uint16_t(place), weights[place].bits};

        auto whole = reinterpret_cast<const Words*>(weights);
        auto to = reinterpret_cast<Words*>(matrix.codes(slab));
        for (long i = 0; i < Compact::SLAB; i += 4 * Compact::LANES, whole += 4, to += 3) {
            auto code = [&](int index) { return (whole[index] - base) & Compact::CODE_BITS; };
            to[0] = code(0) | (code(3) & 0xf) << 11;
            to[1] = code(1) | (code(3) & 0xf0) << 7;
            to[2] = code(2) | (code(3) & 0x700) << 3 | (code(3) & 0x8000) >> 1;
        }
    });
}

inline void read_weights(const Compact& matrix, long output, float* out) {
    alignas(64) BFloat weights[Compact::SLAB];
    for (long k = 0; k < matrix.inputs; k++) {
        if (k % Compact::DEPTH == 0) matrix.unpack(matrix.slab(output, k), weights);
        out[k] = widen_one(weights + k % Compact::DEPTH * PANEL, output % PANEL);
    }
}

inline Rows prepare(Pool&, Rows x, const std::vector<Band>&, const Compact&) { return x; }

constexpr long STRETCH = 3 * Compact::DEPTH;  // inputs whose weights stay in L1 while all the rows pass

// out = before + x * panels. `next` is fetched in its order, which keeps the CPU's own prefetcher running.
template <int ROWS, int PANELS>
__attribute__((noinline)) void multiply_tile(Rows x, long depth, const BFloat* panels, const char* next, long step,
                                             Rows before, Rows out) {
    Tile<ROWS, PANELS> tile;
    tile.read(before);
    tile.accumulate(x, depth, [&](long panel) {
        return std::pair(panels + panel * STRETCH * PANEL, Ahead{next + panel / 2 * 2 * step, PANELS * step});
    });
    tile.write(out);
}

// Each tile fetches its part of what lies ahead. Few rows are bound by memory, which must never idle, so they take
// short stretches and fetch half while they unpack.
inline void multiply_piece(Rows x, long rows, const Compact& matrix, Rows out, long first) {
    alignas(64) BFloat weights[MOST_PANELS][STRETCH * PANEL];
    bool few = rows <= 4;
    long early = few ? Compact::ROW_BYTES / 2 : 0, slab = matrix.slab(first, 0);
    long step = ceil_div(Compact::ROW_BYTES - early, ceil_div(rows, TILE_ROWS));
    for (long start = 0, depth; start < matrix.inputs; start += depth) {
        depth = std::min(few ? Compact::DEPTH : STRETCH, matrix.inputs - start);
        const char* next = matrix.codes(slab + (ceil_div(depth, Compact::DEPTH) + 1) * MOST_PANELS);
        for (long k = 0; k < depth; k += Compact::DEPTH)
            for (auto& panel : weights) {
                matrix.unpack(slab++, panel + k * PANEL, {next, early});
                next += early * Compact::DEPTH;
            }
        for (long lead : {8, 16}) __builtin_prefetch(matrix.heads + slab + lead);
        __builtin_prefetch(matrix.patches + matrix.heads[slab].first_patch + 8);
        for_each_tile(rows, [&](long row, auto height) {
            constexpr int PANELS = panels_beside(height);
            for (long panel = 0; panel < MOST_PANELS; panel += PANELS, next += PANELS * step * depth) {
                long column = first + panel * PANEL;
                Rows sums = out.from(row, column), before = start ? sums : bias_rows(matrix.bias, column);
                multiply_tile<height, PANELS>(x.from(row, start), depth, weights[panel], next, step, before, sums);
            }
        });
    }
}
