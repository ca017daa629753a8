// Causal attention over the paged cache, with the same arithmetic for prompts and for decoding.
//
// Positions are cut into splits at fixed places. Each split gets a whole softmax, and the splits are merged in
// order, so a query's bits depend neither on its neighbours nor on which thread took which split.
#pragma once

#include "cache.h"

struct Focus {
    float scale;
    long window;
    float softcap;  // or 0
};

template <class Element>
class Attention {
public:
    Attention(const Batch& batch, Rows queries, const Cache<Element>& cache, const Focus& focus, Rows out)
        : batch(batch), queries(queries), cache(cache), focus(focus), out(out), group(cache.heads / cache.kv_heads),
          size(ceil_div(cache.size, MOST_PANELS * PANEL) * MOST_PANELS * PANEL), stride(size + PANEL) {}

    void run(Pool& pool) const {
        std::vector<Span> spans;
        auto runs = batch.runs(std::max(1L, SPAN_QUERIES / group));
        long most_queries = 0, most_splits = 0;
        for (long head = 0; head < cache.kv_heads; head++)
            for (auto [row, end] : runs) {
                long first = earliest(row) / SPLIT;
                spans.push_back({row, (end - row) * group, head, first, batch.positions[end - 1] / SPLIT + 1 - first});
                most_queries = std::max(most_queries, spans.back().queries);
                most_splits = std::max(most_splits, spans.back().splits);
            }
        long room = most_queries * stride, count = spans.size();

        if (count >= 4 * pool.size() || most_splits == 1)
            return pool.run(count, [&](long piece) {
                Rows part{scratch<Parts>(room), stride};
                merge_splits(spans[piece], [&](long split) { return attend(spans[piece], split, part), part; });
            });

        // Too few spans to keep the threads busy: hand out their splits too.
        float* parts = scratch<Parts>(count * most_splits * room);
        auto part = [&](long span, long split) { return Rows{parts + (span * most_splits + split) * room, stride}; };
        pool.run(count * most_splits, [&](long piece) {
            long span = piece / most_splits, split = piece % most_splits;
            if (split < spans[span].splits) attend(spans[span], split, part(span, split));
        });
        pool.run(count, [&](long span) { merge_splits(spans[span], [&](long split) { return part(span, split); }); });
    }

private:
    static constexpr long SPLIT = 256, SPAN_QUERIES = 48;
    static constexpr long LEAD = 4;  // blocks between a prefetch and its use

    // The queries of neighbouring tokens that read one KV head, token by token.
    struct Span { long row, queries, kv_head, first_split, splits; };
    struct Parts;

    long earliest(long row) const { return std::max(0L, batch.positions[row] + 1 - focus.window); }

    float* head_of(Rows rows, const Span& span, long query) const {
        return rows[span.row + query / group] + (span.kv_head * group + query % group) * cache.size;
    }

    // Turns scores into weights in place, and notes their peak and their sum behind the query's values.
    void softmax(float* scores, long from, long to, long length, float* part) const {
        if (float cap = focus.softcap)
            for (long i = 0; i < length; i += WIDTH) store(scores + i, tanh(load(scores + i) / cap) * cap);
        std::fill(scores, scores + std::min(from, length), -INFINITY);
        std::fill(scores + to, scores + length, -INFINITY);
        Vec peaks = splat(-INFINITY), sums{};
        for (long i = 0; i < length; i += WIDTH) peaks = max(load(scores + i), peaks);
        float peak = max_of(peaks);
        for (long i = 0; i < length; i += WIDTH) {
            Vec weights = exp(load(scores + i) - peak);
            store(scores + i, weights);
            sums += weights;
        }
        part[size] = peak;
        part[size + 1] = sum_of(sums);
    }

    // A row of `part` becomes [weighted values | peak, sum] of one query over one split.
    void attend(const Span& span, long split, Rows part) const {
        Rows scaled{scratch<struct Queries>(span.queries * size), size};
        for (long query = 0; query < span.queries; query++) {
            const float* head = head_of(queries, span, query);
            for (long i = 0; i < cache.size; i++) scaled[query][i] = head[i] * focus.scale;
        }
        for_each_tile(span.queries, [&](long first, auto height) {
            attend_tile<height>(span, span.first_split + split, first, scaled.from(first), part.from(first));
        });
    }

    template <int ROWS>
    __attribute__((noinline)) void attend_tile(const Span& span, long split, long first, Rows scaled, Rows part) const {
        auto row_of = [&](long query) { return span.row + (first + query) / group; };
        auto within = [&](long position) { return std::clamp(position - split * SPLIT, 0L, SPLIT); };
        long blocks = ceil_div(within(batch.positions[row_of(ROWS - 1)] + 1), BLOCK), heads[SPLIT / BLOCK];
        for (long block = 0; block < blocks; block++)
            heads[block] = cache.head(batch.table(span.row)[split * SPLIT / BLOCK + block], span.kv_head);

        alignas(64) float memory[ROWS * SPLIT];
        Rows scores{memory, SPLIT};
        auto rescale = [&](auto scales_of) {
            if constexpr (SCALED<Element>)
                for (long row = 0; row < ROWS; row++)
                    for (long i = 0; i < blocks * BLOCK; i += WIDTH)
                        store(scores[row] + i, load(scores[row] + i) * load(scales_of(heads[i / BLOCK]) + i % BLOCK));
        };
        // Where blocks or columns run out, the last panel fills the tile. Nothing reads those sums.
        constexpr long PANELS = panels_beside(ROWS), ROW_BYTES = PANEL * sizeof(Element);
        auto keys = [&](long block) { return cache.keys_of(heads[std::min(block, blocks - 1)]); };
        auto values = [&](long block) { return cache.values_of(heads[std::min(block, blocks - 1)]); };
        auto fetch = [&](const Element* head) {
            if (first == 0)  // later tiles find the split in the cache
                for (long i = 0; i < cache.padded_size() * BLOCK; i += 64 / sizeof(Element))
                    __builtin_prefetch(head + i, 0, 2);
        };
        for (long block = 0; block < std::min(LEAD, blocks); block++) fetch(keys(block));
        for (long block = 0; block < blocks; block += PANELS) {
            std::pair<const Element*, Ahead> panels[PANELS];
            for (long own = block; own < block + PANELS; own++) {
                auto next = own + LEAD < blocks ? keys(own + LEAD) : values(own % LEAD);
                panels[own - block] = {keys(own), {next, ROW_BYTES}};
            }
            Tile<ROWS, PANELS> tile;
            tile.accumulate(scaled, cache.size, [&](long panel) { return panels[panel]; });
            tile.write(scores.from(0, block * BLOCK));
        }
        rescale([&](long head) { return cache.key_scales(head); });
        for (long query = 0; query < ROWS; query++) {
            long from = within(earliest(row_of(query))), to = within(batch.positions[row_of(query)] + 1);
            softmax(scores[query], from, to, blocks * BLOCK, part[query]);
        }
        rescale([&](long head) { return cache.value_scales(head); });
        for (long column = 0; column < cache.size; column += PANELS * PANEL) {
            Tile<ROWS, PANELS> tile;
            for (long block = 0; block < blocks; block++)
                tile.accumulate(scores.from(0, block * BLOCK), BLOCK, [&](long panel) {
                    long offset = std::min(column + panel * PANEL, cache.padded_size() - PANEL) * BLOCK;
                    return std::pair(values(block) + offset, Ahead{values(block + LEAD) + offset, ROW_BYTES});
                });
            tile.write(part.from(0, column));
        }
    }

    template <class PartOf>
    void merge_splits(const Span& span, const PartOf& part_of) const {
        Rows totals{scratch<struct Totals>(span.queries * stride), stride};
        std::copy_n(part_of(0).data, span.queries * stride, totals.data);
        for (long split = 1; split < span.splits; split++) {
            Rows parts = part_of(split);
            for (long query = 0; query < span.queries; query++) {
                float *total = totals[query], *part = parts[query];
                if (part[size + 1] == 0) continue;  // the query sees nothing of this split
                float peak = std::max(total[size], part[size]);
                Vec factors = exp(Vec{total[size] - peak, part[size] - peak});
                for (long i = 0; i < size; i++) total[i] = total[i] * factors[0] + part[i] * factors[1];
                total[size] = peak;
                total[size + 1] = total[size + 1] * factors[0] + part[size + 1] * factors[1];
            }
        }
        for (long query = 0; query < span.queries; query++) {
            float *head = head_of(out, span, query), share = 1 / totals[query][size + 1];
            for (long i = 0; i < cache.size; i++) head[i] = totals[query][i] * share;
        }
    }

    Batch batch;
    Rows queries;
    Cache<Element> cache;
    Focus focus;
    Rows out;
    long group, size, stride;
};
