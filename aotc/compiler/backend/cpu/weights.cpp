// The two operators of `cpu_weights.py`, which read a weight in the dtype that it has and compute in float32.
#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <algorithm>
#include <initializer_list>
#include <stdexcept>

#include "lanes.h"

namespace aotc {
namespace {

constexpr int STREAMS = 4;
constexpr int TILE_ROWS = REGISTERS == 32 ? 6 : 3;
constexpr int64_t BLOCK_ROWS = 48;  // of the input: they stay in the cache while the weight goes by
constexpr int64_t MOST_ROWS = 192;  // past this, BLAS wins by packing its operands
constexpr int64_t WIDENED_AT_ONCE = 1 << 20;
constexpr int64_t WORTH_THREADS = 1 << 15;  // multiplications
constexpr int64_t FETCH_AHEAD = 1024;       // bytes

void require(bool holds, const char* problem) {
    if (!holds) throw std::runtime_error(problem);
}

void check(AOTITorchError error) { require(error == AOTI_TORCH_SUCCESS, "a call into torch failed"); }

// A tensor that is freed with its scope, unless it is released.
struct Owned {
    AtenTensorHandle handle = nullptr;
    Owned(std::initializer_list<int64_t> sizes, std::initializer_list<int64_t> strides,
          const float* data = nullptr) {
        const int32_t dtype = aoti_torch_dtype_float32(), cpu = aoti_torch_device_type_cpu();
        check(data ? aoti_torch_create_tensor_from_blob((void*)data, sizes.size(), sizes.begin(),
                                                        strides.begin(), 0, dtype, cpu, -1, &handle)
                   : aoti_torch_empty_strided(sizes.size(), sizes.begin(), strides.begin(), dtype, cpu, -1,
                                              &handle));
    }
    Owned(const Owned&) = delete;
    ~Owned() {
        if (handle) aoti_torch_delete_tensor_object(handle);
    }
    float* data() const {
        void* at;
        check(aoti_torch_get_data_ptr(handle, &at));
        return (float*)at;
    }
    AtenTensorHandle release() {
        AtenTensorHandle kept = handle;
        handle = nullptr;
        return kept;
    }
};

struct Matrix {
    void* data;
    int64_t rows, columns;
    int32_t dtype;
    explicit Matrix(AtenTensorHandle tensor) {
        int64_t *sizes, *strides;
        check(aoti_torch_get_data_ptr(tensor, &data));
        check(aoti_torch_get_dtype(tensor, &dtype));
        check(aoti_torch_get_sizes(tensor, &sizes));
        check(aoti_torch_get_strides(tensor, &strides));
        rows = sizes[0], columns = sizes[1];
        require(
            !rows || !columns || ((rows == 1 || strides[0] == columns) && (columns == 1 || strides[1] == 1)),
            "a matrix is not contiguous");
    }
    template <class Work>
    void as_stored(Work work) const {
        if (dtype == aoti_torch_dtype_float32()) return work((const float*)data);
        if (dtype == aoti_torch_dtype_bfloat16()) return work((const BFloat16*)data);
        if (dtype == aoti_torch_dtype_float16()) return work((const Float16*)data);
        require(dtype == aoti_torch_dtype_int8(), "a weight has an unexpected dtype");
        work((const int8_t*)data);
    }
};

template <class Stored>
void widen_run(const Stored* from, int64_t count, float* to) {
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) store(to + at, load(from + at));
    for (; at < count; at++) to[at] = widen(from[at]);
}

// Four rows of a weight, and the columns of the result that they give. A column past the last is dropped.
template <class Stored>
struct Streams {
    const Stored* rows[STREAMS];
    int64_t columns[STREAMS];
};

// `Rows` rows of `x` times each stream. Meanwhile it asks memory for what lies `ahead` bytes down the
// streams.
template <int Rows, class Stored>
inline void tile(const float* x, const Streams<Stored>& weight, int64_t inner, float* out, int64_t columns,
                 int64_t ahead, int64_t ahead_step) {
    const Stored* const* rows = weight.rows;
    Lanes sums[Rows][STREAMS] = {};
    int64_t k = 0;
    for (; k + LANES <= inner; k += LANES, ahead += ahead_step) {
        Lanes inputs[Rows];
#pragma GCC unroll 6
        for (int m = 0; m < Rows; m++) inputs[m] = load(x + m * inner + k);
#pragma GCC unroll 4
        for (int n = 0; n < STREAMS; n++) {
            __builtin_prefetch((const char*)rows[n] + ahead, 0, 2);
            const Lanes weights = load(rows[n] + k);
#pragma GCC unroll 6
            for (int m = 0; m < Rows; m++) sums[m][n] = multiply_add(weights, inputs[m], sums[m][n]);
        }
    }
    __m128 results[Rows];
#pragma GCC unroll 6
    for (int m = 0; m < Rows; m++) results[m] = totals(sums[m]);
    for (; k < inner; k++) {
        const __m128 last = {widen(rows[0][k]), widen(rows[1][k]), widen(rows[2][k]), widen(rows[3][k])};
        for (int m = 0; m < Rows; m++)
            results[m] = _mm_fmadd_ps(last, _mm_set1_ps(x[m * inner + k]), results[m]);
    }
#pragma GCC unroll 4
    for (int n = 0; n < STREAMS; n++) {
        if (weight.columns[n] >= columns) break;
#pragma GCC unroll 6
        for (int m = 0; m < Rows; m++) out[m * columns + weight.columns[n]] = results[m][n];
    }
}

template <int Most, class... Arguments>
inline void tile_of(int64_t rows, const Arguments&... arguments) {
    if (rows == Most) return tile<Most>(arguments...);
    if constexpr (Most > 1) tile_of<Most - 1>(rows, arguments...);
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

void blas(AtenTensorHandle input, const Matrix& x, const float* weight, int64_t columns, float* out,
          int64_t stride) {
    Owned right({x.columns, columns}, {1, x.columns}, weight), result({x.rows, columns}, {stride, 1}, out);
    check(aoti_torch_cpu_mm_out(result.handle, input, right.handle));
}

void many_rows(AtenTensorHandle input, const Matrix& x, const float* weight, int64_t columns, float* out) {
    blas(input, x, weight, columns, out, columns);
}

template <class Stored>
void many_rows(AtenTensorHandle input, const Matrix& x, const Stored* weight, int64_t columns, float* out) {
    const int64_t inner = x.columns,
                  most = std::min(columns, std::max<int64_t>(WIDENED_AT_ONCE / inner, 512));
    Owned block({most, inner}, {inner, 1});
    float* wide = block.data();
    for (int64_t first = 0; first < columns; first += most) {
        const int64_t count = std::min(most, columns - first);
#pragma omp parallel for if (count * inner > WORTH_THREADS)
        for (int64_t n = 0; n < count; n++) widen_run(weight + (first + n) * inner, inner, wide + n * inner);
        blas(input, x, wide, count, out + first, columns);
    }
}

}  // namespace
}  // namespace aotc

using namespace aotc;

extern "C" AOTITorchError aoti_torch_cpu_wide_linear(AtenTensorHandle input, AtenTensorHandle weights,
                                                     AtenTensorHandle* result) {
    const Matrix x(input), weight(weights);
    Owned out({x.rows, weight.rows}, {weight.rows, 1});
    weight.as_stored([&](auto* stored) {
        if (x.rows <= MOST_ROWS)
            few_rows(x, stored, weight.rows, out.data());
        else
            many_rows(input, x, stored, weight.rows, out.data());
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
    table.as_stored([&](auto* stored) {
#pragma omp parallel for if (column.rows * table.columns > WORTH_THREADS)
        for (int64_t row = 0; row < column.rows; row++)
            widen_run(stored + ids[row] * table.columns, table.columns, rows + row * table.columns);
    });
    *result = out.release();
    return AOTI_TORCH_SUCCESS;
}
