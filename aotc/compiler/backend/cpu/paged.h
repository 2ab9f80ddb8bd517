// A layer's keys and values in the paged KV store, as the attention kernels read them.
#pragma once
#include <algorithm>
#include <cmath>

#include "lanes.h"

namespace aotc {

constexpr int64_t BLOCK = 32;               // keys
constexpr int64_t WORTH_THREADS = 1 << 14;  // multiplications

// As `AttentionSpec` in `layers/attention/spec.py`, with the store that holds this layer's keys and values.
struct Layer {
    int64_t heads, kv_heads, head_dim, value_dim, window, chunk;
    float scale, softcap;
    void *keys, *values;

    int64_t group() const { return heads / kv_heads; }
    int64_t key_size() const { return kv_heads * head_dim; }
    int64_t value_size() const { return kv_heads * value_dim; }

    // The scores of queries and keys whose dot products are `products`.
    Lanes score(Lanes products) const {
        return softcap ? softcap * tanh_of(products * (scale / softcap)) : products * scale;
    }

    // The earliest token that the one at `index` attends to.
    int64_t first_seen(int64_t index) const {
        return std::max(window ? std::max<int64_t>(index + 1 - window, 0) : 0,
                        chunk ? index / chunk * chunk : 0);
    }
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
            keys[key] = (const Kept*)layer.keys + slot * layer.key_size();
            values[key] = (const Kept*)layer.values + slot * layer.value_size();
        }
    }
};

// Writes each row's key and value to the store.
template <class Kept>
void write_rows(const Layer& layer, const Batch& batch, const Kept* k, const Kept* v) {
    const int64_t key_size = layer.key_size(), value_size = layer.value_size();
#pragma omp parallel for if (batch.rows * key_size > WORTH_THREADS)
    for (int64_t row = 0; row < batch.rows; row++) {
        const int64_t slot = batch.token_slot(row, batch.indices[row]);
        std::copy_n(k + row * key_size, key_size, (Kept*)layer.keys + slot * key_size);
        std::copy_n(v + row * value_size, value_size, (Kept*)layer.values + slot * value_size);
    }
}

// Calls `work` with `count`, from 1 to `Most`, as its template argument.
template <int Most, class Work>
inline void with_constant(int64_t count, Work work) {
    if (count == Most) return work.template operator()<Most>();
    if constexpr (Most > 1) with_constant<Most - 1>(count, work);
}

}  // namespace aotc
