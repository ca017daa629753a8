// Attention over the paged KV cache, with the same arithmetic for prefill and for decode.
//
// As in flash-decoding, the keys are cut into splits. Each split gets a softmax by itself, and the partial results are
// merged. The splits begin at fixed positions and are merged in order, so a query's bits depend neither on the other
// rows of the batch nor on which thread computed which split.
#pragma once

#include "attention/float_products.h"
#include "attention/int16_products.h"
#include "runtime/thread_pool.h"

struct AttentionParams {
    float scale;
    long sliding_window;    // a token sees this many positions, itself included
    float softcap;          // or 0
    const float* sinks;     // [num_heads] of a further score, whose value is zero; or null
    bool is_bidirectional;  // whether a token also sees the later rows of its sequence
};

// One call of the kernel. A row of `qkv` begins with the queries, which rope_and_cache has rotated.
template <class Element>
class PagedAttention {
public:
    PagedAttention(const Batch& batch, Rows qkv, const KVCache<Element>& cache, const AttentionParams& params, Rows out)
        : batch(batch),
          qkv(qkv),
          cache(cache),
          params(params),
          out(out),
          queries_per_kv(cache.num_heads / cache.num_kv_heads),
          tiled_head_dim(round_up(cache.head_dim, MAX_TILE_PANELS * PANEL_WIDTH)),
          partial_stride(tiled_head_dim + PANEL_WIDTH),
          last_visible_positions(batch.positions, batch.positions + batch.num_tokens) {
        if (!params.is_bidirectional) return;
        for (RowRange rows : batch.sequence_ranges(batch.num_tokens)) {
            std::fill_n(&last_visible_positions[rows.start], rows.end - rows.start, batch.positions[rows.end - 1]);
        }
    }

    void run(ThreadPool& pool) const {
        std::vector<QueryBlock> blocks = make_query_blocks();
        long max_queries = 0;
        long max_splits = 0;
        for (const QueryBlock& block : blocks) {
            max_queries = std::max(max_queries, block.num_queries);
            max_splits = std::max(max_splits, block.num_splits);
        }
        long partials_size = max_queries * partial_stride;
        bool fills_threads = std::ssize(blocks) >= MIN_TASKS_PER_THREAD * pool.num_threads();
        if (fills_threads || max_splits == 1) {
            run_by_query_block(pool, blocks, partials_size);
        } else {
            run_by_split(pool, blocks, max_splits, partials_size);
        }
    }

private:
    using Products = std::conditional_t<std::is_same_v<Element, int16_t>, Int16Products, FloatProducts<Element>>;

    static constexpr long MAX_BLOCK_QUERIES = 48;
    static constexpr long MIN_TASKS_PER_THREAD = 4;

    // The queries that read one KV head, of neighbouring tokens of one sequence: [token][queries_per_kv].
    struct QueryBlock {
        long first_row;
        long num_queries;
        long kv_head;
        long first_split;
        long num_splits;
    };

    // A partial result is one query's attention over some splits, not yet divided by the sum of its weights:
    // [tiled_head_dim weighted values | row_max | row_sum | padding].
    struct PartialsTag;
    float& row_max(float* partial) const { return partial[tiled_head_dim]; }
    float& row_sum(float* partial) const { return partial[tiled_head_dim + 1]; }

    long first_visible_position(long row) const {
        return std::max(0L, batch.positions[row] + 1 - params.sliding_window);
    }

    long row_of(const QueryBlock& block, long query) const { return block.first_row + query / queries_per_kv; }

    long head_of(const QueryBlock& block, long query) const {
        return block.kv_head * queries_per_kv + query % queries_per_kv;
    }

    // A query's head in `qkv` or in `out`.
    float* head_in(Rows rows, const QueryBlock& block, long query) const {
        return rows[row_of(block, query)] + head_of(block, query) * cache.head_dim;
    }

    static long index_in_split(long position, long split) {
        return std::clamp(position - split * SPLIT_SIZE, 0L, SPLIT_SIZE);
    }

    long count_visible_pages(long row, long split) const {
        return ceil_div(index_in_split(last_visible_positions[row] + 1, split), BLOCK_SIZE);
    }

    std::vector<QueryBlock> make_query_blocks() const {
        std::vector<QueryBlock> blocks;
        auto ranges = batch.sequence_ranges(std::max(1L, MAX_BLOCK_QUERIES / queries_per_kv));
        for (long kv_head = 0; kv_head < cache.num_kv_heads; kv_head++) {
            for (RowRange rows : ranges) {
                long first_split = first_visible_position(rows.start) / SPLIT_SIZE;
                long last_split = last_visible_positions[rows.end - 1] / SPLIT_SIZE;
                blocks.push_back({
                    .first_row = rows.start,
                    .num_queries = (rows.end - rows.start) * queries_per_kv,
                    .kv_head = kv_head,
                    .first_split = first_split,
                    .num_splits = last_split + 1 - first_split,
                });
            }
        }
        return blocks;
    }

    // A task computes and merges all the splits of one query block.
    void run_by_query_block(ThreadPool& pool, const std::vector<QueryBlock>& blocks, long partials_size) const {
        pool.parallel_for(blocks.size(), [&](long block) {
            Rows partials{thread_scratch<PartialsTag>(partials_size), partial_stride};
            Products products = prepare_queries(blocks[block]);
            merge_splits(blocks[block], [&](long split) {
                attend_split(blocks[block], products, blocks[block].first_split + split, partials);
                return partials;
            });
        });
    }

    // Where the query blocks are too few to keep the threads busy, each split is a task, and a second loop merges them.
    void run_by_split(ThreadPool& pool, const std::vector<QueryBlock>& blocks, long max_splits,
                      long partials_size) const {
        long num_blocks = blocks.size();
        float* all_partials = thread_scratch<PartialsTag>(num_blocks * max_splits * partials_size);
        auto partials_of = [&](long block, long split) {
            return Rows{all_partials + (block * max_splits + split) * partials_size, partial_stride};
        };
        pool.parallel_for(num_blocks * max_splits, [&](long task) {
            long block = task / max_splits;
            long split = task % max_splits;
            if (split >= blocks[block].num_splits) return;
            Products products = prepare_queries(blocks[block]);
            attend_split(blocks[block], products, blocks[block].first_split + split, partials_of(block, split));
        });
        pool.parallel_for(num_blocks, [&](long block) {
            merge_splits(blocks[block], [&](long split) { return partials_of(block, split); });
        });
    }

    Products prepare_queries(const QueryBlock& block) const {
        Products products(cache, block.num_queries);
        for (long query = 0; query < block.num_queries; query++) {
            products.set_query(query, head_in(qkv, block, query), params.scale);
        }
        return products;
    }

    // Writes each query's partial result over one split, which is counted from position 0.
    void attend_split(const QueryBlock& block, Products& products, long split, Rows partials) const {
        long num_pages = count_visible_pages(row_of(block, block.num_queries - 1), split);
        long page_indices[PAGES_PER_SPLIT];
        // The blocks before the window may belong to other sequences by now. The first visible block stands in for
        // them, and gets weights of zero.
        long first_visible_block = first_visible_position(block.first_row) / BLOCK_SIZE;
        for (long i = 0; i < num_pages; i++) {
            long table_index = std::max(split * PAGES_PER_SPLIT + i, first_visible_block);
            long kv_block = batch.block_table(block.first_row)[table_index];
            page_indices[i] = cache.page_index(kv_block, block.kv_head);
        }
        products.begin_split({.indices = page_indices, .count = num_pages, .are_cold = true});
        for_each_tile(block.num_queries, [&](long first_query, auto tile_rows) {
            attend_tile<tile_rows>(block, products, split, page_indices, first_query,
                                   partials.starting_at(first_query));
        });
    }

    template <int NUM_ROWS>
    NOINLINE void attend_tile(const QueryBlock& block, const Products& products, long split, const long* page_indices,
                              long first_query, Rows partials) const {
        long num_pages = count_visible_pages(row_of(block, first_query + NUM_ROWS - 1), split);
        Pages pages{.indices = page_indices, .count = num_pages, .are_cold = first_query == 0};

        alignas(CACHE_LINE_BYTES) float score_buffer[NUM_ROWS * SPLIT_SIZE];
        Rows scores{score_buffer, SPLIT_SIZE};
        products.template multiply_keys<NUM_ROWS>(first_query, pages, scores);
        for (long query = 0; query < NUM_ROWS; query++) {
            long row = row_of(block, first_query + query);
            long visible_start = index_in_split(first_visible_position(row), split);
            long visible_end = index_in_split(last_visible_positions[row] + 1, split);
            softmax(scores[query], visible_start, visible_end, num_pages * BLOCK_SIZE, partials[query]);
        }
        products.template multiply_values<NUM_ROWS>(scores, pages, partials);
    }

    // Turns one query's scores into unnormalized weights in place, and writes their row_max and row_sum to `partial`.
    void softmax(float* scores, long visible_start, long visible_end, long num_scores, float* partial) const {
        float softcap = params.softcap;
        if (softcap != 0) {
            for (long i = 0; i < num_scores; i += NUM_LANES) {
                store(scores + i, tanh(load(scores + i) / softcap) * softcap);
            }
        }
        std::fill(scores, scores + std::min(visible_start, num_scores), -INFINITY);
        std::fill(scores + visible_end, scores + num_scores, -INFINITY);
        VecF32 maxima = broadcast(-INFINITY);
        for (long i = 0; i < num_scores; i += NUM_LANES) {
            maxima = max(load(scores + i), maxima);
        }
        float max_score = reduce_max(maxima);
        VecF32 sums{};
        for (long i = 0; i < num_scores; i += NUM_LANES) {
            VecF32 weights = exp(load(scores + i) - max_score);
            store(scores + i, weights);
            sums += weights;
        }
        row_max(partial) = max_score;
        row_sum(partial) = reduce_sum(sums);
    }

    // Merges a block's splits in order, with the online softmax, and writes the result to `out`.
    // `get_partials(split)` gives a row for each query.
    template <class GetPartials>
    void merge_splits(const QueryBlock& block, const GetPartials& get_partials) const {
        Rows totals{thread_scratch<struct MergedPartials>(block.num_queries * partial_stride), partial_stride};
        std::copy_n(get_partials(0).data, block.num_queries * partial_stride, totals.data);
        for (long split = 1; split < block.num_splits; split++) {
            Rows partials = get_partials(split);
            for (long query = 0; query < block.num_queries; query++) {
                float* total = totals[query];
                float* partial = partials[query];
                if (row_sum(partial) == 0) continue;  // the query sees no position of this split
                float new_max = std::max(row_max(total), row_max(partial));
                VecF32 factors = exp(VecF32{row_max(total) - new_max, row_max(partial) - new_max});
                float total_factor = factors[0];
                float partial_factor = factors[1];
                for (long i = 0; i < tiled_head_dim; i++) {
                    total[i] = total[i] * total_factor + partial[i] * partial_factor;
                }
                row_max(total) = new_max;
                row_sum(total) = row_sum(total) * total_factor + row_sum(partial) * partial_factor;
            }
        }
        for (long query = 0; query < block.num_queries; query++) {
            float* head = head_in(out, block, query);
            float sum = row_sum(totals[query]);
            if (params.sinks) sum += std::exp(params.sinks[head_of(block, query)] - row_max(totals[query]));
            float inverse_sum = 1 / sum;
            for (long i = 0; i < cache.head_dim; i++) {
                head[i] = totals[query][i] * inverse_sum;
            }
        }
    }

    Batch batch;
    Rows qkv;
    KVCache<Element> cache;
    AttentionParams params;
    Rows out;
    long queries_per_kv;
    long tiled_head_dim;  // head_dim, rounded up to the widest tile
    long partial_stride;
    std::vector<int32_t> last_visible_positions;  // [row]
};
