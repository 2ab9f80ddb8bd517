"""Describes one attention cut of a decoder, for the kernels that serve it."""

import hashlib
from dataclasses import astuple, dataclass

# What the compiled kernels and the runtime that feeds them agree on.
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
    # As floats, so that a softcap of 50 and one of 50.0 are one site by name, as they are by equality.
    fields = [value if isinstance(value, str) else float(value) for value in astuple(site)]
    return f"{kernel}-{hashlib.sha256(repr(fields).encode()).hexdigest()[:12]}"
