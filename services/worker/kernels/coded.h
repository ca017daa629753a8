// Quantized matrices, which are read in their small form.
//
// Integer codes meet inputs that are rounded to 16 bits, group by group. Those sums are exact, and a CPU does twice as
// many of them as of floats.
#pragma once

#include "matrix.h"
#include "rowwise.h"

template <int WIDE>
struct Integer {
    static constexpr int BITS = WIDE, IN_A_WORD = 16 / BITS, TILE_ROWS = INTEGER_TILE_ROWS;
    using Input = int16_t;
    struct Head { Half scales[PANEL], zeros[PANEL]; };

    // The 16-bit words of a group are [2 * IN_A_WORD inputs][column][even | odd input].
    static long word(long input, long column) { return (input / (2 * IN_A_WORD) * PANEL + column) * 2 + input % 2; }
    static long shift(long input) { return input / 2 % IN_A_WORD * BITS; }
};

struct Float8 {
    static constexpr int BITS = 8, TILE_ROWS = ::TILE_ROWS;
    using Input = float;
    struct Head { float scales[PANEL]; };  // its codes are [input][column]
};

template <class Code>
constexpr bool IS_INTEGER = !std::is_same_v<Code, Float8>;

template <class Code>
struct Coded {
    using Head = typename Code::Head;

    char* panels;  // [piece][group][panel][head | codes], so that a piece is one stream
    float* bias;
    long outputs, inputs, columns, group_size;
    const int32_t* sources;  // [columns], or null

    long groups() const { return columns / group_size; }
    long group_bytes() const { return sizeof(Head) + group_size * PANEL * Code::BITS / 8; }
    Head* at(long column, long group) const {
        long panel = column / PANEL, before = panel / MOST_PANELS * groups() + group;
        return reinterpret_cast<Head*>(panels + (before * MOST_PANELS + panel % MOST_PANELS) * group_bytes());
    }
    long source(long column) const { return sources ? sources[column] : column < inputs ? column : -1; }
    Coded operator[](long choice) const {
        auto own = reinterpret_cast<char*>(at(choice * outputs, 0));
        return {own, bias, outputs, inputs, columns, group_size, sources ? sources + choice * columns : nullptr};
    }
};

template <class Code>
void pack(Pool& pool, const Source& source, const Coded<Code>& matrix) {
    long groups = matrix.groups(), size = matrix.group_size;
    pool.run(ceil_div(source.outputs, PANEL), [&](long panel) {
        for (long output = panel * PANEL; output < std::min(source.outputs, (panel + 1) * PANEL); output++)
            for (long column = output % PANEL, group = 0; group < groups; group++) {
                long index = output * groups + group;
                auto head = matrix.at(output, group);
                auto codes = static_cast<const uint8_t*>(source.weights) + index * size;
                if constexpr (IS_INTEGER<Code>) {
                    head->scales[column] = static_cast<const Half*>(source.scales)[index];
                    head->zeros[column] = static_cast<const Half*>(source.zeros)[index];
                    auto words = reinterpret_cast<uint16_t*>(head + 1);
                    for (long k = 0; k < size; k++) words[Code::word(k, column)] |= codes[k] << Code::shift(k);
                } else {
                    head->scales[column] = static_cast<const float*>(source.scales)[index] * FP8_SHORTFALL;
                    for (long k = 0; k < size; k++) reinterpret_cast<uint8_t*>(head + 1)[k * PANEL + column] = codes[k];
                }
            }
    });
}

template <class Code>
void read_weights(const Coded<Code>& matrix, long output, float* out) {
    for (long column = output % PANEL, group = 0; group < matrix.groups(); group++) {
        auto head = matrix.at(output, group);
        float scale = widen_one(head->scales, column), value;
        for (long k = 0; k < matrix.group_size; k++) {
            if constexpr (IS_INTEGER<Code>) {
                int word = reinterpret_cast<const uint16_t*>(head + 1)[Code::word(k, column)];
                value = (word >> Code::shift(k) & ((1 << Code::BITS) - 1)) - widen_one(head->zeros, column);
            } else {
                value = widen_one(reinterpret_cast<const Fp8*>(head + 1) + k * PANEL, column);
            }
            if (long input = matrix.source(group * matrix.group_size + k); input >= 0) out[input] = value * scale;
        }
    }
}

// The inputs in the order of a matrix's columns.
template <class Input>
struct Prepared {
    struct Group { float scale, sum; };  // of rounded inputs

    Input* values;  // [row][columns]
    Group* groups;  // [row][group]
    long columns, count;

    Prepared from(long row) const { return {values + row * columns, groups + row * count, columns, count}; }
};

inline Prepared<int16_t>::Group round_group(const float* x, long size, int16_t* out) {
    float scale = std::max(peak_of(x, size) / 32767, 1e-30f), factor = 1 / scale;
    Vec sums{};  // exact, like all the rest
    for (long i = 0; i < size; i += WIDTH) {
        Ints rounded = nearest(load(x + i) * factor);
        Shorts narrowed = __builtin_convertvector(rounded, Shorts);
        std::memcpy(out + i, &narrowed, sizeof narrowed);
        sums += floats(rounded);
    }
    return {scale, sum_of(sums)};
}

template <class Code>
auto prepare(Pool& pool, Rows x, const std::vector<Band>& bands, const Coded<Code>& stack) {
    using Input = typename Code::Input;
    using Result = Prepared<Input>;
    long rows = bands.back().row + bands.back().height, groups = stack.groups(), size = stack.group_size;
    Result all{scratch<Result, Input>(rows * stack.columns), scratch<Result, typename Result::Group>(rows * groups),
               stack.columns, groups};
    for_each_row(pool, rows, stack.columns, [&](long row) {
        auto band = std::partition_point(bands.begin(), bands.end(), [&](auto& band) { return band.row <= row; }) - 1;
        auto matrix = stack[band->choice];
        Result own = all.from(row);
        for (long group = 0, first = 0; group < groups; group++, first += size) {
            float gathered[128];
            const float* inputs = x[row] + first;
            if (matrix.sources || first + size > matrix.inputs) {
                for (long k = 0; k < size; k++)
                    gathered[k] = matrix.source(first + k) < 0 ? 0 : x[row][matrix.source(first + k)];
                inputs = gathered;
            }
            if constexpr (IS_INTEGER<Code>) own.groups[group] = round_group(inputs, size, own.values + first);
            else std::copy_n(inputs, size, own.values + first);
        }
    });
    return all;
}

// Where a tile's panels are: the group at hand in the first, and the bytes from each to the next.
struct Groups {
    const char* first;
    long spacing;
    template <class T>
    const T* of(long panel, long offset = 0) const {
        return reinterpret_cast<const T*>(first + panel * spacing + offset);
    }
};

// Adds one group's products to `out`.
template <int ROWS, int PANELS, int BITS>
INLINE void add_group(Integer<BITS>, Prepared<int16_t> x, long group, long size, Groups groups, Ahead ahead, Rows out) {
    using Head = typename Integer<BITS>::Head;
    constexpr int IN_A_WORD = Integer<BITS>::IN_A_WORD;
    Ints sums[ROWS][PANELS][PANEL_VECS] = {};
    auto wanted = static_cast<const char*>(ahead.address);
    const int16_t *inputs = x.values + group * size, *end = inputs + size;
    long offset = sizeof(Head);
    do {
#pragma GCC unroll 4
        for (int panel = 0; panel < PANELS; panel++) {
            __builtin_prefetch(wanted + panel * ahead.step);
#pragma GCC unroll 4
            for (int part = 0; part < IN_A_WORD; part++) {
                Pairs codes[PANEL_VECS];
#pragma GCC unroll 4
                for (int v = 0; v < PANEL_VECS; v++) {
                    Words shifted = groups.of<Words>(panel, offset)[v] >> uint16_t(part * BITS);
                    codes[v] = (Pairs)(part + 1 < IN_A_WORD ? shifted & uint16_t((1 << BITS) - 1) : shifted);
                }
#pragma GCC unroll 8
                for (int row = 0; row < ROWS; row++) {
                    Pairs pair = (Pairs)(load<int32_t>(inputs + row * x.columns + 2 * part) - Ints{});
#pragma GCC unroll 4
                    for (int v = 0; v < PANEL_VECS; v++) add_products(sums[row][panel][v], pair, codes[v]);
                }
            }
        }
        offset += sizeof(Words[PANEL_VECS]), wanted += PANELS * ahead.step, inputs += 2 * IN_A_WORD;
    } while (inputs < end);
#pragma GCC unroll 4
    for (int panel = 0; panel < PANELS; panel++) {
        Vec scales[PANEL_VECS], zeros[PANEL_VECS];
        widen(groups.of<Head>(panel)->scales, scales);
        widen(groups.of<Head>(panel)->zeros, zeros);
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 4
            for (int v = 0; v < PANEL_VECS; v++) {
                auto [scale, sum] = x.from(row).groups[group];
                float* total = out[row] + panel * PANEL + v * WIDTH;
                Vec centred = fma(zeros[v], splat(-sum), floats(sums[row][panel][v]));
                store(total, fma(centred, scales[v] * scale, load(total)));
            }
    }
}

template <int ROWS, int PANELS>
INLINE void add_group(Float8, Prepared<float> x, long group, long size, Groups groups, Ahead ahead, Rows out) {
    Tile<ROWS, PANELS> tile;
    tile.accumulate({x.values + group * size, x.columns}, size, [&](long panel) {
        return std::pair(groups.of<Fp8>(panel, sizeof(Float8::Head)), Ahead{ahead.address, PANELS * ahead.step / 4});
    });
#pragma GCC unroll 8
    for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 16
        for (int v = 0; v < PANELS * PANEL_VECS; v++) {
            Vec scales = load(groups.of<Float8::Head>(v / PANEL_VECS)->scales + v % PANEL_VECS * WIDTH);
            store(out[row] + v * WIDTH, fma(tile.sums[row][v], scales, load(out[row] + v * WIDTH)));
        }
}

// Adds the products of some groups to `out`. `ahead` moves one step for each 64 bytes that are read.
template <int ROWS, int PANELS, class Code>
__attribute__((noinline)) void multiply_tile(Prepared<typename Code::Input> x, const Coded<Code>& matrix, Groups groups,
                                             long start, long end, Ahead ahead, Rows out) {
    auto wanted = static_cast<const char*>(ahead.address);
    for (long group = start; group < end; group++, groups.first += MOST_PANELS * groups.spacing) {
        for (int panel = 0; panel < PANELS; panel++) __builtin_prefetch(wanted + panel * ahead.step);
        Ahead codes{wanted + PANELS * ahead.step, ahead.step};
        add_group<ROWS, PANELS>(Code{}, x, group, matrix.group_size, groups, codes, out);
        wanted += PANELS * (groups.spacing / 64) * ahead.step;
    }
}

// A stretch of groups stays in L1 while all the rows pass. Each tile fetches its part of the next stretch, and a lone
// one stays a fixed distance ahead.
template <class Code>
void multiply_piece(Prepared<typename Code::Input> x, long rows, const Coded<Code>& matrix, Rows out, long first) {
    constexpr long STRETCH_BYTES = 16 << 10, LEAD_BYTES = 8 << 10;
    for (long row = 0; row < rows; row++)
        std::copy_n(bias_rows(matrix.bias, first).data, PIECE_COLUMNS, out[row] + first);
    long bytes = matrix.group_bytes(), tiles = ceil_div(rows, Code::TILE_ROWS), step = ceil_div(64, tiles);
    long length = ceil_div(x.count, ceil_div(x.count * MOST_PANELS * bytes, STRETCH_BYTES));
    auto piece = reinterpret_cast<const char*>(matrix.at(first, 0));
    for (long start = 0; start < x.count; start += length) {
        long end = std::min(start + length, x.count);
        auto own = piece + start * MOST_PANELS * bytes;
        auto next = own + (tiles == 1 ? LEAD_BYTES : length * MOST_PANELS * bytes);
        for_each_tile<Code::TILE_ROWS>(rows, [&](long row, auto height) {
            constexpr int PANELS = panels_beside(height, Code::TILE_ROWS);
            for (long panel = 0; panel < MOST_PANELS; panel += PANELS) {
                multiply_tile<height, PANELS>(x.from(row), matrix, {own + panel * bytes, bytes}, start, end,
                                              {next, step}, out.from(row, first + panel * PANEL));
                next += (end - start) * PANELS * (bytes / 64) * step;
            }
        });
    }
}
