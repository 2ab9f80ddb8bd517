// Matrix products in float32, for the operators that read a weight as it is stored.
#pragma once
#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <algorithm>
#include <initializer_list>
#include <stdexcept>

#include "lanes.h"
#include "panels.h"

namespace aotc {

constexpr int STREAMS = 4;
constexpr int TILE_ROWS = REGISTERS == 32 ? 6 : 3;
constexpr int64_t BLOCK_ROWS = 48;  // of the input: they stay in the cache while the weight goes by
constexpr int64_t MOST_ROWS = 192;  // past this, BLAS wins by packing its operands
constexpr int64_t WIDENED_AT_ONCE = 1 << 20;
constexpr int64_t WORTH_THREADS = 1 << 15;  // multiplications
constexpr int64_t FETCH_AHEAD = 1024;       // bytes

inline void require(bool holds, const char* problem) {
    if (!holds) throw std::runtime_error(problem);
}

inline void check(AOTITorchError error) { require(error == AOTI_TORCH_SUCCESS, "a call into torch failed"); }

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

// `x` times a block of a weight, whose rows are `width` apart. The rows of `out` are `stride` apart.
inline void blas(const float* x, int64_t rows, int64_t inner, const float* weight, int64_t width,
                 int64_t columns, float* out, int64_t stride) {
    if (beats_blas()) return by_panels(x, rows, inner, weight, width, columns, out, stride);
    Owned left({rows, inner}, {inner, 1}, x), right({inner, columns}, {1, width}, weight);
    Owned result({rows, columns}, {stride, 1}, out);
    check(aoti_torch_cpu_mm_out(result.handle, left.handle, right.handle));
}

// For long inputs. `widen_row(n, to)` writes the `width` floats of a row of the weight, a block at a time.
template <class Widen>
void by_blocks(const float* x, int64_t rows, int64_t inner, int64_t width, int64_t columns, float* out,
               Widen widen_row) {
    const int64_t most = std::min(columns, std::max<int64_t>(WIDENED_AT_ONCE / width, 512));
    Owned block({most, width}, {width, 1});
    float* wide = block.data();
    for (int64_t first = 0; first < columns; first += most) {
        const int64_t count = std::min(most, columns - first);
#pragma omp parallel for firstprivate(widen_row) if (count * width > WORTH_THREADS)
        for (int64_t n = 0; n < count; n++) widen_row(first + n, wide + n * width);
        blas(x, rows, inner, wide, width, count, out + first, columns);
    }
}

}  // namespace aotc
