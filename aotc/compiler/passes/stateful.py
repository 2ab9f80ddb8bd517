"""Finds the cuts of stateful layers in a graph, and numbers and describes those of one rank."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from aotc.compiler.graph import Graph
from aotc.errors import BuildError
from aotc.ir import codec
from aotc.ir.plan import Op, Ref, map_leaves, writes
from aotc.ir.specs.stored import StoredSpec
from aotc.layers.interface import StatefulLayer
from aotc.layers.table import find_layer, kind_of, operator_of
from aotc.ops.dispatch import find_dtype

# What a layer's survey found for each of its cuts, by the name of the cut's result, which passes keep.
Surveyed: TypeAlias = Mapping[str, object]

_EXAMPLE_TOKENS = 2


def layer_of(op: Op) -> StatefulLayer[Any] | None:
    """The stateful layer whose operator `op` calls, if there is one."""
    kind = kind_of(op.op)
    return None if kind is None else find_layer(kind)


def example_arguments(graph: Graph, op: Op) -> tuple[Any, ...]:
    """The arguments of a layer's cut as its methods take them, with zeros for each tensor."""

    def example(arg: object) -> object:
        if not isinstance(arg, Ref):
            return arg
        type = graph.types[arg.name]
        shape = [size if isinstance(size, int) else _EXAMPLE_TOKENS for size in type.shape]
        return torch.zeros(shape, dtype=find_dtype(type.dtype), device="cpu")

    return tuple(map_leaves(op.args, example))


def match_surveys(graph: Graph, surveys: Mapping[str, Sequence[object]]) -> Surveyed:
    """Pairs the calls that each kind's survey saw with that kind's cuts in `graph`."""
    surveyed: dict[str, object] = {}
    for kind, specs in surveys.items():
        results = [writes(op)[0] for op in graph.ops() if op.op == operator_of(kind)]
        if len(results) != len(specs):
            raise BuildError(f"its trace and its eager run call {kind} a different number of times")
        surveyed.update(zip(results, specs, strict=True))
    return surveyed


def number_cuts(graph: Graph, surveyed: Surveyed) -> tuple[StoredSpec, ...]:
    """Makes each layer's op a cut, with its number within its kind as a last argument. Gives their specs."""
    listed: list[StoredSpec] = []
    # Most cuts are alike, and describing one may run it.
    described: dict[object, StoredSpec] = {}
    for index, op in enumerate(graph.steps):
        if not isinstance(op, Op) or (kind := kind_of(op.op)) is None:
            continue
        layer, found = find_layer(kind), surveyed.get(writes(op)[0])
        key = kind, found, map_leaves(op.args, lambda a: graph.types[a.name] if isinstance(a, Ref) else a)
        if key not in described:
            _check_rows(graph, op, layer)
            described[key] = codec.store_spec(kind, layer.spec(found, *example_arguments(graph, op)))
        number = sum(each.kind == kind for each in listed)
        graph.steps[index] = replace(op, args=(*op.args, number), cut=layer.cut)
        listed.append(described[key])
    return tuple(listed)


def _check_rows(graph: Graph, op: Op, layer: StatefulLayer[Any]) -> None:
    """A layer parts a batch into sequences along the first dimension of its `token_inputs`, and no other."""
    for place, arg in enumerate(op.args):
        shape = graph.shape(arg) if isinstance(arg, Ref) else ()
        varying = [dim for dim, size in enumerate(shape) if not isinstance(size, int)]
        is_rows = varying == [0] and isinstance(shape[0], str)
        if not (is_rows if place < layer.token_inputs else not varying):
            raise BuildError(
                f"argument {place} of {op.op} in {op.module} has the shape {list(shape)}, "
                f"and {type(layer).__name__}.token_inputs is {layer.token_inputs}",
                "give that many arguments the tokens as their first dimension, and the others a fixed shape",
            )
