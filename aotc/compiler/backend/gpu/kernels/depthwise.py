"""A Triton kernel for a convolution that filters each channel of a channels-last image by itself."""

# A kernel cannot annotate the tuples that it grows.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl


@triton.jit
def depthwise_filter(
    x,
    weight,
    out,
    rows,
    height,
    width,
    out_height,
    out_width,
    C: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    PAD: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    # A block makes `SPAN` neighbouring pixels in some of the result's `rows`, counted over all images. Each
    # is a tile of its own, so that a pixel of `x` is loaded once for all that it adds to.
    parts, spans = tl.cdiv(C, BLOCK_C), tl.cdiv(out_width, SPAN)
    c = tl.program_id(0) % parts * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    first = tl.program_id(0) // parts % spans * SPAN
    row = tl.program_id(0) // parts // spans * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    top, left = row % out_height * STRIDE - PAD, first * STRIDE - PAD
    x += ((row // out_height * height + top).to(tl.int64) * width + left) * C + c
    is_real = (row < rows) & (c < C)
    sums = ()
    for _ in tl.static_range(SPAN):
        sums += (tl.zeros((BLOCK_R, BLOCK_C), tl.float32),)
    for y in range(K):
        is_inside = is_real & (top + y >= 0) & (top + y < height)
        pixels, taps, added = (), (), ()
        for j in tl.static_range((SPAN - 1) * STRIDE + K):
            is_there = is_inside & (left + j >= 0) & (left + j < width)
            pixels += (tl.load(x + (y * width + j) * C, is_there, 0.0).to(tl.float32),)
        for j in tl.static_range(K):
            tap = tl.load(weight + (c * K + y) * K + j, c < C, 0.0).to(tl.float32)
            taps += (tl.broadcast_to(tap, (BLOCK_R, BLOCK_C)),)
        for i in tl.static_range(SPAN):
            total = sums[i]
            for j in tl.static_range(K):
                total = tl.fma(pixels[i * STRIDE + j], taps[j], total)
            added += (total,)
        sums = added
    out += (row.to(tl.int64) * out_width + first) * C + c
    for i in tl.static_range(SPAN):
        tl.store(out + i * C, sums[i].to(out.dtype.element_ty), is_real & (first + i < out_width))
