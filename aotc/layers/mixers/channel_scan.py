"""The selective scan of Mamba-1."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from aotc.layers.interface import Functions
from aotc.layers.mixers.operands import only_sequence
from aotc.layers.recurrent import RecurrentLayer
from aotc.layers.recurrent_kernels import RecurrentKernels
from aotc.layers.splits import Parts, Split

_BLOCK = 64  # tokens of a prompt that are scanned at once; each has a whole state in memory meanwhile


def _selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **options: object,
) -> Tensor:
    x, step, b, c = (only_sequence(t, options).transpose(0, 1) for t in (hidden_states, dt, B, C))
    if delta_bias is not None:
        step = step + delta_bias.to(step.dtype)
    out: Tensor = torch.ops.aotc.channel_scan(x, softplus(step) if delta_softplus else step, b, c, A)
    if D is not None:
        out = out + x * D
    out = out.transpose(0, 1)[None]
    return out if z is None else out * silu(z)


class ChannelScan(RecurrentLayer):
    """For each token, sets `state = exp(rate * step) * state + step * b * x`, and gives `state @ c`.

    `x` and `step` are `[tokens, channels]`, `b` and `c` are `[tokens, state size]`, and `rate` is
    `[channels, state size]`. The state is float32, and is rounded to the dtype of `x` for the result.
    """

    arguments = "Tensor x, Tensor step, Tensor b, Tensor c, Tensor rate"
    token_inputs = 4
    kernels = RecurrentKernels(
        "aotc.compiler.backend.gpu.kernels.channel_scan", {"step": (0, 0.2), "rate": (-1, 0)}
    )

    def functions(self) -> Functions:
        return {"mamba_selective_scan": _selective_scan}

    def split(self, dim: int, parts: Parts, *args: Tensor) -> list[Split | None] | None:
        return [(1, parts), (1, parts), None, None, (0, parts)] if dim == 1 else None

    def initial_state(self, x: Tensor, step: Tensor, b: Tensor, c: Tensor, rate: Tensor) -> Tensor:
        return x.new_zeros(rate.shape, dtype=torch.float32)

    def decode(
        self, states: Tensor, x: Tensor, step: Tensor, b: Tensor, c: Tensor, rate: Tensor
    ) -> tuple[Tensor, Tensor]:
        kept, added = _terms(x, step, b, rate)
        states = added.addcmul_(kept, states)
        return _read(states, c, x.dtype), states

    def prefill(self, state: Tensor | None, *args: Tensor) -> tuple[Tensor, Tensor]:
        *rows, rate = args
        parts = []
        for x, step, b, c in zip(*[t.split(_BLOCK) for t in rows], strict=True):
            kept, states = _terms(x, step, b, rate)
            if state is not None:
                states[0].addcmul_(kept[0], state)
            _accumulate(kept, states)
            parts.append(_read(states, c, x.dtype))
            state = states[-1]
        assert state is not None
        return torch.cat(parts), state


def _terms(x: Tensor, step: Tensor, b: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """The share of the state that each token keeps, and what it adds."""
    step = step.float()[:, :, None]
    return (rate * step).exp_(), (step * b[:, None]).mul_(x[:, :, None])


def _read(states: Tensor, c: Tensor, dtype: torch.dtype) -> Tensor:
    return (states.to(dtype) @ c.to(dtype)[:, :, None])[..., 0]


def _accumulate(kept: Tensor, added: Tensor) -> None:
    """Turns what each token adds into the state after it, in place. It overwrites `kept`.

    Each pair of tokens is joined into one, that shorter sequence is solved, and the tokens between follow.
    """
    if len(added) > 1:
        added[1::2].addcmul_(kept[1::2], added[:-1:2])
        _accumulate(kept[1::2].mul_(kept[:-1:2]), added[1::2])
        added[2::2].addcmul_(kept[2::2], added[1:-1:2])
