// The two operators of `weights.py`, which read a weight in the dtype that it has and compute in float32.
#include "products.h"

namespace aotc {
namespace {

template <class Work>
void as_stored(const Matrix& weight, Work work) {
    if (weight.dtype == aoti_torch_dtype_float32()) return work((const float*)weight.data);
    if (weight.dtype == aoti_torch_dtype_bfloat16()) return work((const BFloat16*)weight.data);
    if (weight.dtype == aoti_torch_dtype_float16()) return work((const Float16*)weight.data);
    require(weight.dtype == aoti_torch_dtype_int8(), "a weight has an unexpected dtype");
    work((const int8_t*)weight.data);
}

// Each thread reads its share of the weight from memory once for a block of rows. It reads at four places far
// apart, because a core keeps more loads in flight on several streams than on one.
template <class Stored>
void few_rows(const Matrix& x, const Stored* weight, int64_t columns, float* out) {
    const int64_t inner = x.columns, length = (columns + STREAMS - 1) / STREAMS;
#pragma omp parallel if (x.rows * columns * inner > WORTH_THREADS)
    for (int64_t first = 0; first < x.rows; first += BLOCK_ROWS) {
        const int64_t rows = std::min(BLOCK_ROWS, x.rows - first), tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
        const int64_t height = (rows + tiles - 1) / tiles;
        // The tiles share the fetching of the next rows of the weight.
        const int64_t step = (LANES * sizeof(Stored) + tiles - 1) / tiles, share = step * (inner / LANES);
#pragma omp for schedule(static) nowait
        for (int64_t at = 0; at < length; at++) {
            Streams<Stored> streams;
            for (int n = 0; n < STREAMS; n++) {
                streams.columns[n] = n * length + at;
                streams.rows[n] = weight + std::min(streams.columns[n], columns - 1) * inner;
            }
            int64_t ahead = FETCH_AHEAD + (tiles - 1) * share;
            for (int64_t m = first; m < first + rows; m += height, ahead += share)
                tile_of<TILE_ROWS>(std::min(height, first + rows - m), (const float*)x.data + m * inner,
                                   streams, inner, out + m * columns, columns, ahead, step);
        }
    }
}

void many_rows(const Matrix& x, const float* weight, int64_t columns, float* out) {
    blas((const float*)x.data, x.rows, x.columns, weight, x.columns, columns, out, columns);
}

template <class Stored>
void many_rows(const Matrix& x, const Stored* weight, int64_t columns, float* out) {
    const int64_t inner = x.columns;
    by_blocks((const float*)x.data, x.rows, inner, inner, columns, out,
              [=](int64_t n, float* to) { widen_run(weight + n * inner, inner, to); });
}

}  // namespace
}  // namespace aotc

using namespace aotc;

extern "C" AOTITorchError aoti_torch_cpu_wide_linear(AtenTensorHandle input, AtenTensorHandle weights,
                                                     AtenTensorHandle* result) {
    const Matrix x(input), weight(weights);
    Owned out({x.rows, weight.rows}, {weight.rows, 1});
    as_stored(weight, [&](auto* stored) {
        if (x.rows <= MOST_ROWS)
            few_rows(x, stored, weight.rows, out.data());
        else
            many_rows(x, stored, weight.rows, out.data());
    });
    *result = out.release();
    return AOTI_TORCH_SUCCESS;
}

extern "C" AOTITorchError aoti_torch_cpu_wide_rows(AtenTensorHandle indices, AtenTensorHandle weights,
                                                   AtenTensorHandle* result) {
    const Matrix column(indices), table(weights);
    const int64_t* ids = (const int64_t*)column.data;
    for (int64_t row = 0; row < column.rows; row++)
        require(ids[row] >= 0 && ids[row] < table.rows, "index out of bounds of an embedding");
    Owned out({column.rows, table.columns}, {table.columns, 1});
    float* rows = out.data();
    as_stored(table, [&](auto* stored) {
#pragma omp parallel for if (column.rows * table.columns > WORTH_THREADS)
        for (int64_t row = 0; row < column.rows; row++)
            widen_run(stored + ids[row] * table.columns, table.columns, rows + row * table.columns);
    });
    *result = out.release();
    return AOTI_TORCH_SUCCESS;
}
