// The operator of `packed.py`: float32 rows times a packed weight, which is never widened as a whole.
#include <functional>
#include <numeric>

#include "direct.h"

namespace aotc {
namespace {

// Past so many rows, it is cheaper to widen the codes once for all of them.
constexpr int64_t most_direct_rows(int bits) { return bits == 4 ? 5 : 3; }

struct Register {
    Lanes lanes;
};

// Writes the floats that one row of the weight stands for. There is a factor for every `Unit` columns.
template <class Codes, int Unit>
void widen_row(const Packed& weight, Factors& factors, int64_t row, float* to) {
    factors.read<typename Codes::Zero>(row, 1);
    const int64_t width = weight.width;
    const uint8_t* codes = weight.values + row * width * Codes::BITS / 8;
    const float *scales = factors.scales.data(), *zeros = weight.zeros ? factors.zeros.data() : nullptr;
    const auto factor = [](const float* all, uint64_t k) {
        return Unit == 1 ? load(all + k) : splat(all[k / Unit]);
    };
    const auto widen_one = [&](const uint8_t* run, int64_t first, float* place) {
        Lanes wide[RUN / LANES];
#pragma GCC unroll 4
        for (int k = 0; k < RUN; k += LANES) {
            const int64_t column = first + k / Unit * Unit;
            const Lanes zero = zeros ? factor(zeros, column) : splat(Codes::ZERO);
            wide[k / LANES] = (Codes::in_order(run, k) - zero) * factor(scales, column);
        }
#pragma GCC unroll 4
        for (int k = 0; k < RUN; k += LANES) store(place + k, wide[k / LANES]);
    };
    int64_t first = 0;
    for (; first + RUN <= width; first += RUN, codes += RUN * Codes::BITS / 8) {
        __builtin_prefetch(codes + FETCH_AHEAD, 0, 2);
        widen_one(codes, first, to + first);
    }
    // Only a row of bytes can end inside a run.
    if (Codes::BITS == 8 && first < width) {
        uint8_t run[RUN] = {};
        float wide[RUN];
        std::copy_n(codes, width - first, run);
        widen_one(run, first, wide);
        std::copy_n(wide, width - first, to + first);
    }
}

using Widen = void (*)(const Packed&, Factors&, int64_t, float*);

// Each thread widens a few rows of the weight, which stay in its cache while a block of the input goes by.
void by_tiles(const Packed& weight, const Product& product, Widen widen, const Factors& blank) {
    const int64_t columns = product.columns, inner = product.inner;
#pragma omp parallel if (product.rows * columns * inner > WORTH_THREADS)
    {
        Factors factors = blank;
        const int64_t pitch = (weight.width + LANES - 1) / LANES;
        std::vector<Register> wide(STREAMS * pitch);
        for (int64_t first = 0; first < product.rows; first += BLOCK_ROWS) {
            const int64_t rows = std::min(BLOCK_ROWS, product.rows - first);
            const int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, height = (rows + tiles - 1) / tiles;
#pragma omp for schedule(static) nowait
            for (int64_t at = 0; at < columns; at += STREAMS) {
                Streams<float> streams;
                for (int n = 0; n < STREAMS; n++) {
                    float* place = (float*)&wide[n * pitch];
                    widen(weight, factors, product.first + std::min(at + n, columns - 1), place);
                    streams.rows[n] = place, streams.columns[n] = at + n;
                }
                for (int64_t m = first; m < first + rows; m += height)
                    tile_of<TILE_ROWS>(std::min(height, first + rows - m), product.x + m * inner, streams,
                                       inner, product.out + m * columns, columns, 0, 0);
            }
        }
    }
}

template <class Codes, bool MayHaveZeros>
void multiply_as(const Packed& weight, const Product& product) {
    const int64_t group = weight.width / weight.groups;
    const int unit = weight.groups == 1 || group % RUN == 0 ? RUN : group % HALF_RUN == 0 ? HALF_RUN : 1;
    if (product.rows <= most_direct_rows(Codes::BITS) && weight.width % RUN == 0 &&
        product.columns % STREAMS == 0) {
        if (unit == RUN && weight.zeros) return directly<Codes, 1, MayHaveZeros>(weight, product);
        if (unit == RUN) return directly<Codes, 1, false>(weight, product);
        // NVFP4 is the one published format with groups of 16.
        if constexpr (std::is_same_v<Codes, E2M1>)
            if (unit == HALF_RUN) return directly<Codes, 2, false>(weight, product);
    }
    const Widen widen = unit == RUN        ? widen_row<Codes, RUN>
                        : unit == HALF_RUN ? widen_row<Codes, HALF_RUN>
                                           : widen_row<Codes, 1>;
    Factors factors(weight, unit, 1);
    if (product.rows <= MOST_ROWS) return by_tiles(weight, product, widen, factors);
    by_blocks(product.x, product.rows, product.inner, weight.width, product.columns, product.out,
              std::function<void(int64_t, float*)>(
                  [=](int64_t n, float* to) mutable { widen(weight, factors, product.first + n, to); }));
}

void multiply(Element element, const Packed& weight, const Product& product) {
    switch (element) {
        case Element::INT4:
            return multiply_as<Int4, true>(weight, product);
        case Element::INT8:
            return multiply_as<Bytes<int8_t>, true>(weight, product);
        case Element::E4M3:
            return multiply_as<Bytes<E4M3>, false>(weight, product);
        case Element::E2M1:
            return multiply_as<E2M1, false>(weight, product);
    }
}

// Row `pair` of the result is a row of the input times expert `ids[pair]`. Each expert takes its rows
// together.
void multiply_routed(Element element, const Packed& weight, const Product& all, const int64_t* ids,
                     int64_t pairs) {
    std::vector<int64_t> order(pairs);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [=](int64_t a, int64_t b) { return ids[a] < ids[b]; });
    std::vector<float> x, out;
    for (int64_t start = 0, stop = 0; start < pairs; start = stop) {
        const int64_t expert = ids[order[start]];
        for (x.clear(); stop < pairs && ids[order[stop]] == expert; stop++) {
            const float* row = all.x + order[stop] / (pairs / all.rows) * all.inner;
            x.insert(x.end(), row, row + all.inner);
        }
        out.resize((stop - start) * all.columns);
        multiply(element, weight,
                 {x.data(), stop - start, all.inner, expert * all.columns, all.columns, out.data()});
        for (int64_t at = start; at < stop; at++)
            std::copy_n(&out[(at - start) * all.columns], all.columns, all.out + order[at] * all.columns);
    }
}

}  // namespace
}  // namespace aotc

using namespace aotc;

// The tensors of the weight are matrices, with the rows of every expert. `ids` is a column.
extern "C" AOTITorchError aoti_torch_cpu_packed_linear(AtenTensorHandle input, AtenTensorHandle codes,
                                                       AtenTensorHandle factors, AtenTensorHandle* zeros,
                                                       AtenTensorHandle* ids, int64_t outputs,
                                                       int64_t element_number, int64_t scale,
                                                       AtenTensorHandle* result) {
    const Matrix x(input), values(codes), scales(factors);
    const Element element = Element(element_number);
    const int64_t width = values.columns * (element == Element::INT4 || element == Element::E2M1 ? 2 : 1);
    require(x.columns <= width, "an input is wider than its packed weight");
    const Packed weight{(const uint8_t*)values.data,
                        zeros ? (const uint8_t*)Matrix(*zeros).data : nullptr,
                        scales.data,
                        Scale(scale),
                        width,
                        scales.columns};
    const int64_t rows = ids ? Matrix(*ids).rows : x.rows;
    Owned out({rows, outputs}, {outputs, 1});
    const Product product{(const float*)x.data, x.rows, x.columns, 0, outputs, out.data()};
    if (ids) {
        const int64_t* experts = (const int64_t*)Matrix(*ids).data;
        for (int64_t pair = 0; pair < rows; pair++)
            require(experts[pair] >= 0 && experts[pair] < values.rows / outputs, "there is no such expert");
        multiply_routed(element, weight, product, experts, rows);
    } else if (rows) {
        multiply(element, weight, product);
    }
    *result = out.release();
    return AOTI_TORCH_SUCCESS;
}
