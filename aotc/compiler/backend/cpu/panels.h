// A matrix product for many rows, on the CPUs where it is faster than torch's BLAS.
#pragma once
#include <algorithm>

#include "lines.h"

namespace aotc {

constexpr int64_t PANEL_LENGTH = 768;  // a panel stays in a core's own cache

// MKL uses no AVX-512 on AMD's CPUs.
inline bool beats_blas() { return LANES == 16 && __builtin_cpu_is("amd"); }

// Adds `count` columns of up to `HEIGHT` rows of `x` times a panel to `out`, or with `is_first` writes them.
inline void times_panel(const float* x, int64_t rows, int64_t inner, const Line* panel, int64_t length,
                        float* out, int64_t stride, int64_t count, bool is_first) {
    const float* starts[HEIGHT];
    for (int n = 0; n < HEIGHT; n++) starts[n] = x + std::min<int64_t>(n, rows - 1) * inner;
    Lanes sums[HEIGHT][WIDTH] = {};
    accumulate(sums, panel, length, [&](int n, int64_t k) { return starts[n][k]; });
    Line results[HEIGHT];
#pragma GCC unroll 24
    for (int i = 0; i < HEIGHT * WIDTH; i++) results[i / WIDTH].lanes[i % WIDTH] = sums[i / WIDTH][i % WIDTH];
    for (int64_t n = 0; n < std::min<int64_t>(rows, HEIGHT); n++, out += stride) {
        int64_t at = 0;
        for (; at + LANES <= count; at += LANES)
            store(out + at, load(&results[n][at]) + (is_first ? Lanes{} : load(out + at)));
        for (; at < count; at++) out[at] = results[n][at] + (is_first ? 0 : out[at]);
    }
}

// As `blas` in `products.h`. A panel is part of `TILE` rows of the weight, transposed.
inline void by_panels(const float* x, int64_t rows, int64_t inner, const float* weight, int64_t width,
                      int64_t columns, float* out, int64_t stride) {
    const int64_t parts = std::max<int64_t>((inner + PANEL_LENGTH - 1) / PANEL_LENGTH, 1);
#pragma omp parallel for schedule(dynamic)
    for (int64_t first = 0; first < columns; first += TILE) {
        const int64_t count = std::min(TILE, columns - first);
        Line panel[PANEL_LENGTH];
        for (int64_t part = 0; part < parts; part++) {
            const int64_t from = inner * part / parts, length = inner * (part + 1) / parts - from;
            for (int64_t start = 0; start < length; start += 64)
                for (int64_t n = 0; n < TILE; n++) {
                    const float* row = weight + (first + std::min(n, count - 1)) * width + from;
                    for (int64_t k = start; k < std::min(start + 64, length); k++) panel[k][n] = row[k];
                }
            for (int64_t row = 0; row < rows; row += HEIGHT)
                times_panel(x + row * inner + from, rows - row, inner, panel, length,
                            out + row * stride + first, stride, count, part == 0);
        }
    }
}

}  // namespace aotc
