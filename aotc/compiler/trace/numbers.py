"""Makes the ints and floats among a call's arguments inputs of its graph, which are known only at run time.

A trace reads each from a tensor with `item()`, so Python's arithmetic on it stays Python's.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name
from aotc.compiler.partition.cuts import takes_operand
from aotc.compiler.trace.calls import Example
from aotc.ir.plan import (
    Arg,
    Assumption,
    Const,
    Op,
    Ref,
    Return,
    Sym,
    Tree,
    map_leaves,
    symbols_read,
    walk,
    writes,
)
from aotc.modules.containers import item_path
from aotc.ops.library import SCALAR, SCALAR_TENSOR

_MOST_NUMBERS = 16  # in one call; a long list of numbers is seldom a list of options
_LARGEST = 2**63


def number_paths(call: Example) -> list[str]:
    """The paths of the numbers in a call. An int that is a default is mostly a dimension, and is left out."""
    paths = [
        path
        for name, pattern in call.arguments.items()
        for path, leaf in _leaves(pattern, name)
        if _number(leaf) is not None and (name in call.passed or (path == name and type(leaf) is not int))
    ]
    return paths[:_MOST_NUMBERS]


def free_numbers(call: Example, paths: Collection[str]) -> Example:
    """`call`, with an input in the place of the number at each of these paths."""
    numbers: dict[str, Any] = {}
    named = dict(call.paths)

    def freed(pattern: Arg, path: str) -> Arg:
        if isinstance(pattern, Tree):
            return replace(pattern, items=tuple(freed(item, at) for at, item in _items(pattern, path)))
        if path not in paths:
            return pattern
        name = f"a{len(numbers)}"
        numbers[name], named[name] = _number(pattern), path
        return Sym((type(numbers[name]).__name__, name))

    arguments = {name: freed(pattern, name) for name, pattern in call.arguments.items()}
    keywords = (*call.keywords, *[name for name in arguments if name in paths and name not in call.passed])
    return replace(call, arguments=arguments, keywords=keywords, numbers=numbers, paths=named)


def slows_calls(graph: Graph) -> bool:
    """Whether a number reaches an op that compiled code and CUDA graphs could run only for a constant."""
    return any(
        op.op not in (SCALAR, SCALAR_TENSOR) and not takes_operand(graph, op) for op in _readers(graph, None)
    )


def builtin_floats(graph: Graph) -> set[Assumption]:
    """Assumptions for the numbers that are more than operands. `torch.tensor` keeps the dtype of NumPy's."""
    returned = {
        name for step in walk(tuple(graph.steps)) if isinstance(step, Return) for name in symbols_read(step)
    }
    found = set()
    for name in graph.numbers():
        readers = _readers(graph, name)
        reached = {name, *[made for op in readers if op.op == SCALAR for made in writes(op)]}
        uses = [op for op in readers if op.op != SCALAR]
        if reached & returned or any(op.op == SCALAR_TENSOR or not takes_operand(graph, op) for op in uses):
            found.add(Assumption("builtin", name))
    return found


def other_kinds(calls: Sequence[Example], graph: Graph) -> Iterator[list[Example]]:
    """The calls with floats for ints or the reverse, then with a tensor for a number that becomes one."""
    first = calls[0]
    read = {name: [base_name(op) for op in _readers(graph, name)] for name in first.numbers}
    used = [name for name in read if read[name]]
    choices = (names for count in range(1, len(used) + 1) for names in itertools.combinations(used, count))
    for names in itertools.islice(choices, _MOST_NUMBERS):
        yield [_flipped(call, names) for call in calls]
    for name in (name for name in used if "scalar_tensor" in read[name]):
        device = next((tensor.device for tensor in first.tensors.values()), torch.device("cpu"))
        for dtype in (torch.int64, torch.float32):
            yield [_as_tensor(call, name, torch.empty((), dtype=dtype, device=device)) for call in calls]


def _flipped(call: Example, names: Collection[str]) -> Example:
    numbers = call.numbers | {name: _other_type(call.numbers[name]) for name in names}
    patterns = {name: Sym((type(numbers[name]).__name__, name)) for name in names}
    return replace(_with_patterns(call, patterns), numbers=numbers)


def _other_type(number: float) -> float:
    if isinstance(number, int):
        return float(number)
    return round(number) if abs(number) < _LARGEST else 1


def _as_tensor(call: Example, number: str, tensor: torch.Tensor) -> Example:
    name = f"x{len(call.tensors)}"
    return replace(
        _with_patterns(call, {number: Ref(name)}),
        tensors=call.tensors | {name: tensor},
        paths=call.paths | {name: call.paths[number]},
        dynamic=call.dynamic | {name: frozenset()},
        numbers={other: value for other, value in call.numbers.items() if other != number},
    )


def _with_patterns(call: Example, patterns: Mapping[str, Arg]) -> Example:
    def changed(leaf: Any) -> Arg:
        return patterns.get(leaf.expr[1], leaf) if isinstance(leaf, Sym) else leaf  # type: ignore[index]

    return replace(call, arguments={name: map_leaves(arg, changed) for name, arg in call.arguments.items()})


def _readers(graph: Graph, number: str | None) -> list[Op]:
    """The ops that read this number, or any if it is `None`, or that read what Python works out from it."""
    reached, found = {number} if number else set(graph.numbers()), []
    for op in graph.ops():
        if reached.intersection(symbols_read(op)):
            found.append(op)
            reached.update(writes(op) if op.op == SCALAR else ())
    return found


def _number(leaf: Arg) -> float | None:
    if isinstance(leaf, Const) and leaf.kind == "float":
        return float(leaf.name)
    is_number = type(leaf) is float or (type(leaf) is int and -_LARGEST <= leaf < _LARGEST)
    return leaf if is_number else None  # type: ignore[return-value]


def _items(tree: Tree, path: str) -> list[tuple[str, Arg]]:
    keys = tree.keys or range(len(tree.items))
    return [(item_path(path, key), item) for key, item in zip(keys, tree.items, strict=True)]


def _leaves(pattern: Arg, path: str) -> list[tuple[str, Arg]]:
    if not isinstance(pattern, Tree):
        return [(path, pattern)]
    return [leaf for at, item in _items(pattern, path) for leaf in _leaves(item, at)]
