// Draws each row's next token, as `runtime/sampling/sampler.py` does with torch's operators, but with no sort
// of the vocabulary and no noise for a token that cannot win.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <new>
#include <numeric>

#include "lanes.h"

namespace aotc {
namespace {

// As in `layers/sampling.py`.
constexpr uint32_t MIX_A = -2048144789, MIX_B = -1028477387, GOLDEN = -1640531527;
struct Settings {
    double temperature, top_k, top_p, log_min_p, first_key, second_key;
};

// Scores are counted by the leading bits of their size: 128 buckets for each power of two from 2^-12 to 2^8.
constexpr int FIRST_BITS = (127 - 12) << 7, BUCKETS = 20 << 7;

using Bits = uint32_t __attribute__((vector_size(sizeof(Lanes))));

// The bucket of each score, or `BUCKETS` for one that is less than `least`.
Integers buckets_of(Lanes scores, float least) {
    const Integers leading = Integers(Bits(scores) << 1 >> 17) - FIRST_BITS, none = {};
    return scores < least      ? none + BUCKETS
           : leading < 0       ? none
           : leading < BUCKETS ? leading
                               : none + BUCKETS - 1;
}

bool any(Integers holds) {
#ifdef __AVX512F__
    return _mm512_test_epi32_mask(__m512i(holds), __m512i(holds));
#else
    return _mm256_movemask_ps(Lanes(holds));
#endif
}

// A score is a logit less the row's best, over the temperature, and a weight is its exponential. Both arrays
// are filled up to whole registers with tokens that are never drawn.
struct Row {
    int64_t width;
    float *scores, *weights, *spare;

    void fill(const float* logits, float best, float temperature) const {
        std::copy_n(logits, width, scores);
        std::fill_n(scores + width, LANES, -INFINITY);
        for (int64_t at = 0; at < width; at += LANES) {
            const Lanes score = (load(scores + at) - best) / temperature;
            store(scores + at, score), store(weights + at, exp_of_negative(score));
        }
    }

    // The greatest score at which the `worth` of it and of all above it reaches `goal(the worth of all)`.
    // Only scores from `least` up count.
    template <class Worth, class Goal>
    float lowest_to_reach(float least, Worth worth, Goal goal) const {
        double sums[BUCKETS + 1] = {};
        for (int64_t at = 0; at < width; at += LANES) {
            const Integers buckets = buckets_of(load(scores + at), least);
            if (!any(buckets < BUCKETS)) continue;
            for (int lane = 0; lane < LANES; lane++) sums[buckets[lane]] += worth(weights[at + lane]);
        }
        double left = goal(std::accumulate(sums, sums + BUCKETS, 0.));
        int bucket = 0;
        for (; bucket < BUCKETS && left > sums[bucket]; bucket++) left -= sums[bucket];
        if (bucket == BUCKETS) return least;
        float* end = spare;
        for (int64_t at = 0; at < width; at += LANES)
            if (const Integers inside = buckets_of(load(scores + at), least) == bucket; any(inside))
                for (int lane = 0; lane < LANES; lane++) *end = scores[at + lane], end -= inside[lane];
        std::sort(spare, end, std::greater<float>());
        for (float* score = spare; score < end; score++)
            if ((left -= worth(std::exp(*score))) <= 0 || score + 1 == end) return *score;
        return least;
    }

    // Gumbel-max. A token's noise is less than -log of its uniform number, so few can beat the best so far.
    int64_t draw(float lowest, uint32_t first_key, uint32_t added) const {
        Bits keys;
        for (int lane = 0; lane < LANES; lane++) keys[lane] = lane * GOLDEN;
        float top = -INFINITY, bar = 0;
        int64_t drawn = 0;
        for (int64_t at = 0; at < width; at += LANES, keys += LANES * GOLDEN) {
            Bits bits = keys ^ first_key;
            bits = (bits ^ Bits(Integers(bits) >> 16)) * MIX_A + added;
            for (uint32_t multiplier : {MIX_B, MIX_A})
                bits = (bits ^ Bits(Integers(bits) >> 15)) * multiplier;
            const Lanes uniform =
                (__builtin_convertvector(Integers(bits & 0x7FFFFFFF), Lanes) + 0.5f) * 0x1p-31f;
            const Integers may_win = (load(scores + at) >= lowest) & (load(weights + at) > uniform * bar);
            if (!any(may_win)) continue;
            for (int lane = 0; lane < LANES; lane++) {
                if (!may_win[lane]) continue;
                const float noise = -std::log(-std::log1p(-std::min(uniform[lane], 1 - 0x1p-24f)));
                if (scores[at + lane] + noise > top) top = scores[at + lane] + noise, drawn = at + lane;
            }
            bar = 0.999f * std::exp(top);
        }
        return drawn;
    }
};

int64_t sample(const Row& row, const Settings& settings, int64_t position) {
    float lowest = -INFINITY;
    if (settings.top_k < row.width)
        lowest =
            row.lowest_to_reach(lowest, [](float) { return 1.; }, [&](double) { return settings.top_k; });
    if (settings.top_p < 1)
        lowest = row.lowest_to_reach(
            lowest, [](float weight) { return weight; }, [&](double all) { return all * settings.top_p; });
    return row.draw(std::max(lowest, float(settings.log_min_p)), int32_t(settings.first_key),
                    int32_t(settings.second_key) + uint32_t(position) * GOLDEN);
}

}  // namespace
}  // namespace aotc

using namespace aotc;

// `tokens` comes with each row's likeliest token, whose logit is `best`. It stays in a row that is greedy or
// whose best is not finite. Returns false if memory ran out.
extern "C" bool aotc_sample(const float* logits, const float* best, const double* table, const int64_t* slots,
                            const int64_t* positions, int64_t* tokens, int64_t rows, int64_t width) {
    const int64_t threads = std::min<int64_t>(omp_get_max_threads(), rows), size = width + LANES;
    const std::unique_ptr<float[]> memory(new (std::nothrow) float[threads * 3 * size]);
    if (!memory) return false;
#pragma omp parallel for if (threads > 1)
    for (int64_t thread = 0; thread < threads; thread++) {
        float* own = &memory[thread * 3 * size];
        const Row row{width, own, own + size, own + 2 * size};
        for (int64_t at = thread; at < rows; at += threads) {
            const Settings& settings = ((const Settings*)table)[slots[at]];
            if (!(settings.temperature > 0 && std::isfinite(best[at]))) continue;
            row.fill(logits + at * width, best[at], std::max(float(settings.temperature), 1e-20f));
            tokens[at] = sample(row, settings, positions[at]);
        }
    }
    return true;
}
