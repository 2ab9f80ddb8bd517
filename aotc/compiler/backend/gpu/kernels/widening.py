"""Turns packed weights into floats in registers, with operations on their bits.

Conversion instructions are too slow to keep up with memory. So an element's bits are moved to the low end of
a float's, where they stand for a tiny multiple of the element, and a multiplication corrects that.

The kernels share these constants. A row has `STORED` columns of an `ELEMENT`, with a scale for each `GROUP`
of them, or none if that is 0. `SPAN` is a power of two that divides both a group and a block of columns.
"""

import triton
import triton.language as tl

# As in `aotc.compiler.element_numbers`.
PLAIN = tl.constexpr(0)
INT8 = tl.constexpr(1)
E4M3 = tl.constexpr(2)
INT4 = tl.constexpr(3)
E2M1 = tl.constexpr(4)


@triton.jit
def _load_words(
    weight,
    rows,
    start,
    SHARE: tl.constexpr,
    STORED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVICTION: tl.constexpr,
):
    # A block of columns, SHARE of them to a word.
    first = tl.multiple_of(start // SHARE, BLOCK_K // SHARE)
    k = first + tl.arange(0, BLOCK_K // SHARE)[None, :]
    places = weight + rows[:, None] * (STORED // SHARE) + k
    if STORED % BLOCK_K == 0:
        values = tl.load(places, eviction_policy=EVICTION)
    else:
        values = tl.load(places, k < STORED // SHARE, 0.0, eviction_policy=EVICTION)
    return values


@triton.jit
def load_raw(
    weight,
    rows,
    start,
    ELEMENT: tl.constexpr,
    STORED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVICTION: tl.constexpr,
):
    # What `raw_floats` takes.
    if ELEMENT >= INT4:
        weight = weight.to(tl.pointer_type(tl.int32))
    return _load_words(weight, rows, start, 8 if ELEMENT >= INT4 else 1, STORED, BLOCK_K, EVICTION)


@triton.jit
def _load_groups(
    tensor,
    rows,
    start,
    STORED: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A scale or a zero point for each span of a block of columns.
    GROUPS: tl.constexpr = (STORED + GROUP - 1) // GROUP
    first = tl.multiple_of(start // SPAN, BLOCK_K // SPAN)
    group = (first + tl.arange(0, BLOCK_K // SPAN))[None, :] // (GROUP // SPAN)
    if STORED % BLOCK_K == 0:
        found = tl.load(tensor + rows[:, None] * GROUPS + group)
    else:
        found = tl.load(tensor + rows[:, None] * GROUPS + group, group < GROUPS, 0.0)
    return found


@triton.jit
def scale_floats(scales, E8M0: tl.constexpr):
    if E8M0:
        wide = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif scales.dtype.is_int():
        wide = _e4m3_floats(scales)
    else:
        wide = scales.to(tl.float32)
    return wide


@triton.jit
def _in_order(first, second, third, fourth):
    # Four tiles, each with eight columns of every run of 32, as one. No value leaves its thread.
    ROWS: tl.constexpr = first.shape[0]
    RUNS: tl.constexpr = first.shape[1] // 8
    joined = tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), [ROWS, RUNS, 8, 4])
    return tl.reshape(tl.permute(joined, [0, 1, 3, 2]), [ROWS, RUNS * 32])


@triton.jit
def _e4m3_floats(codes):
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & -0x78100000  # 0x87F00000
    return bits.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _nibble(words, PLACE: tl.constexpr, ELEMENT: tl.constexpr):
    if ELEMENT == INT4:
        bits = words & (15 << 4 * PLACE)
    else:
        topmost = words << (28 - 4 * PLACE)
        bits = (topmost >> 6) & -0x7E400000  # 0x81C00000
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def raw_floats(values, ELEMENT: tl.constexpr):
    # The elements are `boosted(raw_floats) * remainder`. A sum of products can boost its inputs instead.
    if ELEMENT >= INT4:
        words = tl.interleave(values, values >> 16)
        first, second = _nibble(words, 0, ELEMENT), _nibble(words, 1, ELEMENT)
        wide = _in_order(first, second, _nibble(words, 2, ELEMENT), _nibble(words, 3, ELEMENT))
    elif ELEMENT == INT8:
        # At 1.5 * 2**23, floats are 1 apart.
        wide = (values.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    elif values.dtype.is_int():
        wide = _e4m3_floats(values)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def boosted(floats, ELEMENT: tl.constexpr):
    # It leaves inputs of up to 2**37 finite.
    if ELEMENT == INT4:
        place = tl.arange(0, floats.shape[1])[None, :] // 8 % 4
        floats *= ((127 + 90 - 4 * place) << 23).to(tl.float32, bitcast=True)
    elif ELEMENT == E2M1:
        floats *= 2.0**90
    return floats


@triton.jit
def remainder(ELEMENT: tl.constexpr):
    return 2.0**59 if ELEMENT == INT4 else 2.0**36 if ELEMENT == E2M1 else 1.0


@triton.constexpr_function
def _pair_code(element, is_bfloat):
    # PTX that turns a register of packed elements into registers of two 16-bit floats each. An int4 comes out
    # with 128 or 1024 added, and a small float with the exponent of a large one.
    def both(half):
        return hex(half * 0x10001)

    def shifted(left):
        return f"shl.b32 a, $4, {left};" if left >= 0 else f"shr.b32 a, $4, {-left};"

    def masked(result, source, mask, others):
        return f"lop3.b32 {result}, {source}, {both(mask)}, {others}, 0xEA;"

    base = both(0x4300 if is_bfloat else 0x6400)
    lines = []
    if element == INT4:
        for i in range(4):
            lines += [shifted(-4 * i), masked(f"${i}", "a", 15, base)]
    elif element == E2M1:
        low = 6 if is_bfloat else 9
        for i in range(4):
            lines += [shifted(low - 4 * i), masked("b", "a", 7 << low, 0)]
            lines += [shifted(12 - 4 * i), masked(f"${i}", "a", 0x8000, "b")]
    else:
        # Each of the two bytes is extended by its sign.
        lines += ["mov.b32 a, {$2, unused}; prmt.b32 a, a, 0, 0x9180;"]
        if element == E4M3:
            low = 4 if is_bfloat else 7
            lines += [f"shl.b32 a, a, {low};", masked("a", "a", 0x8000 | 127 << low, 0)]
        else:
            lines += [masked("b", "a", 128, base), masked("a", "a", 127, base)]
            minus = f"mov.b32 c, {both(0xBF80)}; fma.rn.bf16x2 a, b, c, a;"
            lines += [minus if is_bfloat else "sub.f16x2 a, a, b;"]
        lines += ["mov.b32 {$0, $1}, a;"]
    return "{.reg .b32 a, b, c; .reg .b16 unused; " + " ".join(lines) + "}"


@triton.jit
def _times(pairs, factors):
    BFLOAT: tl.constexpr = "{.reg .b32 a; mov.b32 a, 0x80008000; fma.rn.bf16x2 $0, $1, $2, a;}"
    CODE: tl.constexpr = BFLOAT if pairs.dtype == tl.bfloat16 else "mul.f16x2 $0, $1, $2;"
    return tl.inline_asm_elementwise(CODE, "=r,r,r", [pairs, factors], pairs.dtype, True, 2)


@triton.jit
def _minus(pairs, others):
    BFLOAT: tl.constexpr = "{.reg .b32 a; mov.b32 a, 0xBF80BF80; fma.rn.bf16x2 $0, $2, a, $1;}"
    CODE: tl.constexpr = BFLOAT if pairs.dtype == tl.bfloat16 else "sub.f16x2 $0, $1, $2;"
    return tl.inline_asm_elementwise(CODE, "=r,r,r", [pairs, others], pairs.dtype, True, 2)


@triton.jit
def _spread(groups, SPAN: tl.constexpr):
    ROWS: tl.constexpr = groups.shape[0]
    SPANS: tl.constexpr = groups.shape[1]
    return tl.reshape(tl.broadcast_to(groups[:, :, None], [ROWS, SPANS, SPAN]), [ROWS, SPANS * SPAN])


@triton.jit
def widened_tile(
    weight,
    scales,
    zeros,
    rows,
    start,
    DTYPE: tl.constexpr,
    ELEMENT: tl.constexpr,
    STORED: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    E8M0: tl.constexpr,
    ZEROS: tl.constexpr,
    PAIRED: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A block of columns of some rows, less their zero points and times the scales of their groups. PAIRED
    # code works on two 16-bit floats at once, which takes a third of the instructions.
    if PAIRED:
        words = weight.to(tl.pointer_type(tl.int16))
        values = _load_words(words, rows, start, 4 if ELEMENT >= INT4 else 2, STORED, BLOCK_K, "")
    else:
        values = load_raw(weight, rows, start, ELEMENT, STORED, BLOCK_K, "")
    if GROUP:
        scale = scale_floats(_load_groups(scales, rows, start, STORED, GROUP, SPAN, BLOCK_K), E8M0)
    if ZEROS:
        zero = _load_groups(zeros, rows, start, STORED, GROUP, SPAN, BLOCK_K).to(tl.float32)
    if PAIRED:
        IS_BFLOAT: tl.constexpr = tl.bfloat16 == DTYPE
        CODE: tl.constexpr = _pair_code(ELEMENT, IS_BFLOAT)
        if ELEMENT >= INT4:
            a, b, c, d = tl.inline_asm_elementwise(
                CODE, "=r,=r,=r,=r,r", [values], (DTYPE.value, DTYPE.value, DTYPE.value, DTYPE.value), True, 2
            )
            wide = _in_order(a, b, c, d)
        else:
            a, b = tl.inline_asm_elementwise(CODE, "=h,=h,h", [values], (DTYPE.value, DTYPE.value), True, 1)
            wide = tl.interleave(a, b)
        ADDED: tl.constexpr = 0.0 if ELEMENT != INT4 else 128.0 if IS_BFLOAT else 1024.0
        if ZEROS:
            wide = _minus(wide, _spread((zero + ADDED).to(DTYPE), SPAN))
        elif ELEMENT == INT4:
            wide = _minus(wide, tl.full(wide.shape, ADDED + 8, DTYPE))
        elif ELEMENT == E2M1:
            wide = _times(wide, tl.full(wide.shape, 2.0**126 if IS_BFLOAT else 2.0**14, DTYPE))
        FACTOR: tl.constexpr = 1.0 if ELEMENT != E4M3 else 2.0**120 if IS_BFLOAT else 2.0**8
        if GROUP:
            wide = _times(wide, _spread((scale * FACTOR).to(DTYPE), SPAN))
        elif ELEMENT == E4M3:
            wide = _times(wide, tl.full(wide.shape, FACTOR, DTYPE))
    elif ELEMENT == PLAIN:
        wide = values
    else:
        wide = boosted(raw_floats(values, ELEMENT), ELEMENT) * remainder(ELEMENT)
        if ZEROS:
            wide -= _spread(zero, SPAN)
        elif ELEMENT == INT4:
            wide -= 8.0
        if GROUP:
            wide *= _spread(scale, SPAN)
    return wide.to(DTYPE)


@triton.jit
def row_factors(
    scales,
    row_scales,
    rows,
    ELEMENT: tl.constexpr,
    GROUP: tl.constexpr,
    E8M0: tl.constexpr,
    ROW_SCALED: tl.constexpr,
):
    # What is left to multiply each row's sum by.
    factors = tl.full(rows.shape, 1.0, tl.float32)
    if ELEMENT != PLAIN and GROUP == 0:
        factors *= scale_floats(tl.load(scales + rows), E8M0)
    if ROW_SCALED:
        factors *= tl.load(row_scales + rows)
    return factors
