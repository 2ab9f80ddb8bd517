# mypy: ignore-errors
"""Rewrites the mixers of a hybrid decoder so that only their cores, which need a state, are cuts."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import softplus

from aotc.compiler.graph import Graph
from aotc.errors import BuildError
from aotc.ir import codec
from aotc.ir.plan import Cut, Op
from aotc.ir.specs.mixers import CONVOLUTION_KIND, SCAN_KIND, StateSpec
from aotc.ir.specs.stored import StoredSpec
from aotc.ops.mixers import CONVOLUTION, SCAN, define_mixers

_CUT = Cut("keeps a state for each sequence")
_KINDS = {CONVOLUTION: CONVOLUTION_KIND, SCAN: SCAN_KIND}


def _convolve(conv: Any, x: Any) -> Any:
    return torch.ops.aotc.causal_conv(x, conv.weight, conv.bias, 0)


class _Mamba2(torch.nn.Module):
    """Bamba's mixer, on its own weights and settings."""

    def forward(self, hidden_states: Any, **unused: Any) -> Any:
        inner, heads, groups = self.intermediate_size, self.num_heads, self.n_groups
        gate, mixed, step = self.in_proj(hidden_states[0]).split([inner, self.conv_dim, heads], -1)
        mixed = self.act(_convolve(self.conv1d, mixed)).float()
        x, b, c = mixed.split([inner, groups * self.ssm_state_size, groups * self.ssm_state_size], -1)
        x, b, c = x.unflatten(1, (heads, -1)), b.unflatten(1, (groups, -1)), c.unflatten(1, (groups, -1))
        step = softplus(step + self.dt_bias).clamp(*self.time_step_limit).float()
        scanned = torch.ops.aotc.selective_scan(
            x * step[:, :, None], -self.A_log.float().exp() * step, b, c, 0
        )
        out = self.norm((scanned + self.D[:, None] * x).flatten(1), gate)
        return self.out_proj(out.to(hidden_states.dtype))[None]


class _ShortConvolution(torch.nn.Module):
    """LFM2's mixer, on its own weights."""

    def forward(self, hidden_states: Any, **unused: Any) -> Any:
        before, after, x = self.in_proj(hidden_states[0]).chunk(3, -1)
        return self.out_proj(after * _convolve(self.conv, before * x))[None]


_MIXERS = {"BambaMixer": _Mamba2, "Lfm2ShortConv": _ShortConvolution}


def cut_mixers(model: torch.nn.Module) -> bool:
    """Gives each known mixer a `forward` that calls the cuts, and refuses others. Says if there was one."""
    found = False
    for module in model.modules():
        name = type(module).__name__
        if name in _MIXERS:
            define_mixers()
            module.__class__, found = _MIXERS[name], True
        elif hasattr(module, "layer_idx") and any(isinstance(c, torch.nn.Conv1d) for c in module.children()):
            raise BuildError(f"{name} is a mixer that aotc has no cut for; it has those of bamba and lfm2")
    return found


def number_states(graph: Graph) -> tuple[StoredSpec, ...]:
    """Numbers the mixer cuts of one rank, and gives the shape and dtype of each one's state."""
    states: list[StoredSpec] = []
    for index, step in enumerate(graph.steps):
        if isinstance(step, Op) and step.op in (CONVOLUTION, SCAN):
            x = graph.types[str(step.out[0])]
            last = (
                graph.shape(step.args[1])[2] - 1 if step.op == CONVOLUTION else graph.shape(step.args[2])[2]
            )
            number = sum(state.kind == _KINDS[step.op] for state in states)
            graph.steps[index] = replace(step, args=(*step.args[:-1], number), cut=_CUT)
            spec = StateSpec((*graph.shape(step.args[0])[1:], last), x.dtype)
            states.append(codec.store_spec(_KINDS[step.op], spec))
    return tuple(states)
