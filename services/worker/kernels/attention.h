// Causal attention over the paged cache, with the same arithmetic for prompts and for decoding.
//
// Positions are cut into splits at fixed places. Each split gets a whole softmax, and the splits are merged in
// order, so a query's bits depend neither on its neighbours nor on which thread took which split.
#pragma once

#include <vector>

#include "cache.h"

class Attention {
public:
    Attention(const Batch& batch, Rows queries, const Cache& cache, float scale, Rows out)
        : batch(batch), queries(queries), cache(cache), scale(scale), out(out), group(cache.heads / cache.kv_heads),
          size(cache.padded_size()), stride(size + PANEL) {}

    void run(Pool& pool) const {
        std::vector<Span> spans;
        long tokens = std::max(1L, SPAN_QUERIES / group), most_queries = 0, most_splits = 0;
        for (long head = 0; head < cache.kv_heads; head++)
            for (long sequence = 0; sequence < batch.sequences; sequence++)
                for (long row = batch.starts[sequence], end = batch.starts[sequence + 1]; row < end; row += tokens) {
                    long count = std::min(tokens, end - row);
                    spans.push_back({row, count * group, head, batch.positions[row + count - 1] / SPLIT + 1});
                    most_queries = std::max(most_queries, spans.back().queries);
                    most_splits = std::max(most_splits, spans.back().splits);
                }
        long room = most_queries * stride, count = spans.size();

        if (count >= 4 * pool.size() || most_splits == 1)
            return pool.run(count, [&](long piece) {
                Rows part{scratch(PART, room), stride};
                merge_splits(spans[piece], [&](long split) { return attend(spans[piece], split, part), part; });
            });

        // Too few spans to keep the threads busy: hand out their splits too.
        float* parts = scratch(PART, count * most_splits * room);
        auto part = [&](long span, long split) { return Rows{parts + (span * most_splits + split) * room, stride}; };
        pool.run(count * most_splits, [&](long piece) {
            long span = piece / most_splits, split = piece % most_splits;
            if (split < spans[span].splits) attend(spans[span], split, part(span, split));
        });
        pool.run(count, [&](long span) { merge_splits(spans[span], [&](long split) { return part(span, split); }); });
    }

private:
    static constexpr long SPLIT = 256, SPAN_QUERIES = 48;

    // The queries of neighbouring tokens that read one KV head, token by token.
    struct Span { long row, queries, kv_head, splits; };

    enum Use { QUERIES, PART, TOTAL };
    static float* scratch(Use use, size_t floats) {
        thread_local std::vector<float> buffers[3];
        if (buffers[use].size() < floats) buffers[use].resize(floats);
        return buffers[use].data();
    }

    float* head_of(Rows rows, const Span& span, long query) const {
        return rows[span.row + query / group] + (span.kv_head * group + query % group) * cache.size;
    }

    // Turns scores into weights in place, and notes their peak and their sum behind the query's values.
    void softmax(float* scores, long visible, long length, float* part) const {
        std::fill(scores + visible, scores + length, -INFINITY);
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
        Rows scaled{scratch(QUERIES, span.queries * size), size};
        for (long query = 0; query < span.queries; query++) {
            const float* head = head_of(queries, span, query);
            for (long i = 0; i < cache.size; i++) scaled[query][i] = head[i] * scale;
        }
        for_each_tile(span.queries, [&](long first, auto height) {
            attend_tile<height>(span, split, first, scaled.from(first), part.from(first));
        });
    }

    template <int ROWS>
    __attribute__((noinline)) void attend_tile(const Span& span, long split, long first, Rows scaled, Rows part) const {
        auto visible = [&](long row) {
            return std::clamp(batch.positions[span.row + (first + row) / group] + 1 - split * SPLIT, 0L, SPLIT);
        };
        long blocks = ceil_div(visible(ROWS - 1), BLOCK), offsets[SPLIT / BLOCK];
        for (long block = 0; block < blocks; block++)
            offsets[block] = cache.offset(batch.table(span.row)[split * SPLIT / BLOCK + block], span.kv_head);

        alignas(64) float memory[ROWS * SPLIT];
        Rows scores{memory, SPLIT};
        constexpr long ROW_BYTES = PANEL * sizeof(Half);
        for (long block = 0; block < blocks; block++) {
            Tile<ROWS> tile;
            const Half* next = block + 1 < blocks ? cache.keys + offsets[block + 1] : cache.values + offsets[0];
            if (first == 0)  // later tiles find the split in the cache
                for (long i = 0; i < size * BLOCK; i += 32) __builtin_prefetch(cache.values + offsets[block] + i, 0, 2);
            tile.accumulate(scaled, cache.keys + offsets[block], cache.size, {next, ROW_BYTES});
            tile.write(scores.from(0, block * BLOCK));
        }
        for (long row = 0; row < ROWS; row++) softmax(scores[row], visible(row), blocks * BLOCK, part[row]);
        for (long column = 0; column < size; column += PANEL) {
            Tile<ROWS> tile;
            const Half* values = cache.values + column * BLOCK;
            for (long block = 0; block < blocks; block++) {
                Ahead ahead{values + offsets[std::min(block + 1, blocks - 1)], ROW_BYTES};
                tile.accumulate(scores.from(0, block * BLOCK), values + offsets[block], BLOCK, ahead);
            }
            tile.write(part.from(0, column));
        }
    }

    template <class PartOf>
    void merge_splits(const Span& span, const PartOf& part_of) const {
        Rows totals{scratch(TOTAL, span.queries * stride), stride};
        std::copy_n(part_of(0).data, span.queries * stride, totals.data);
        for (long split = 1; split < span.splits; split++) {
            Rows parts = part_of(split);
            for (long query = 0; query < span.queries; query++) {
                float *total = totals[query], *part = parts[query];
                if (part[size + 1] == 0) continue;  // the split lies wholly after this query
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
    Cache cache;
    float scale;
    Rows out;
    long group, size, stride;
};
