// The innermost loop of a large matrix product: a few registers of one factor, times numbers of the other.
#pragma once
#include "lanes.h"

namespace aotc {

constexpr int WIDTH = 3, HEIGHT = REGISTERS / 4;  // of the sums that stay in registers
constexpr int64_t TILE = WIDTH * LANES;

struct Line {
    Lanes lanes[WIDTH];
    float& operator[](int64_t place) { return ((float*)lanes)[place]; }
};

// Adds `steps` products to each of `Height` lines: `given[step]` times the number `number(line, step)`.
template <int Height, class Number>
inline void accumulate(Lanes (&sums)[Height][WIDTH], const Line* given, int64_t steps, Number number) {
    for (int64_t step = 0; step < steps; step++)
#pragma GCC unroll 8
        for (int n = 0; n < Height; n++) {
            const Lanes factor = splat(number(n, step));
#pragma GCC unroll 3
            for (int w = 0; w < WIDTH; w++)
                sums[n][w] = multiply_add(factor, given[step].lanes[w], sums[n][w]);
        }
}

}  // namespace aotc
