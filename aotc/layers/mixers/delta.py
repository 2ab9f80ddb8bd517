"""The gated delta rule, and Kimi's delta attention, which decays each channel of a key at its own rate."""

from typing import ClassVar

import torch
from torch import Tensor

from aotc.errors import BuildError
from aotc.layers.interface import Functions
from aotc.layers.mixers.operands import for_each_head, only_sequence
from aotc.layers.recurrent import RecurrentLayer
from aotc.layers.recurrent_kernels import RecurrentKernels
from aotc.layers.splits import Parts, Split, by_heads, group_parts


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **options: object,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise BuildError("its delta rule does not normalise queries and keys, as aotc's does")
    q, k, v, decay, beta = (only_sequence(t, options) for t in (query, key, value, g, beta))
    operator = torch.ops.aotc.gated_delta if decay.dim() == 2 else torch.ops.aotc.channel_delta
    return operator(q, k, v, decay.float(), beta.float())[None], None


class GatedDelta(RecurrentLayer):
    """For each token, decays the state, moves `k @ state` by `beta` towards `v`, and gives `q @ state`.

    `q` and `k` are `[tokens, groups, key size]`, `v` is `[tokens, heads, size]`, and `beta` and the logarithm
    `decay` are `[tokens, heads]`. `q` and `k` are first scaled to length 1, and `q` is divided by the root of
    its size. All of that is done in float32, which is the state's dtype.
    """

    arguments = "Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta"
    token_inputs = 5
    kernels = RecurrentKernels(
        "aotc.compiler.backend.gpu.kernels.delta", {"decay": (-0.05, 0), "beta": (0, 1.5)}
    )
    block: ClassVar[int] = 64  # tokens of a prompt that are solved at once; the work for each grows with it

    def result(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        return q.new_empty(v.shape)

    def functions(self) -> Functions:
        return {"torch_chunk_gated_delta_rule": _delta_rule}

    def partitions(self, ranks: int, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> list[Parts]:
        return [by_heads(v.shape[1], k.shape[1], ranks)]

    def split(self, dim: int, parts: Parts, q: Tensor, *others: Tensor) -> list[Split] | None:
        groups = group_parts(q.shape[1], parts)
        if dim != 1 or groups is None:
            return None
        return [(1, groups), (1, groups), (1, parts), (1, parts), (1, parts)]

    def initial_state(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        return v.new_zeros(v.shape[1], k.shape[2], v.shape[2], dtype=torch.float32)

    def decode(self, states: Tensor, *args: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, decay, beta = (t[:, :, None] for t in _prepared(*args))
        states = states * decay.exp().mT
        states.addcmul_(k.mT, (v - k @ states) * beta)
        return (q @ states)[:, :, 0].to(args[0].dtype), states

    def prefill(self, state: Tensor | None, *args: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a block of tokens at a time. What each writes depends linearly on what earlier ones do."""
        state = self.initial_state(*args) if state is None else state
        parts = []
        for block in zip(*[t.split(self.block) for t in _prepared(*args)], strict=True):
            q, k, v, decay, beta = (t.transpose(0, 1) for t in block)
            total = decay.cumsum(1)
            kept = total.exp()
            reads, overlaps = _scores(q, k, total)
            wanted = (v - (k * kept) @ state) * beta
            written = torch.linalg.solve_triangular(overlaps * beta, wanted, upper=False, unitriangular=True)
            parts.append(((q * kept) @ state + reads @ written).transpose(0, 1))
            state = torch.baddbmm(state * kept[:, -1:].mT, (k * (total[:, -1:] - total).exp()).mT, written)
        return torch.cat(parts).to(args[0].dtype), state


class ChannelDelta(GatedDelta):
    """The gated delta rule with a `decay` of `[tokens, heads, key size]`, for each row of the state."""

    block = 16

    def functions(self) -> Functions:
        return {"chunk_kimi_delta_attention": _delta_rule}


def _prepared(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
    """The arguments as float32 `[tokens, heads, size or 1]`, with `q` and `k` scaled."""
    tokens, heads, _ = v.shape
    q, k = (t * (t.square().sum(2, keepdim=True) + 1e-6).rsqrt() for t in (q.float(), k.float()))
    q, k = for_each_head(q * q.shape[2] ** -0.5, heads), for_each_head(k, heads)
    return q, k, v.float(), decay.reshape(tokens, heads, -1), beta[:, :, None]


def _scores(q: Tensor, k: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """Each query, and each key, times every key up to its own as that has decayed since.

    `total` is the running sum of the decays. Only its differences are small enough to exponentiate.
    """
    later = torch.ones(k.shape[1], k.shape[1], dtype=torch.bool, device=k.device).triu(1)[:, :, None]
    between = (total[:, :, None] - total[:, None]).masked_fill_(later, -torch.inf).exp_()
    if total.shape[2] == 1:
        return q @ k.mT * between[..., 0], k @ k.mT * between[..., 0]
    both = between.mul_(k[:, None]) @ torch.stack([q, k], 3)
    return both[..., 0], both[..., 1]
