// Attention for rows that each read their own keys, as a decode step's do. Memory limits it.
#pragma once
#include <memory>
#include <vector>

#include "paged.h"

namespace aotc {

// A row's context is split by its length alone, so its result depends on neither the batch nor the threads.
constexpr int64_t MOST_PARTS = 32;
// Heads that share a KV head go together, so that a key or a value is loaded once for them all.
constexpr int MOST_HEADS = REGISTERS == 32 ? 6 : 3;

struct Context {
    int64_t first, stop, part_length, parts;
    Context(const Layer& layer, int64_t index) : first(layer.first_seen(index)), stop(index + 1) {
        part_length = (stop - first + BLOCK * MOST_PARTS - 1) / (BLOCK * MOST_PARTS) * BLOCK;
        parts = (stop - first + part_length - 1) / part_length;
    }
};

// Asks memory for a block in a number of `turns`, between pieces of work, so that neither waits for the
// other. It reads both halves at once, because a core keeps more loads in flight on several streams than on
// one.
template <class Kept>
class Fetcher {
   public:
    Fetcher(const Layer& layer, const Block<Kept>& block, int64_t turns)
        : block_(block),
          key_size_(layer.key_size()),
          value_size_(layer.value_size()),
          size_(std::max(key_size_, value_size_)),
          key_(block.count ? 0 : HALF),
          lines_(((size_ + LINE - 1) / LINE * HALF + turns - 1) / turns) {}

    void operator()() {
        for (int64_t n = 0; n < lines_ && key_ < HALF; n++) {
            for (int64_t key : {key_, key_ + HALF}) {
                if (at_ < key_size_) __builtin_prefetch(block_.keys[key] + at_, 0, 3);
                if (at_ < value_size_) __builtin_prefetch(block_.values[key] + at_, 0, 3);
            }
            if ((at_ += LINE) >= size_) at_ = 0, key_++;
        }
    }

   private:
    static constexpr int64_t LINE = 64 / sizeof(Kept), HALF = BLOCK / 2;
    const Block<Kept>& block_;
    int64_t key_size_, value_size_, size_, key_, lines_, at_ = 0;
};

// Each head's scores, `BLOCK` apart. `count` is rounded up to four, so `keys` must have that many.
template <int Heads, class Kept, class Meanwhile>
inline void dot_products(const float* queries, const Kept* const* keys, int64_t at, int64_t count,
                         int64_t size, float* out, Meanwhile&& meanwhile) {
    for (int64_t key = 0; key < count; key += 4) {
        Lanes sums[Heads][4] = {};
        int64_t d = 0;
        meanwhile();
        for (; d + LANES <= size; d += LANES)
#pragma GCC unroll 4
            for (int n = 0; n < 4; n++) {
                const Lanes read = load(keys[key + n] + at + d);
#pragma GCC unroll 6
                for (int h = 0; h < Heads; h++)
                    sums[h][n] = multiply_add(load(queries + h * size + d), read, sums[h][n]);
            }
#pragma GCC unroll 6
        for (int h = 0; h < Heads; h++) _mm_storeu_ps(out + h * BLOCK + key, totals(sums[h]));
        for (; d < size; d++)
            for (int h = 0; h < Heads; h++)
                for (int n = 0; n < 4; n++)
                    out[h * BLOCK + key + n] += queries[h * size + d] * widen(keys[key + n][at + d]);
    }
}

// For each head, sum = sum * kept + the `values`, each times its weight. The sums are `stride` apart.
template <int Heads, class Kept, class Meanwhile>
inline void add_weighted(float* sum, int64_t stride, const float* kept, const float* weights,
                         const Kept* const* values, int64_t at, int64_t count, int64_t size,
                         Meanwhile&& meanwhile) {
    int64_t d = 0;
    for (; d + LANES <= size; d += 4 * LANES)
        with_constant<4>(std::min<int64_t>((size - d) / LANES, 4), [&]<int Width>() {
            Lanes sums[Heads][Width];
#pragma GCC unroll 24
            for (int i = 0; i < Heads * Width; i++)
                sums[i / Width][i % Width] =
                    load(sum + i / Width * stride + d + i % Width * LANES) * kept[i / Width];
            for (int64_t key = 0; key < count; key++) {
                if (key % 4 == 0) meanwhile();
#pragma GCC unroll 4
                for (int n = 0; n < Width; n++) {
                    const Lanes read = load(values[key] + at + d + n * LANES);
#pragma GCC unroll 6
                    for (int h = 0; h < Heads; h++)
                        sums[h][n] = multiply_add(splat(weights[h * BLOCK + key]), read, sums[h][n]);
                }
            }
#pragma GCC unroll 24
            for (int i = 0; i < Heads * Width; i++)
                store(sum + i / Width * stride + d + i % Width * LANES, sums[i / Width][i % Width]);
        });
    for (d = size / LANES * LANES; d < size; d++)
        for (int h = 0; h < Heads; h++) {
            float& total = sum[h * stride + d];
            total *= kept[h];
            for (int64_t key = 0; key < count; key++)
                total += weights[h * BLOCK + key] * widen(values[key][at + d]);
        }
}

// Turns scores into weights relative to the new top score, and updates `own`. Returns what is kept of the
// old.
inline float soften(const Layer& layer, float* scores, int64_t count, float* own) {
    for (int64_t key = 0; key < BLOCK; key += LANES) store(scores + key, layer.score(load(scores + key)));
    std::fill(scores + count, scores + BLOCK, -INFINITY);
    Lanes tops = splat(own[0]), sums = {};
    for (int64_t key = 0; key < BLOCK; key += LANES) tops = greater(tops, load(scores + key));
    const float top = greatest(tops), base = top == -INFINITY ? 0 : top;
    for (int64_t key = 0; key < BLOCK; key += LANES) {
        const Lanes weights = exp_of_negative(load(scores + key) - base);
        store(scores + key, weights);
        sums += weights;
    }
    const float kept = exp_of_negative(splat(own[0] - base))[0];
    own[0] = top, own[1] = own[1] * kept + total(sums);
    return kept;
}

// For each head, `out` gets the top score, the sum of the weights relative to it, and the weighted values.
template <class Kept>
void attend_part(const Layer& layer, const Batch& batch, int64_t row, int64_t first, int64_t stop,
                 const float* q, float* out) {
    const int64_t width = layer.value_dim + 2, group = layer.group(), end = batch.indices[row] + 1;
    const int64_t passes = (group + MOST_HEADS - 1) / MOST_HEADS, together = (group + passes - 1) / passes;
    const int64_t turns = layer.kv_heads * passes * BLOCK / 4 * (1 + layer.value_dim / (4 * LANES));
    std::fill_n(out, layer.heads * width, 0.f);
    for (int64_t head = 0; head < layer.heads; head++) out[head * width] = -INFINITY;
    for (; first < stop; first += BLOCK) {
        // The next block is likely this thread's too.
        const Block<Kept> block(layer, batch, row, first, stop), next(layer, batch, row, first + BLOCK, end);
        Fetcher<Kept> meanwhile(layer, next, turns);
        for (int64_t kv_head = 0; kv_head < layer.kv_heads; kv_head++)
            for (int64_t done = 0; done < group; done += together)
                with_constant<MOST_HEADS>(std::min(together, group - done), [&]<int Heads>() {
                    const int64_t head = kv_head * group + done;
                    float scores[Heads * BLOCK] = {}, kept[Heads], *own = out + head * width;
                    dot_products<Heads>(q + head * layer.head_dim, block.keys, kv_head * layer.head_dim,
                                        block.count, layer.head_dim, scores, meanwhile);
                    for (int h = 0; h < Heads; h++)
                        kept[h] = soften(layer, scores + h * BLOCK, block.count, own + h * width);
                    add_weighted<Heads>(own + 2, width, kept, scores, block.values, kv_head * layer.value_dim,
                                        block.count, layer.value_dim, meanwhile);
                });
    }
}

inline void join_parts(const Layer& layer, const float* parts, int64_t count, float sink, float* out) {
    const int64_t stride = layer.heads * (layer.value_dim + 2);
    float top = sink, shares[MOST_PARTS] = {};
    for (int64_t part = 0; part < count; part++) top = std::max(top, parts[part * stride]);
    float sum = std::exp(sink - top);
    for (int64_t part = 0; part < count; part++)
        sum += parts[part * stride + 1] * (shares[part] = std::exp(parts[part * stride] - top));
    const float* values[MOST_PARTS];
    for (int64_t part = 0; part < MOST_PARTS; part++)
        values[part] = parts + std::min(part, count - 1) * stride, shares[part] /= sum;
    std::fill_n(out, layer.value_dim, 0.f);
    const float kept = 0;
    add_weighted<1>(out, 0, &kept, shares, values, 2, count, layer.value_dim, [] {});
}

// Attends for the rows that `rows` lists. `sinks` may be null.
template <class Kept>
void attend_rows(const Layer& layer, const Batch& batch, const std::vector<int64_t>& rows, const float* q,
                 const float* sinks, float* out) {
    const int64_t width = layer.value_dim + 2, count = rows.size();
    std::vector<int64_t> starts(count + 1);
    for (int64_t n = 0; n < count; n++)
        starts[n + 1] = starts[n] + Context(layer, batch.indices[rows[n]]).parts;
    const int64_t tasks = starts[count];
    const std::unique_ptr<float[]> parts(new float[tasks * layer.heads * width]);
#pragma omp parallel if (tasks > 1 && tasks * BLOCK * layer.heads * layer.head_dim > WORTH_THREADS)
    {
#pragma omp for schedule(guided)
        for (int64_t task = 0; task < tasks; task++) {
            const int64_t n = std::upper_bound(&starts[0], &starts[count], task) - &starts[1], row = rows[n];
            const Context context(layer, batch.indices[row]);
            const int64_t first = context.first + (task - starts[n]) * context.part_length;
            attend_part<Kept>(layer, batch, row, first, std::min(first + context.part_length, context.stop),
                              q + row * layer.heads * layer.head_dim, &parts[task * layer.heads * width]);
        }
#pragma omp for collapse(2) nowait
        for (int64_t n = 0; n < count; n++)
            for (int64_t head = 0; head < layer.heads; head++)
                join_parts(layer, &parts[(starts[n] * layer.heads + head) * width], starts[n + 1] - starts[n],
                           sinks ? sinks[head] : -INFINITY,
                           out + (rows[n] * layer.heads + head) * layer.value_dim);
    }
}

}  // namespace aotc
