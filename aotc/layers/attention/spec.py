"""Describes one attention cut of a decoder, for the kernels that serve it."""

from dataclasses import dataclass

from aotc.ir.codec import store_spec
from aotc.ir.specs.kernels import kernel_key

ATTENTION_KIND = "attention"

# What the compiled kernels and the runtime that feeds them agree on.
KERNEL_CONVENTION = 1  # the version of their arguments, and of the layout of the KV store
KERNEL_PAGE = 64  # tokens in a page of the KV store
KERNEL_TILE = 64  # most query tokens in one tile of a prefill
KERNEL_SPLITS = 32  # most blocks that share one sequence's context in a decode step
CPU_ATTENTION = "cpu-attention"  # the key in `Program.kernels` of the library that serves every float32 site


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention in one layer on one rank.

    Query head `h` reads KV head `h // (heads // kv_heads)`. The token at position `p` sees positions up to
    `p`: with a `window`, the last `window` of them; with a `chunk`, those from `p // chunk * chunk`. A score
    `s`, once scaled, becomes `softcap * tanh(s / softcap)`. With `sinks`, each head has one more logit, which
    takes part in the softmax and has no value. Zero turns `window`, `chunk` and `softcap` off.
    """

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: str
    scale: float
    window: int = 0
    chunk: int = 0
    softcap: float = 0.0
    sinks: bool = False


def kernel_name(kernel: str, site: AttentionSpec) -> str:
    """The key in `Program.kernels` of this kernel as compiled for this site."""
    return kernel_key(kernel, store_spec(ATTENTION_KIND, site))
