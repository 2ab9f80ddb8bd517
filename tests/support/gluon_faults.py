"""A launcher whose Gluon kernel does not compile, for a worker to import."""

from dataclasses import replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from aotc.compiler.backend.gpu.kernels import attention


@gluon.jit
def grouped_attention(
    q_ptr, sinks_ptr, keys, values, table, tiles, out, table_width,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DK: gl.constexpr, DV: gl.constexpr, WIDTH: gl.constexpr,
    SCALE: gl.constexpr, SINKS: gl.constexpr, PAGE: gl.constexpr, BLOCK: gl.constexpr, TILE: gl.constexpr,
):  # fmt: skip
    gl.renamed_since()


def prefill(site):
    launcher = attention.prefill(site)
    return replace(launcher, faster=replace(launcher.faster, kernel=f"{__name__}:grouped_attention"))
