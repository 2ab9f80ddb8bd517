"""Describes one attention cut of a decoder."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    """Causal attention in one layer on one rank.

    Query head `h` reads KV head `h // (heads // kv_heads)`. The token at position `p` sees positions up to
    `p`: with a `window`, the last `window` of them; with a `chunk`, those from `p // chunk * chunk`. A score
    `s`, once scaled, becomes `softcap * tanh(s / softcap)`. With `sinks`, each head has one more logit, which
    takes part in the softmax and has no value. Zero turns `window`, `chunk` and `softcap` off.

    `keys_of` is the number of an earlier layer that is given the same keys and values, and whose store this
    one shares.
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
    keys_of: int | None = None


def sites_among(specs: Iterable[object]) -> tuple[AttentionSpec, ...]:
    """Those of a rank's specs that describe attention, which is what `model.sites` shows."""
    return tuple(spec for spec in specs if isinstance(spec, AttentionSpec))
