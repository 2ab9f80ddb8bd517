// Absorbed latent attention in float32, for steps with few rows. `layers/latent/cpu_backend.py` calls it.
// It is attention with one KV head, whose keys and values are both the latents, between two products with
// the weight.
#include "attention.cpp"

namespace aotc {
namespace {

constexpr int64_t STRIP = 8;  // rows of the weight, which stay in the cache while every query goes by

// As `LatentSpec` in `layers/latent/spec.py`.
struct Site {
    int64_t heads, own_dim, shared_dim, value_dim, rank;
    float scale;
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
        for (size_t at = 0; at < STRIP * LANES * sizeof(Stored); at += 64) __builtin_prefetch(next + at, 0, 2);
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

template <class Stored>
bool attend_latent(const Site& site, const Batch& batch, const float* q, const float* latents,
                   const Stored* weight, float* kept, float* out) {
    const int64_t rank = site.rank, width = rank + site.shared_dim, head_dim = site.own_dim + site.shared_dim;
    const int64_t queries = batch.rows * site.heads, head_size = (site.own_dim + site.value_dim) * rank;
    std::unique_ptr<float[]> scratch(new (std::nothrow) float[2 * queries * width]);
    if (!scratch) return false;
    float *absorbed = scratch.get(), *mixed = absorbed + queries * width;
    const bool is_worth_threads = queries * head_size > WORTH_THREADS;

#pragma omp parallel for if (is_worth_threads)
    for (int64_t head = 0; head < site.heads; head++) {
        for (int64_t query = head; query < queries; query += site.heads) {
            std::fill_n(absorbed + query * width, rank, 0.f);
            std::copy_n(q + query * head_dim + site.own_dim, site.shared_dim, absorbed + query * width + rank);
        }
        for (int64_t first = 0; first < site.own_dim; first += STRIP) {
            const Strip<Stored> strip(weight + head * head_size + first * rank, site.own_dim - first, rank);
            for (int64_t query = head; query < queries; query += site.heads)
                strip.add_to(absorbed + query * width, q + query * head_dim + first);
        }
    }
    const Layer layer{site.heads, 1, width, width, 0, 0, site.scale, 0, kept, kept};
    if (!aotc_attend(&layer, &batch, absorbed, latents, latents, nullptr, mixed)) return false;
#pragma omp parallel for collapse(2) if (is_worth_threads)
    for (int64_t head = 0; head < site.heads; head++)
        for (int64_t first = 0; first < site.value_dim; first += STRIP) {
            const Stored* rows = weight + head * head_size + (site.own_dim + first) * rank;
            const Strip<Stored> strip(rows, site.value_dim - first, rank);
            for (int64_t query = head; query < queries; query += site.heads)
                strip.multiply(mixed + query * width, out + query * site.value_dim + first);
        }
    return true;
}

}  // namespace
}  // namespace aotc

// Writes `latents` to `kept`, then attends. The weight is float32, bfloat16 or float16, for a `dtype` of 0, 1
// or 2. Returns false if memory ran out.
extern "C" bool aotc_attend_latent(const void* site, const void* batch, const float* q, const float* latents,
                                   const void* weight, float* kept, float* out, int64_t dtype) {
    const auto with = [&](auto* stored) {
        return attend_latent(*(const Site*)site, *(const Batch*)batch, q, latents, stored, kept, out);
    };
    if (dtype == 0) return with((const float*)weight);
    return dtype == 1 ? with((const BFloat16*)weight) : with((const Float16*)weight);
}
