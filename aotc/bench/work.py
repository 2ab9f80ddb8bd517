"""Counts the bytes and the operations that a decoder cannot do without, from its program."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aotc.compiler.interpret import run_steps
from aotc.ir.expr import evaluate, symbols
from aotc.ir.plan import Call, Op, Program, Ref, TensorType, map_leaves, walk
from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.experts import add_up
from aotc.layers.table import footprints_of
from aotc.ops.dispatch import find_dtype, find_op
from aotc.ops.library import EXPERT_LINEAR, QUANTIZED_LINEAR

_NOWHERE = torch.device("meta")
_TOKENS = 3  # what a piece's every free size is given


@dataclass(frozen=True)
class Product:
    """A linear layer, or a layer of `experts` of which each token has `chosen`. `nbytes` is for them all."""

    outputs: int
    inputs: int
    nbytes: int
    experts: int = 1
    chosen: int = 1

    def bytes_read(self, tokens: int) -> float:
        """What so many tokens read on average, if each expert is as likely as any other."""
        return self.nbytes * (1 - (1 - self.chosen / self.experts) ** tokens)

    def operations(self, tokens: int) -> int:
        return 2 * tokens * self.chosen * self.outputs * self.inputs


class Work:
    """What the backbone `program` does, with `weights` as a loaded model holds them."""

    def __init__(self, program: Program, weights: Mapping[str, Tensor]) -> None:
        self._footprints = footprints_of(program.spec_as(BackboneSpec).layers)
        self.products: list[Product] = []
        # The steps run with no data. A piece's types stand in for the results of other cuts.
        known = dict(weights)
        for step in walk(program.variants[0].steps):
            if isinstance(step, Call):
                piece = program.pieces[step.piece]
                kinds = zip(step.args, piece.inputs.values(), strict=True)
                inputs = [weights[name] if name in weights else _empty(kind) for name, kind in kinds]
                known.update(
                    zip(step.out, run_steps(piece, {}, inputs, _NOWHERE, self._operator), strict=True)
                )
            elif isinstance(step, Op) and step.op == EXPERT_LINEAR:
                self._by_expert(
                    *map_leaves(step.args, lambda arg: known[arg.name] if isinstance(arg, Ref) else arg)
                )

    def step_bytes(self, batch: int, length: int) -> float:
        """What a decode step moves: weights, and each sequence's keys in reach and its states in and out."""
        kept = sum(
            each.token_bytes * (length - each.reach.first(length - 1)) + 2 * each.sequence_bytes
            for each in self._footprints
        )
        return sum(product.bytes_read(batch) for product in self.products) + batch * kept

    def step_operations(self, batch: int) -> int:
        return sum(product.operations(batch) for product in self.products)

    def prompt_rows(self, tokens: int) -> list[tuple[Product, int]]:
        """Each product, with its rows for a prompt. The output head, which is last, gets one."""
        *layers, head = self.products
        return [*[(product, tokens * product.chosen) for product in layers], (head, 1)]

    def _operator(self, step: Op) -> Callable[..., Any]:
        counted: dict[str, Callable[..., Tensor]] = {
            "aten.linear.default": lambda x, weight, *_: self._multiply(x, [weight], len(weight)),
            QUANTIZED_LINEAR: lambda x, weight, *_: self._multiply(x, weight, len(weight[0])),
            EXPERT_LINEAR: self._by_expert,
        }
        return counted.get(step.op) or find_op(step.op)

    def _multiply(self, x: Tensor, weight: Sequence[Tensor], outputs: int, *choice: int) -> Tensor:
        self.products.append(Product(outputs, x.shape[-1], sum(each.nbytes for each in weight), *choice))
        return x.new_empty(*x.shape[:-1], outputs)

    def _by_expert(
        self,
        x: Tensor,
        weight: Sequence[Tensor],
        _: object,
        ids: Tensor,
        shares: Tensor | None,
        transposed: bool,
    ) -> Tensor:
        rows, outputs = x.new_empty(*ids.shape, x.shape[-1]), weight[0].shape[2 if transposed else 1]
        return add_up(self._multiply(rows, weight, outputs, len(weight[0]), ids.shape[1]), shares)


def _empty(kind: TensorType) -> Tensor:
    shape = [evaluate(size, dict.fromkeys(symbols(size), _TOKENS)) for size in kind.shape]
    return torch.empty(shape, dtype=find_dtype(kind.dtype), device=_NOWHERE)
