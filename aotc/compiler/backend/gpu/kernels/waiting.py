"""What a kernel that starts early does while the one before it ends: see `compat/overlap.py`.

Each does nothing without `OVERLAP`, which needs sm_90.
"""

import triton
import triton.language as tl


@triton.jit
def _run(CODE: tl.constexpr):
    tl.inline_asm_elementwise(CODE + " mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def wait(OVERLAP: tl.constexpr):
    # Returns once all earlier kernels have ended.
    if OVERLAP:
        _run("griddepcontrol.wait;")


@triton.jit
def start_next(OVERLAP: tl.constexpr):
    # The next kernel may start once every block of this one has got here.
    if OVERLAP:
        _run("griddepcontrol.launch_dependents;")


@triton.jit
def prefetch(places, mask, OVERLAP: tl.constexpr):
    # Brings a line of 128 bytes into the L2 cache for each place. All writes go through that cache, so this
    # is safe before the wait, whatever an earlier kernel is writing.
    if OVERLAP:
        CODE: tl.constexpr = (
            "{.reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0;}"
        )
        tl.inline_asm_elementwise(
            CODE, "=r,l,r", [places, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def prefetch_row(row, SIZE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    # The same for SIZE neighbouring floats. BLOCK is the next power of two.
    lines = tl.arange(0, (BLOCK + 31) // 32) * 32
    prefetch(row + lines, lines < SIZE, OVERLAP)
