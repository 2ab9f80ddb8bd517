"""Mixture-of-experts layers, traced through transformers' experts interface."""

from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from aotc.frontend.hf.compat import apply_gate, apply_post_expert_norm
from aotc.layers.experts import add_up, define_experts
from aotc.ops.library import make_traceable

_IMPLEMENTATION = "aotc"


def implementation_options() -> dict[str, str]:
    """What to pass to a model's constructor so that its experts, if it has any, can be traced."""
    define_experts()
    make_traceable("expert_linear", _result)
    ExpertsInterface.register(_IMPLEMENTATION, _forward)
    return {"experts_implementation": _IMPLEMENTATION}


def _result(
    x: torch.Tensor,
    weight: list[torch.Tensor],
    format: str | None,
    ids: torch.Tensor,
    shares: torch.Tensor | None,
    transposed: bool,
) -> torch.Tensor:
    rows = ids.shape if shares is None else ids.shape[:1]
    return x.new_empty(*rows, weight[0].shape[2 if transposed else 1])


def _forward(
    experts: Any, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Two operators, with the model's own activation between them."""
    ids, shares = top_k_index, top_k_weights

    def linear(rows: torch.Tensor, name: str, shares: torch.Tensor | None) -> torch.Tensor:
        weight = getattr(experts, name)
        out = torch.ops.aotc.expert_linear(rows, [weight], None, ids, shares, experts.is_transposed)
        if not experts.has_bias:
            return out
        return out + add_up(torch.nn.functional.embedding(ids, getattr(experts, f"{name}_bias")), shares)

    if experts.has_gate:
        hidden = apply_gate(experts, linear(x, "gate_up_proj", None))
    else:
        hidden = experts.act_fn(linear(x, "up_proj", None))
    if not getattr(experts, "has_post_expert_norm", False):
        return linear(hidden, "down_proj", shares)
    results = linear(hidden, "down_proj", None)
    normalised = apply_post_expert_norm(experts, results.flatten(0, 1), ids.flatten())
    return add_up(normalised.view_as(results), shares)
