"""Triton kernels that prepare the input of a packed linear layer. A block holds a whole row, read once."""

import triton
import triton.language as tl

from aotc.quant.packing import E4M3_MOST

_PER_CODE = tl.constexpr(1 / E4M3_MOST)
_LEAST_FACTOR = tl.constexpr(2.0**-126)


@triton.jit
def round_rows(x, codes, factors, one, K: tl.constexpr, BLOCK_K: tl.constexpr):
    # Each row as FP8 `codes` times a factor. Writing cuBLAS's scale of 1 here saves a launch.
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    values = tl.load(x + row * K + k, k < K, 0.0).to(tl.float32)
    factor = tl.maximum(tl.max(tl.abs(values), 0) * _PER_CODE, _LEAST_FACTOR)
    # Corrected by its remainder, a product with the inverse rounds as the quotient does, at far less cost.
    inverse = tl.div_rn(1.0, factor)
    near = values * inverse
    quotients = tl.fma(tl.fma(near, -factor, values), inverse, near)
    tl.store(codes + row * K + k, quotients.to(codes.dtype.element_ty), k < K)
    tl.store(factors + row, factor)
    tl.store(one, 1.0, row == 0)


@triton.jit
def pick_columns(
    x, order, out, rows, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    # The columns that `order` names. A gather of one dimension goes through shared memory, where scattered
    # reads are cheap. `order` is larger than a row, so a block keeps its part for several rows.
    n, k = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    columns = tl.load(order + n, n < N, 0)
    tl.device_assert((columns >= 0) & (columns < K), "index out of bounds")
    columns = columns.to(tl.int32)
    for row in range(tl.program_id(0).to(tl.int64), rows, tl.num_programs(0)):
        values = tl.load(x + row * K + k, k < K, 0.0)
        tl.store(out + row * N + n, tl.gather(values, columns, 0), n < N)
