// Float32 attention over the paged KV store, for steps with few rows. `layers/attention/cpu_backend.py`
// calls it. `latent.cpp` includes it, and may have a store of 16-bit numbers.
#include <algorithm>
#include <cmath>
#include <memory>
#include <new>

#include "lanes.h"

namespace aotc {
namespace {

// A row's context is split by its length alone, so its result depends on neither the batch nor the threads.
constexpr int64_t BLOCK = 32, MOST_PARTS = 32;
constexpr int64_t WORTH_THREADS = 1 << 14;  // multiplications

// As `AttentionSpec` in `layers/attention/spec.py`, with the store that holds this layer's keys and values.
struct Layer {
    int64_t heads, kv_heads, head_dim, value_dim, window, chunk;
    float scale, softcap;
    void *keys, *values;
};

// Row `r` is the token at `indices[r]` of the sequence whose pages are in row `slots[r]` of `table`.
struct Batch {
    int64_t rows, page_size, table_width;
    const int32_t* table;
    const int64_t *slots, *indices;

    int64_t token_slot(int64_t row, int64_t index) const {
        return table[slots[row] * table_width + index / page_size] * page_size + index % page_size;
    }
};

struct Context {
    int64_t first, stop, part_length, parts;
    Context(const Layer& layer, int64_t index) : first(0), stop(index + 1) {
        if (layer.window) first = std::max(first, stop - layer.window);
        if (layer.chunk) first = std::max(first, index / layer.chunk * layer.chunk);
        part_length = (stop - first + BLOCK * MOST_PARTS - 1) / (BLOCK * MOST_PARTS) * BLOCK;
        parts = (stop - first + part_length - 1) / part_length;
    }
};

// `count` is rounded up to four, so `keys` must have that many.
template <class Kept>
void dot_products(const float* query, const Kept* const* keys, int64_t at, int64_t count, int64_t size,
                  float* out) {
    for (int64_t key = 0; key < count; key += 4) {
        Lanes sums[4] = {};
        int64_t d = 0;
        for (; d + LANES <= size; d += LANES)
#pragma GCC unroll 4
            for (int n = 0; n < 4; n++)
                sums[n] = multiply_add(load(query + d), load(keys[key + n] + at + d), sums[n]);
        _mm_storeu_ps(out + key, totals(sums));
        for (; d < size; d++)
            for (int n = 0; n < 4; n++) out[key + n] += query[d] * widen(keys[key + n][at + d]);
    }
}

// sum = sum * kept + the `values`, each times its weight.
template <class Kept>
void add_weighted(float* sum, float kept, const float* weights, const Kept* const* values, int64_t at,
                  int64_t count, int64_t size) {
    int64_t d = 0;
    for (; d + LANES <= size; d += LANES) {
        Lanes sums[4] = {load(sum + d) * kept};
        for (int64_t key = 0; key < count; key += 4)
#pragma GCC unroll 4
            for (int n = 0; n < 4; n++)
                sums[n] = multiply_add(splat(weights[key + n]), load(values[key + n] + at + d), sums[n]);
        store(sum + d, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    for (; d < size; d++) {
        sum[d] *= kept;
        for (int64_t key = 0; key < count; key++) sum[d] += weights[key] * widen(values[key][at + d]);
    }
}

template <class Kept>
void fetch(const Kept* at, int64_t count) {
    for (int64_t d = 0; d < count; d += 64 / sizeof(Kept)) __builtin_prefetch(at + d, 0, 2);
}

// Where a block's keys and values are. A short block is filled with its last token, as an unused slot may
// hold NaN.
template <class Kept>
struct Block {
    const Kept *keys[BLOCK], *values[BLOCK];
    int64_t count;
    Block(const Layer& layer, const Batch& batch, int64_t row, int64_t first, int64_t stop)
        : count(std::clamp<int64_t>(stop - first, 0, BLOCK)) {
        for (int64_t key = 0, slot = 0, left = 0; key < BLOCK && count; key++) {
            if (key < count && !left--) {
                slot = batch.token_slot(row, first + key);
                left = batch.page_size - 1 - slot % batch.page_size;
            } else if (key < count) {
                slot++;
            }
            keys[key] = (const Kept*)layer.keys + slot * layer.kv_heads * layer.head_dim;
            values[key] = (const Kept*)layer.values + slot * layer.kv_heads * layer.value_dim;
        }
    }
};

// Turns scores into weights relative to the new top score, and updates `own`. Returns what is kept of the
// old.
float soften(const Layer& layer, float* scores, int64_t count, float* own) {
    for (int64_t key = 0; key < BLOCK; key += LANES) store(scores + key, load(scores + key) * layer.scale);
    if (layer.softcap)
        for (int64_t key = 0; key < count; key++)
            scores[key] = layer.softcap * std::tanh(scores[key] / layer.softcap);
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
    const int64_t width = layer.value_dim + 2, group = layer.heads / layer.kv_heads;
    const int64_t key_size = layer.kv_heads * layer.head_dim, value_size = layer.kv_heads * layer.value_dim;
    const int64_t share = (BLOCK + layer.heads - 1) / layer.heads, end = batch.indices[row] + 1;
    std::fill_n(out, layer.heads * width, 0.f);
    for (int64_t head = 0; head < layer.heads; head++) out[head * width] = -INFINITY;
    for (; first < stop; first += BLOCK) {
        const Block<Kept> block(layer, batch, row, first, stop), next(layer, batch, row, first + BLOCK, end);
        for (int64_t head = 0; head < layer.heads; head++) {
            // Each head asks memory for a share of the next block, which is likely this thread's too.
            const int64_t from = head * share, until = std::min(from + share, next.count);
            float scores[BLOCK] = {}, *own = out + head * width;
            for (int64_t key = from; key < until; key++) fetch(next.keys[key], key_size);
            dot_products(q + head * layer.head_dim, block.keys, head / group * layer.head_dim, block.count,
                         layer.head_dim, scores);
            for (int64_t key = from; key < until; key++) fetch(next.values[key], value_size);
            const float kept = soften(layer, scores, block.count, own);
            add_weighted(own + 2, kept, scores, block.values, head / group * layer.value_dim, block.count,
                         layer.value_dim);
        }
    }
}

void join_parts(const Layer& layer, const float* parts, int64_t count, float sink, float* out) {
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
    add_weighted(out, 0, shares, values, 2, count, layer.value_dim);
}

// Writes `k` and `v` to the store, then attends. `sinks` may be null. Returns false if memory ran out.
template <class Kept>
bool attend(const Layer& layer, const Batch& batch, const float* q, const Kept* k, const Kept* v,
            const float* sinks, float* out) {
    const int64_t key_size = layer.kv_heads * layer.head_dim, value_size = layer.kv_heads * layer.value_dim;
    const int64_t width = layer.value_dim + 2;
    std::unique_ptr<int64_t[]> starts(new (std::nothrow) int64_t[batch.rows + 1]());
    if (!starts) return false;
    for (int64_t row = 0; row < batch.rows; row++) {
        const int64_t slot = batch.token_slot(row, batch.indices[row]);
        std::copy_n(k + row * key_size, key_size, (Kept*)layer.keys + slot * key_size);
        std::copy_n(v + row * value_size, value_size, (Kept*)layer.values + slot * value_size);
        starts[row + 1] = starts[row] + Context(layer, batch.indices[row]).parts;
    }
    const int64_t tasks = starts[batch.rows];
    std::unique_ptr<float[]> parts(new (std::nothrow) float[tasks * layer.heads * width]);
    if (!parts) return false;
#pragma omp parallel if (tasks > 1 && tasks * BLOCK * layer.heads * layer.head_dim > WORTH_THREADS)
    {
#pragma omp for schedule(guided)
        for (int64_t task = 0; task < tasks; task++) {
            const int64_t row = std::upper_bound(&starts[0], &starts[batch.rows], task) - &starts[1];
            const Context context(layer, batch.indices[row]);
            const int64_t first = context.first + (task - starts[row]) * context.part_length;
            attend_part<Kept>(layer, batch, row, first, std::min(first + context.part_length, context.stop),
                              q + row * layer.heads * layer.head_dim, &parts[task * layer.heads * width]);
        }
#pragma omp for collapse(2) nowait
        for (int64_t row = 0; row < batch.rows; row++)
            for (int64_t head = 0; head < layer.heads; head++)
                join_parts(layer, &parts[(starts[row] * layer.heads + head) * width],
                           starts[row + 1] - starts[row], sinks ? sinks[head] : -INFINITY,
                           out + (row * layer.heads + head) * layer.value_dim);
    }
    return true;
}

}  // namespace
}  // namespace aotc

using namespace aotc;

extern "C" bool aotc_attend(const void* layer, const void* batch, const float* q, const float* k,
                            const float* v, const float* sinks, float* out) {
    return attend(*(const Layer*)layer, *(const Batch*)batch, q, k, v, sinks, out);
}
