"""The cuts of a hybrid decoder that carry a state for each sequence: a convolution and Mamba-2's scan."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch.nn.functional import conv1d

from aotc.ir.specs.mixers import CONVOLUTION_KIND, SCAN_KIND, StateSpec
from aotc.layers.layout import Span
from aotc.layers.memory import SPARE

# By each cut's kind and number.
_States: TypeAlias = Mapping[tuple[str, int], torch.Tensor]
# Takes a state and the new rows of each input, and gives the rows of the result and the next state.
_Advance: TypeAlias = Callable[..., tuple[torch.Tensor, torch.Tensor]]

_SCAN_BLOCK = 64  # tokens that the scan takes at once; the work for each grows with it


def seat_bytes(specs: Mapping[tuple[str, int], StateSpec]) -> int:
    """What one sequence's states take, over all layers."""
    return sum(math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize for spec in specs.values())


def allocate_states(specs: Mapping[tuple[str, int], StateSpec], seats: int, device: torch.device) -> _States:
    """Each cut's states, by seat. A prompt never reads what it finds there; only padding rows do."""
    states = {
        cut: torch.empty(seats + 1, *spec.shape, dtype=getattr(torch, spec.dtype), device=device)
        for cut, spec in specs.items()
    }
    for state in states.values():
        state[SPARE].zero_()
    return states


class Mixing:
    """The mixer cuts of one step.

    The first rows each continue the sequence in one of `seats`, with no help from the host, so a graph can
    capture them. `spans` are the other rows. Without `states`, all are whole sequences and nothing is kept.
    """

    def __init__(
        self, states: _States | None, seats: torch.Tensor | None, spans: Sequence[Span] = ()
    ) -> None:
        self._states, self._seats, self._spans = states, seats, spans

    def convolve(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, number: int
    ) -> torch.Tensor:
        """A causal convolution of each channel of `x`. The state is the inputs that are still in reach."""

        def one_each(past: torch.Tensor, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            window = torch.cat([past, x[:, :, None]], 2)
            out = (window.float() * weight[:, 0]).sum(2)
            return (out if bias is None else out + bias).to(x.dtype), window[:, :, 1:]

        def many(past: torch.Tensor | None, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            past = x.new_zeros(x.shape[1], weight.shape[2] - 1) if past is None else past
            window = torch.cat([past, x.T], 1)
            return conv1d(window[None], weight, bias, groups=x.shape[1])[0].T, window[:, len(x) :]

        return self._mix((CONVOLUTION_KIND, number), one_each, many, x)

    def scan(
        self, x: torch.Tensor, decay: torch.Tensor, b: torch.Tensor, c: torch.Tensor, number: int
    ) -> torch.Tensor:
        """For each token and head: `state = exp(decay) * state + outer(x, b)`, which gives `state @ c`."""
        heads = x.shape[1]
        b, c = (t[:, :, None].expand(-1, -1, heads // t.shape[1], -1).flatten(1, 2) for t in (b, c))
        return self._mix((SCAN_KIND, number), _scan_one_each, _scan_many, x, decay, b, c)

    def _mix(
        self, cut: tuple[str, int], one_each: _Advance, many: _Advance, *inputs: torch.Tensor
    ) -> torch.Tensor:
        states = None if self._states is None else self._states[cut]
        parts = []
        if states is not None and self._seats is not None and len(self._seats):
            out, after = one_each(
                states.index_select(0, self._seats), *[t[: len(self._seats)] for t in inputs]
            )
            states.index_copy_(0, self._seats, after)
            parts.append(out)
        for span in self._spans:
            before = states[span.seat] if states is not None and span.cached else None
            out, after = many(before, *[t[span.row : span.row + span.length] for t in inputs])
            if states is not None:
                states[span.seat] = after
            parts.append(out)
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).contiguous()


def _scan_one_each(
    states: torch.Tensor, x: torch.Tensor, decay: torch.Tensor, b: torch.Tensor, c: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    states = torch.addcmul(states * decay.exp()[:, :, None, None], x[:, :, :, None], b[:, :, None])
    return (states @ c[:, :, :, None])[..., 0], states


def _scan_many(state: torch.Tensor | None, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One sequence, a block at a time. Within a block the scan is attention, weighted by the decay."""
    parts = []
    for block in zip(*[t.split(_SCAN_BLOCK) for t in inputs], strict=True):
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
