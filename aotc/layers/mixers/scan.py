"""The selective scan of Mamba-2."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from aotc.layers.interface import Functions
from aotc.layers.mixers.operands import for_each_head, only_sequence
from aotc.layers.recurrent import RecurrentLayer
from aotc.layers.recurrent_kernels import RecurrentKernels
from aotc.layers.splits import Parts, Split, by_heads, group_parts

_BLOCK = 64  # tokens of a prompt that are scanned at once; the work for each grows with it


def _chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **options: object,
) -> Tensor:
    x, step, b, c = (only_sequence(t, options) for t in (hidden_states, dt, B, C))
    if dt_bias is not None:
        step = step + dt_bias.to(step.dtype)
    x, step = x.float(), (softplus(step) if dt_softplus else step).clamp(*dt_limit).float()
    out: Tensor = torch.ops.aotc.selective_scan(x * step[:, :, None], A.float() * step, b, c)
    return (out if D is None else out + D[:, None] * x)[None]


class SelectiveScan(RecurrentLayer):
    """For each token and head, sets `state = exp(decay) * state + outer(x, b)` and gives `state @ c`.

    `x` is `[tokens, heads, size]`, `decay` is `[tokens, heads]`, and `b` and `c` are
    `[tokens, groups, state size]`. Only `b` and `c` may be narrower than float32.
    """

    arguments = "Tensor x, Tensor decay, Tensor b, Tensor c"
    token_inputs = 4
    kernels = RecurrentKernels("aotc.compiler.backend.gpu.kernels.scan", {"decay": (-0.05, 0)})

    def functions(self) -> Functions:
        return {"mamba2_chunk_scan": _chunk_scan}

    def partitions(self, ranks: int, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> list[Parts]:
        return [by_heads(x.shape[1], b.shape[1], ranks)]

    def split(
        self, dim: int, parts: Parts, x: Tensor, decay: Tensor, b: Tensor, c: Tensor
    ) -> list[Split] | None:
        groups = group_parts(b.shape[1], parts)
        if dim != 1 or groups is None:
            return None
        return [(1, parts), (1, parts), (1, groups), (1, groups)]

    def initial_state(self, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[1:], b.shape[2])

    def decode(self, states: Tensor, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        b, c = for_each_head(b, x.shape[1]), for_each_head(c, x.shape[1])
        states = (states * decay.exp()[:, :, None, None]).addcmul_(x[:, :, :, None], b[:, :, None])
        return (states @ c[:, :, :, None])[..., 0], states

    def prefill(
        self, state: Tensor | None, x: Tensor, decay: Tensor, b: Tensor, c: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Takes a block of tokens at a time. Within a block the scan is attention, weighted by the decay."""
        inputs = x, decay, for_each_head(b, x.shape[1]), for_each_head(c, x.shape[1])
        parts = []
        for block in zip(*[t.split(_BLOCK) for t in inputs], strict=True):
            x, decay, b, c = (t.transpose(0, 1) for t in block)
            # Summed from each token on: a difference of running sums would lose the small terms.
            between = decay[:, :, None].expand(-1, -1, decay.shape[1]).tril(-1).cumsum(1).exp().tril()
            out = (c @ b.mT * between) @ x
            added = (x * between[:, -1, :, None]).mT @ b
            if state is not None:
                kept = decay.cumsum(1).exp()[:, :, None]
                out, added = out + c @ state.mT * kept, added + state * kept[:, -1:]
            state = added
            parts.append(out.transpose(0, 1))
        assert state is not None
        return torch.cat(parts), state
