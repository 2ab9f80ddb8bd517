"""The linear layer of a mixture of experts, in plain torch: what `-O0` runs, and what kernels must equal."""

from collections.abc import Sequence

import torch
from torch import Tensor

from aotc.ops.library import implement
from aotc.quant.operators import quantized_linear


def define_experts() -> None:
    """Registers the operator."""
    implement(
        "expert_linear(Tensor x, Tensor[] weight, str? format, Tensor ids, Tensor? shares, bool transposed)"
        " -> Tensor",
        expert_linear,
    )


def expert_linear(
    x: Tensor,
    weight: Sequence[Tensor],
    format: str | None,
    ids: Tensor,
    shares: Tensor | None,
    transposed: bool,
) -> Tensor:
    """Each token times the weight of each of its experts: `[tokens, chosen, out]`.

    `ids` is `[tokens, chosen]`, and `x` is `[tokens, in]` or `[tokens, chosen, in]`. `weight` holds the
    tensors of a `format`, or else one of `[experts, out, in]`, which alone may be `transposed`. With
    `shares`, the result is the weighted sum `[tokens, out]`.
    """
    weight = [weight[0].mT] if transposed else weight
    experts, order = ids.flatten().sort(stable=True)
    chosen, counts = experts.unique_consecutive(return_counts=True)
    inputs = x[order // ids.shape[1]] if x.dim() == 2 else x.flatten(0, 1)[order]
    results = [
        torch.nn.functional.linear(rows, weight[0][expert])
        if format is None
        else quantized_linear(rows, [tensor[expert] for tensor in weight], format, None)
        for expert, rows in zip(chosen.tolist(), inputs.split(counts.tolist()), strict=True)
    ]
    out = x.new_empty(len(order), weight[0].shape[1]).index_copy_(0, order, torch.cat(results))
    return add_up(out.view(*ids.shape, -1), shares)


def add_up(results: Tensor, shares: Tensor | None) -> Tensor:
    """The sum of each token's `results` from its experts, weighted by `shares`, if there are any."""
    if shares is None:
        return results
    return (results.float() * shares.float().unsqueeze(-1)).sum(1).to(results.dtype)
