// Attention for the rows of a prompt, which read the same keys. Multiplications limit it.
// Each place in a `Line` holds one query. So keys and values are read where they are, one number at a time,
// and the softmax never works across lanes.
#pragma once
#include <omp.h>

#include <memory>
#include <vector>

#include "lines.h"
#include "paged.h"

namespace aotc {

constexpr int64_t MOST_TILES = 4;  // that use a block of keys while it is in the cache

// `count` queries of one KV head, from the `first`. Those of the rows from `row` on are counted head by head.
struct Queries {
    int64_t row, kv_head, first, count;
};

// The running softmax of up to `TILE` queries. A short tile is filled with its last query.
class Tile {
   public:
    int64_t first_key, stop_key;  // what any of its queries sees

    static int64_t lines(const Layer& layer) { return layer.head_dim + layer.value_dim; }

    void start(const Layer& layer, const Batch& batch, const Queries& queries, const float* q,
               const float* sinks, Line* memory) {
        layer_ = &layer, queries_ = queries, q_ = memory, sums_ = memory + layer.head_dim;
        for (int64_t n = 0; n < TILE; n++) {
            const int64_t place = place_of(std::min(n, queries.count - 1));
            const int64_t index = batch.indices[place / layer.heads];
            firsts_[n] = layer.first_seen(index), lasts_[n] = index;
            top_[n] = sinks ? sinks[place % layer.heads] : -INFINITY, total_[n] = sinks ? 1 : 0;
            for (int64_t d = 0; d < layer.head_dim; d++) q_[d][n] = q[place * layer.head_dim + d];
        }
        std::fill_n(sums_, layer.value_dim, Line{});
        first_key = firsts_[0], stop_key = lasts_[TILE - 1] + 1;
    }

    // Takes in a block whose first key is the token at `first`.
    void add(const Block<float>& block, int64_t first) {
        const int64_t from = std::max<int64_t>(first_key - first, 0);
        const int64_t count = std::min(block.count, stop_key - first) - from;
        if (count <= 0) return;
        Line scores[BLOCK + HEIGHT];
        multiply_keys(block.keys + from, count, scores);
        for (int64_t key = 0; key < count; key++)
            for (Lanes& lanes : scores[key].lanes) lanes = layer_->score(lanes);
        if (first + from < firsts_[TILE - 1] || first + from + count - 1 > lasts_[0])
            mask(scores, first + from, count);
        add_values(block.values + from, count, scores, soften(scores, count));
    }

    void finish(float* out) {
        for (int64_t n = 0; n < queries_.count; n++) {
            float *result = out + place_of(n) * layer_->value_dim, share = 1 / total_[n];
            for (int64_t d = 0; d < layer_->value_dim; d++) result[d] = sums_[d][n] * share;
        }
    }

   private:
    // Which of the heads of all rows a query is.
    int64_t place_of(int64_t n) const {
        const int64_t group = layer_->group(), query = queries_.first + n;
        return (queries_.row + query / group) * layer_->heads + queries_.kv_head * group + query % group;
    }

    void multiply_keys(const float* const* keys, int64_t count, Line* scores) const {
        for (int64_t key = 0; key < count; key += HEIGHT) {
            const float* rows[HEIGHT];
            for (int n = 0; n < HEIGHT; n++)
                rows[n] = keys[std::min(key + n, count - 1)] + queries_.kv_head * layer_->head_dim;
            Lanes sums[HEIGHT][WIDTH] = {};
            accumulate(sums, q_, layer_->head_dim, [&](int n, int64_t d) { return rows[n][d]; });
#pragma GCC unroll 24
            for (int i = 0; i < HEIGHT * WIDTH; i++)
                scores[key + i / WIDTH].lanes[i % WIDTH] = sums[i / WIDTH][i % WIDTH];
        }
    }

    void mask(Line* scores, int64_t first, int64_t count) const {
        for (int64_t key = 0; key < count; key++)
            for (int w = 0; w < WIDTH; w++) {
                const int32_t index = first + key;
                const Integers seen =
                    (((const Integers*)firsts_)[w] <= index) & (index <= ((const Integers*)lasts_)[w]);
                scores[key].lanes[w] = seen ? scores[key].lanes[w] : splat(-INFINITY);
            }
    }

    // Turns scores into weights relative to the new top scores. Returns what is kept of the old sums.
    Line soften(Line* scores, int64_t count) {
        Line kept;
        for (int w = 0; w < WIDTH; w++) {
            Lanes top = top_.lanes[w], total = {};
            for (int64_t key = 0; key < count; key++) top = greater(top, scores[key].lanes[w]);
            const Lanes base = top == -INFINITY ? Lanes{} : top;
            for (int64_t key = 0; key < count; key++)
                total += scores[key].lanes[w] = exp_of_negative(scores[key].lanes[w] - base);
            kept.lanes[w] = exp_of_negative(top_.lanes[w] - base);
            top_.lanes[w] = top, total_.lanes[w] = multiply_add(total_.lanes[w], kept.lanes[w], total);
        }
        return kept;
    }

    void add_values(const float* const* values, int64_t count, const Line* weights, const Line& kept) {
        const int64_t size = layer_->value_dim, at = queries_.kv_head * size;
        const auto add_columns = [&]<int Height>(int64_t d) {
            Lanes sums[Height][WIDTH];
#pragma GCC unroll 24
            for (int i = 0; i < Height * WIDTH; i++)
                sums[i / WIDTH][i % WIDTH] = sums_[d + i / WIDTH].lanes[i % WIDTH] * kept.lanes[i % WIDTH];
            accumulate(sums, weights, count, [&](int n, int64_t key) { return values[key][at + d + n]; });
#pragma GCC unroll 24
            for (int i = 0; i < Height * WIDTH; i++)
                sums_[d + i / WIDTH].lanes[i % WIDTH] = sums[i / WIDTH][i % WIDTH];
        };
        int64_t d = 0;
        for (; d + HEIGHT <= size; d += HEIGHT) add_columns.template operator()<HEIGHT>(d);
        for (; d < size; d++) add_columns.template operator()<1>(d);
    }

    Line top_, total_;
    alignas(Lanes) int32_t firsts_[TILE], lasts_[TILE];
    const Layer* layer_;
    Queries queries_;
    Line *q_, *sums_;
};

// Blocks start at multiples of `BLOCK`, so a result depends on neither the batch nor the threads.
inline void attend_queries(const Layer& layer, const Batch& batch, const Queries& queries, const float* q,
                           const float* sinks, float* out, Line* memory) {
    Tile tiles[MOST_TILES];
    const int64_t count = (queries.count + TILE - 1) / TILE;
    for (int64_t n = 0; n < count; n++) {
        const Queries own{queries.row, queries.kv_head, queries.first + n * TILE,
                          std::min(TILE, queries.count - n * TILE)};
        tiles[n].start(layer, batch, own, q, sinks, memory + n * Tile::lines(layer));
    }
    const int64_t stop = tiles[count - 1].stop_key;
    for (int64_t first = tiles[0].first_key / BLOCK * BLOCK; first < stop; first += BLOCK) {
        const int64_t from = std::max(first, tiles[0].first_key);
        const Block<float> block(layer, batch, queries.row, from, std::min(first + BLOCK, stop));
        const Block<float> next(layer, batch, queries.row, first + BLOCK, stop);
        for (int64_t n = 0; n < count; n++) {
            for (int64_t key = n; key < next.count; key += count) {
                fetch(next.keys[key] + queries.kv_head * layer.head_dim, layer.head_dim);
                fetch(next.values[key] + queries.kv_head * layer.value_dim, layer.value_dim);
            }
            tiles[n].add(block, from);
        }
    }
    for (int64_t n = 0; n < count; n++) tiles[n].finish(out);
}

// The rows of one sequence, which follow each other.
struct Prompt {
    int64_t row, length;
};

// Attends for the rows of `prompts`. `sinks` may be null.
inline void attend_tiles(const Layer& layer, const Batch& batch, const std::vector<Prompt>& prompts,
                         const float* q, const float* sinks, float* out) {
    const int64_t threads = omp_get_max_threads(), lines = MOST_TILES * Tile::lines(layer);
    // Small tasks, if there would be too few for the threads.
    const int64_t most =
        TILE * std::clamp<int64_t>(batch.rows * layer.heads / (4 * threads * TILE), 1, MOST_TILES);
    std::vector<Queries> tasks;
    for (const Prompt& prompt : prompts)
        for (int64_t first = 0, all = prompt.length * layer.group(); first < all; first += most)
            for (int64_t kv_head = 0; kv_head < layer.kv_heads; kv_head++)
                tasks.push_back({prompt.row, kv_head, first, std::min(most, all - first)});
    const std::unique_ptr<Line[]> memory(new Line[threads * lines]);
    // A prompt's last rows take longest, so they go first.
#pragma omp parallel for schedule(dynamic)
    for (int64_t task = tasks.size() - 1; task >= 0; task--)
        attend_queries(layer, batch, tasks[task], q, sinks, out, &memory[omp_get_thread_num() * lines]);
}

}  // namespace aotc
