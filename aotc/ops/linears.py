"""Linear layers with quantized weights or a choice of experts, in plain torch.

This is what `-O0` runs, and what the compiler's own code for these operators must equal.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from aotc.ops.library import implement

# A weight is widened this many elements at a time, so that no copy of the whole is ever made.
_BLOCK = 1 << 20


def define_linears() -> None:
    """Registers the operators of this file."""
    implement("quantize(Tensor weight, ScalarType dtype) -> (Tensor, Tensor)", quantize)
    implement(
        "quantized_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias) -> Tensor", quantized_linear
    )
    implement(
        "expert_linear(Tensor x, Tensor weight, Tensor? scale, Tensor ids, Tensor? shares, bool transposed)"
        " -> Tensor",
        expert_linear,
    )


def quantize(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`weight` in int8 or fp8, and the float32 scale that each of its rows is to be multiplied by."""
    most = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    rows = weight.flatten(0, -2)
    values, scales = rows.new_empty(rows.shape, dtype=dtype), rows.new_empty(len(rows), dtype=torch.float32)
    # On a GPU, small blocks would spend the load on launches.
    for block in _blocks(rows, _BLOCK * (16 if rows.is_cuda else 1)):
        wide = rows[block].float()
        scales[block] = (wide.abs().amax(1) / most).clamp(min=torch.finfo(torch.float32).tiny)
        scaled = (wide / scales[block, None]).clamp_(-most, most)
        values[block] = scaled if dtype.is_floating_point else scaled.round_()
    return values.view(weight.shape), scales.view(weight.shape[:-1])


def quantized_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` with the weight that `quantize` made these of."""
    out = x.new_empty(*x.shape[:-1], len(weight))
    for block in _blocks(weight, _BLOCK):
        rows = weight[block].float().mul_(scale[block, None]).to(x.dtype)
        out[..., block] = torch.nn.functional.linear(x, rows, None if bias is None else bias[block])
    return out


def expert_linear(
    x: Tensor, weight: Tensor, scale: Tensor | None, ids: Tensor, shares: Tensor | None, transposed: bool
) -> Tensor:
    """Each token times the weight of each of its experts: `[tokens, chosen, out]`.

    `ids` is `[tokens, chosen]`, and `x` is `[tokens, in]` or `[tokens, chosen, in]`. `weight` is
    `[experts, out, in]`, unless `transposed`. With `shares`, the result is the weighted sum `[tokens, out]`.
    """
    weight = weight.mT if transposed else weight
    experts, order = ids.flatten().sort(stable=True)
    chosen, counts = experts.unique_consecutive(return_counts=True)
    inputs = x[order // ids.shape[1]] if x.dim() == 2 else x.flatten(0, 1)[order]
    results = [
        torch.nn.functional.linear(rows, weight[expert])
        if scale is None
        else quantized_linear(rows, weight[expert], scale[expert], None)
        for expert, rows in zip(chosen.tolist(), inputs.split(counts.tolist()), strict=True)
    ]
    out = x.new_empty(len(order), weight.shape[1]).index_copy_(0, order, torch.cat(results))
    return add_up(out.view(*ids.shape, -1), shares)


def add_up(results: Tensor, shares: Tensor | None) -> Tensor:
    """The sum of each token's `results` from its experts, weighted by `shares`, if there are any."""
    if shares is None:
        return results
    return (results.float() * shares.float().unsqueeze(-1)).sum(1).to(results.dtype)


def _blocks(matrix: Tensor, elements: int) -> Iterator[slice]:
    rows = max(elements // matrix.shape[1], 1)
    return (slice(start, start + rows) for start in range(0, len(matrix), rows))
