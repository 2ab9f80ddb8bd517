// Absorbed latent attention, for steps with few rows. `layers/latent/cpu_backend.py` calls it.
// It is attention with one KV head, whose keys and values are both the latents, between two products with
// the weight. It computes in float32.
#include <new>
#include <numeric>

#include "attend_rows.h"

namespace aotc {
namespace {

constexpr int64_t STRIP = 8;  // rows of the weight, which stay in the cache while every query goes by

// As `LatentSpec` in `layers/latent/spec.py`.
struct Site {
    int64_t heads, own_dim, shared_dim, value_dim, rank;
    float scale;

    int64_t width() const { return rank + shared_dim; }
    int64_t head_size() const { return (own_dim + value_dim) * rank; }  // in the weight
};

// `count` rows of the weight. A short strip is filled with its last row.
template <class Stored>
struct Strip {
    const Stored* rows[STRIP];
    int64_t count, rank;
    Strip(const Stored* first, int64_t left, int64_t rank) : count(std::min(left, STRIP)), rank(rank) {
        for (int64_t n = 0; n < STRIP; n++) rows[n] = first + std::min(n, count - 1) * rank;
    }

    // Each call of this in a pass over the strip asks memory for a share of the next one.
    void fetch_next(int64_t d) const {
        const char* next = (const char*)(rows[0] + (rank + d) * STRIP);
#pragma GCC unroll 8
        for (size_t at = 0; at < STRIP * LANES * sizeof(Stored); at += 64)
            __builtin_prefetch(next + at, 0, 2);
    }

    // Adds the rows to `sum`, each times its factor.
    void add_to(float* sum, const float* given) const {
        float factors[STRIP] = {};
        std::copy_n(given, count, factors);
        int64_t d = 0;
        for (; d + LANES <= rank; d += LANES) {
            Lanes sums[2] = {load(sum + d)};
            fetch_next(d);
#pragma GCC unroll 8
            for (int n = 0; n < STRIP; n++)
                sums[n % 2] = multiply_add(splat(factors[n]), load(rows[n] + d), sums[n % 2]);
            store(sum + d, sums[0] + sums[1]);
        }
        for (; d < rank; d++)
            for (int n = 0; n < count; n++) sum[d] += factors[n] * widen(rows[n][d]);
    }

    // The product of each row with `x`.
    void multiply(const float* x, float* out) const {
        Lanes sums[STRIP] = {};
        int64_t d = 0;
        for (; d + LANES <= rank; d += LANES) {
            fetch_next(d);
#pragma GCC unroll 8
            for (int n = 0; n < STRIP; n++) sums[n] = multiply_add(load(x + d), load(rows[n] + d), sums[n]);
        }
        float results[STRIP];
        _mm_storeu_ps(results, totals(sums));
        _mm_storeu_ps(results + 4, totals(sums + 4));
        for (; d < rank; d++)
            for (int n = 0; n < count; n++) results[n] += x[d] * widen(rows[n][d]);
        std::copy_n(results, count, out);
    }
};

// The `queries`, which count every head of every row, as they meet the latents.
template <class Stored>
void absorb(const Site& site, int64_t queries, const float* q, const Stored* weight, float* out) {
    const int64_t rank = site.rank, width = site.width(), head_dim = site.own_dim + site.shared_dim;
#pragma omp parallel for if (queries * site.head_size() > WORTH_THREADS)
    for (int64_t head = 0; head < site.heads; head++) {
        for (int64_t query = head; query < queries; query += site.heads) {
            std::fill_n(out + query * width, rank, 0.f);
            std::copy_n(q + query * head_dim + site.own_dim, site.shared_dim, out + query * width + rank);
        }
        for (int64_t first = 0; first < site.own_dim; first += STRIP) {
            const Stored* rows = weight + head * site.head_size() + first * rank;
            const Strip<Stored> strip(rows, site.own_dim - first, rank);
            for (int64_t query = head; query < queries; query += site.heads)
                strip.add_to(out + query * width, q + query * head_dim + first);
        }
    }
}

// The values that each query's mean of latents expands to.
template <class Stored>
void expand(const Site& site, int64_t queries, const float* means, const Stored* weight, float* out) {
#pragma omp parallel for collapse(2) if (queries * site.head_size() > WORTH_THREADS)
    for (int64_t head = 0; head < site.heads; head++)
        for (int64_t first = 0; first < site.value_dim; first += STRIP) {
            const Stored* rows = weight + head * site.head_size() + (site.own_dim + first) * site.rank;
            const Strip<Stored> strip(rows, site.value_dim - first, site.rank);
            for (int64_t query = head; query < queries; query += site.heads)
                strip.multiply(means + query * site.width(), out + query * site.value_dim + first);
        }
}

// Calls `work` with `data` as float32, bfloat16 or float16, for a `dtype` of 0, 1 or 2.
template <class Work>
auto as_dtype(int64_t dtype, const void* data, Work work) {
    if (dtype == 0) return work((const float*)data);
    return dtype == 1 ? work((const BFloat16*)data) : work((const Float16*)data);
}

}  // namespace
}  // namespace aotc

using namespace aotc;

// Writes `latents` to `kept`, which both have `dtype`, then attends. Returns false if memory ran out.
extern "C" bool aotc_attend_latent(const void* site_at, const void* batch_at, const float* q,
                                   const void* latents, const void* weight, void* kept, float* out,
                                   int64_t dtype, int64_t weight_dtype) try {
    const Site& site = *(const Site*)site_at;
    const Batch& batch = *(const Batch*)batch_at;
    const int64_t queries = batch.rows * site.heads;
    const std::unique_ptr<float[]> scratch(new float[2 * queries * site.width()]);
    float *absorbed = scratch.get(), *means = absorbed + queries * site.width();
    const Layer layer{site.heads, 1, site.width(), site.width(), 0, 0, site.scale, 0, kept, kept};
    std::vector<int64_t> rows(batch.rows);
    std::iota(rows.begin(), rows.end(), 0);

    as_dtype(weight_dtype, weight, [&](auto* stored) { absorb(site, queries, q, stored, absorbed); });
    as_dtype(dtype, latents, [&]<class Kept>(const Kept* added) {
        write_rows(layer, batch, added, added);
        attend_rows<Kept>(layer, batch, rows, absorbed, nullptr, means);
    });
    as_dtype(weight_dtype, weight, [&](auto* stored) { expand(site, queries, means, stored, out); });
    return true;
} catch (const std::bad_alloc&) {
    return false;
}
