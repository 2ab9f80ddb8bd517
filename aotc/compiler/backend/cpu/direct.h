// A few rows times a packed weight, whose codes go from memory into the sums without being stored as floats.
#pragma once
#include "codes.h"

namespace aotc {

constexpr int64_t BAND = 32;  // rows of the weight whose factors are read together

// `rows` rows of `inner` floats, times `columns` rows of a weight from its row `first`.
struct Product {
    const float* x;
    int64_t rows, inner, first, columns;
    float* out;
};

// One step of an input row: `Codes::RUNS` runs of it in the order of the codes, and for each half of a run
// that has its own scale, what a zero of 1 adds to each lane.
template <class Codes, int Halves>
struct Step {
    Lanes inputs[Codes::VECTORS], offsets[Halves];
};

template <class Codes, int Halves>
void arrange(const float* x, int64_t count, float zero, Step<Codes, Halves>& step) {
    float padded[Codes::RUNS * RUN];
    if (count < Codes::RUNS * RUN) {
        std::fill(std::copy_n(x, std::max<int64_t>(count, 0), padded), std::end(padded), 0.f);
        x = padded;
    }
    Lanes offsets[Halves] = {};
#pragma GCC unroll 8
    for (int v = 0; v < Codes::VECTORS; v++) {
        Lanes inputs;
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; lane++) inputs[lane] = x[Codes::column(v, lane)];
        offsets[Codes::half_of(v) % Halves] -= inputs * zero;
        step.inputs[v] = inputs * Codes::worth(v);
    }
    std::copy_n(offsets, Halves, step.offsets);
}

// Neighbouring rows of the weight. Their codes are `bytes` apart, and their factors are `units` apart.
struct Rows {
    const uint8_t* codes;
    const float *scales, *zeros;
    int64_t bytes, units;
    // The stored scales of the next band, to be fetched meanwhile, and the bytes of them that a row has.
    const char* next_scales;
    int64_t scale_bytes;
};

// Adds step `s` of each row to its sum. A group is summed first, and scaled once.
template <class Codes, int Halves, bool Zeros>
__attribute__((always_inline)) inline void add_step(const Step<Codes, Halves>& step, const Rows& rows,
                                                    int64_t s, int runs, Lanes* sums) {
    constexpr int STEP_BYTES = Codes::RUNS * RUN * Codes::BITS / 8;
    const uint8_t* ahead = rows.codes + STREAMS * rows.bytes + FETCH_AHEAD;
    Codes codes[STREAMS];
#pragma GCC unroll 4
    for (int n = 0; n < STREAMS; n++) {
        if (n * STEP_BYTES % 64 == 0) __builtin_prefetch(ahead + (s * STREAMS + n) * STEP_BYTES);
        codes[n].read(rows.codes + n * rows.bytes + s * STEP_BYTES, runs);
    }
#pragma GCC unroll 2
    for (int half = 0; half < Halves; half++) {
        const int64_t unit = s * Codes::RUNS * Halves + half;
        Lanes groups[STREAMS];
#pragma GCC unroll 4
        for (int n = 0; n < STREAMS; n++) {
            groups[n] = step.offsets[half];
            if (Zeros) groups[n] *= Codes::template factors<Halves>(rows.zeros + n * rows.units + unit);
        }
#pragma GCC unroll 8
        for (int v = 0; v < Codes::VECTORS; v++) {
            if (Codes::half_of(v) % Halves != half) continue;
#pragma GCC unroll 4
            for (int n = 0; n < STREAMS; n++) {
                groups[n] = multiply_add(codes[n].vector(v), step.inputs[v], groups[n]);
                // Without this GCC finishes one row first, and each product waits for the one before it.
                asm volatile("" : "+v"(groups[n]));
            }
        }
#pragma GCC unroll 4
        for (int n = 0; n < STREAMS; n++)
            sums[n] = multiply_add(
                groups[n], Codes::template factors<Halves>(rows.scales + n * rows.units + unit), sums[n]);
    }
}

// One row of the input times `count` rows of the weight, which is a multiple of `STREAMS`.
template <class Codes, int Halves, bool Zeros>
__attribute__((noinline)) void multiply_band(const Step<Codes, Halves>* input, Rows rows, int64_t count,
                                             float* out) {
    const int64_t runs = rows.bytes / (RUN * Codes::BITS / 8), whole = runs / Codes::RUNS;
    for (int64_t n = 0; n < count; n += STREAMS) {
        for (int64_t at = 0; at < STREAMS * rows.scale_bytes; at += 64)
            __builtin_prefetch(rows.next_scales + n * rows.scale_bytes + at);
        Lanes sums[STREAMS] = {};
        for (int64_t s = 0; s < whole; s++)
            add_step<Codes, Halves, Zeros>(input[s], rows, s, Codes::RUNS, sums);
        if (runs % Codes::RUNS)
            add_step<Codes, Halves, Zeros>(input[whole], rows, whole, runs % Codes::RUNS, sums);
        _mm_storeu_ps(out + n, totals(sums));
        rows.codes += STREAMS * rows.bytes, rows.scales += STREAMS * rows.units;
        if (Zeros) rows.zeros += STREAMS * rows.units;
    }
}

// For a few rows, which multiply the codes as they are read. The rows of the weight come in whole streams.
template <class Codes, int Halves, bool Zeros>
void directly(const Packed& weight, const Product& product) {
    const int64_t row_bytes = weight.width * Codes::BITS / 8, columns = product.columns;
    const int64_t scale_bytes = weight.groups * bytes_of(weight.scale);
    const int64_t steps = (weight.width / RUN + Codes::RUNS - 1) / Codes::RUNS;
#pragma omp parallel if (product.rows * columns * weight.width > WORTH_THREADS)
    {
        std::vector<Step<Codes, Halves>> arranged(product.rows * steps);
        for (int64_t m = 0; m < product.rows; m++)
            for (int64_t s = 0, k = 0; s < steps; s++, k += Codes::RUNS * RUN)
                arrange(product.x + m * product.inner + k, product.inner - k, Zeros ? 1 : Codes::ZERO,
                        arranged[m * steps + s]);
        Factors factors(weight, RUN / Halves, BAND);
#pragma omp for schedule(static) nowait
        for (int64_t start = 0; start < columns; start += BAND) {
            const int64_t count = std::min(BAND, columns - start);
            factors.read<typename Codes::Zero>(product.first + start, count);
            const char* next = (const char*)weight.scales + (product.first + start + count) * scale_bytes;
            const Rows band{weight.values + (product.first + start) * row_bytes,
                            factors.scales.data(),
                            factors.zeros.data(),
                            row_bytes,
                            factors.pitch,
                            next,
                            scale_bytes};
            for (int64_t m = 0; m < product.rows; m++)
                multiply_band<Codes, Halves, Zeros>(&arranged[m * steps], band, count,
                                                    product.out + m * columns + start);
        }
    }
}

}  // namespace aotc
