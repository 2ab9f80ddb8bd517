"""Describes one cut of latent attention, and the two ways to compute it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.layout import Span


@dataclass(frozen=True, kw_only=True)
class LatentSpec(AttentionSpec):
    """Plain causal attention, with a key and a value for each head that follow from the token's latent.

    A latent is `rank` values that a weight expands, and then `shared_dim` that end the key of every head. For
    each head, the weight has the rows of the rest of its key, and then those of its value.

    *Expanded* attention makes the keys and values of the whole context. *Absorbed* attention multiplies the
    queries and the results by the weight instead, so all heads read the latents themselves.
    """

    rank: int
    shared_dim: int

    @property
    def latent_dim(self) -> int:
        return self.rank + self.shared_dim

    @property
    def own_dim(self) -> int:
        """The part of a key that differs between heads."""
        return self.head_dim - self.shared_dim

    def is_worth_expanding(self, spans: Sequence[Span]) -> bool:
        """Whether expanded attention takes fewer multiplications for these spans than absorbed does."""
        pairs = sum(span.length * (span.cached + span.length // 2) for span in spans)
        saved = pairs * (self.latent_dim + self.rank - self.head_dim - self.value_dim)
        return saved > sum(span.cached for span in spans) * self.rank * (self.own_dim + self.value_dim)

    def split_weight(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of `weight`: `[heads, own_dim, rank]` for queries, `[heads, rank, value_dim]` for results."""
        by_head = weight.view(self.heads, -1, self.rank)
        return by_head[:, : self.own_dim], by_head[:, self.own_dim :].mT
