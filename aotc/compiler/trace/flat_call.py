"""Wraps a call so that a trace sees only tensors and constants, and puts its containers back afterwards."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from aotc.compiler.trace.compat.container_questions import (
    note_copied,
    note_given,
    same_object,
    set_attributes,
)
from aotc.compiler.trace.compat.flags import try_flags
from aotc.compiler.trace.errors import Refusal, TraceError
from aotc.ir.expr import symbols
from aotc.ir.plan import Arg, Branch, Const, Ref, Return, Step, Sym, Tree
from aotc.modules.containers import class_kind, container_maker, find_class
from aotc.ops.dispatch import constant


class EqualSizes(NamedTuple):
    """Two dimensions that have one size. Each is a tensor's place among the call's, and a dimension of it."""

    one: tuple[int, int]
    other: tuple[int, int]


class FlatCall(torch.nn.Module):
    """Takes and returns flat tuples, which is all that `torch.export` can be relied on to keep.

    `inputs` names the tensors, of which the last `numbers` each hold a number for the call.
    """

    def __init__(
        self,
        root: Any,
        passed: Mapping[str, Arg],
        positional: int,
        inputs: list[str],
        numbers: int,
        equal: Sequence[EqualSizes],
    ) -> None:
        super().__init__()
        self.root, self.equal = root, tuple((*each.one, *each.other) for each in equal)
        self.tensors = len(inputs) - numbers
        builders = [(name, _builder(pattern, inputs)) for name, pattern in passed.items()]
        self.places = tuple(name for name, _ in builders[:positional])
        self.positional, self.keywords = (
            [build for _, build in builders[:positional]],
            dict(builders[positional:]),
        )

    def forward(self, *tensors: torch.Tensor) -> tuple[object, ...]:
        for one, one_dim, other, other_dim in self.equal:
            torch._check(tensors[one].shape[one_dim] == tensors[other].shape[other_dim])
        given: list[object] = []
        numbers = [held.item() for held in tensors[self.tensors :]]
        inputs = [*tensors[: self.tensors], *numbers]
        args = [build(inputs, given) for build in self.positional]
        kwargs = {name: build(inputs, given) for name, build in self.keywords.items()}
        before = _flatten((args, kwargs), [], numbers)
        # The forward and not the call: the module's own hooks still run around the compiled code.
        forward = self.root.forward if isinstance(self.root, torch.nn.Module) else self.root

        def flat(result: object) -> list[object]:
            after = _flatten((args, kwargs), [], numbers)
            if len(before) != len(after) or not all(_same(a, b) for a, b in zip(before, after, strict=True)):
                # Not raised here, where Dynamo would trace the making of the error.
                return ["changed"]
            return _flatten(result, given, numbers)

        def with_flag(name: str, value: object) -> list[object]:
            others = [value if place == name else arg for place, arg in zip(self.places, args, strict=True)]
            return flat(forward(*others, **(kwargs if name in self.places else {**kwargs, name: value})))

        tokens = flat(forward(*args, **kwargs))
        try_flags(with_flag, tokens)
        return tuple(tokens)


def _same(one: object, other: object) -> bool:
    if isinstance(one, torch.Tensor) or isinstance(other, torch.Tensor):
        return one is other
    return bool(one == other or (one != one and other != other))


def _builder(pattern: Arg, names: list[str]) -> Callable[[Sequence[object], list[object]], object]:
    """A function that makes an argument of the tensors, and adds each container to a list as it is made."""
    if isinstance(pattern, Ref | Sym):
        index = names.index(pattern.name if isinstance(pattern, Ref) else symbols(pattern.expr)[0])
        return lambda tensors, given: tensors[index]
    if not isinstance(pattern, Tree):
        value = constant(pattern, torch.device("cpu")) if isinstance(pattern, Const) else pattern
        return lambda tensors, given: value
    items, cls = [_builder(item, names) for item in pattern.items], find_class(pattern)
    if cls is None:
        raise TraceError(f"its argument's class {pattern.kind} cannot be found by name")
    make = container_maker(cls, pattern.keys)

    def build(tensors: Sequence[object], given: list[object]) -> object:
        container = make([item(tensors, given) for item in items])
        note_given(container, len(given))
        given.append(container)
        return container

    return build


def container_places(passed: Mapping[str, Arg]) -> list[tuple[str, Tree]]:
    """Each container in a call, after its place there, in the order in which `_builder` makes them."""
    found: list[tuple[str, Tree]] = []
    for place, pattern in passed.items():
        if isinstance(pattern, Tree):
            found += container_places({f"{place}/{n}": item for n, item in enumerate(pattern.items)})
            found.append((place, pattern))
    return found


@torch.compiler.assume_constant_result
def _class_facts(cls: type) -> tuple[str, ...]:
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return (class_kind(cls), *getattr(cls, "_fields", fields))


def _flatten(value: Any, given: list[object], numbers: Sequence[object]) -> list[object]:
    """`value` as tensors and constants. A container is `(` and its kind, two counts, its keys and its items.

    The first count is negative if it holds more than a plan can make.
    One that is among the `given` is only its place there, as is one of the `numbers`. Each constant is worked
    out afresh, because Dynamo fails to return one that it read from somewhere.
    """
    if isinstance(value, torch.Tensor):
        return ["(:tensor with attributes", -1] if set_attributes(value) else [value]
    if value is None or isinstance(value, str):
        return [None if value is None else f"={value}"]
    if isinstance(value, (bool, torch.SymBool)):
        return [value & True]
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        for place, number in enumerate(numbers):
            if same_object(value, number):
                return ["number", place * 1]
        return [value * 1]  # type: ignore[operator]  # torch adds SymFloat's operators as it is imported
    for place, container in enumerate(given):
        if same_object(value, container):
            return ["given", place * 1]
    if isinstance(value, (list, dict)):
        note_copied(value)
    kind, *keys = _class_facts(type(value))
    held = [*keys, *value.keys()] if isinstance(value, dict) else keys
    others = [name for name in set_attributes(value) if name not in held]
    if isinstance(value, dict) and not isinstance(value, defaultdict):
        keys, items = list(value.keys()), list(value.values())
    elif isinstance(value, (tuple, list)):
        items = list(value)
    elif keys:
        keys, others = keys + others, []
        items = [getattr(value, key) for key in keys]
    else:
        return [f"({kind}", -1]
    return [
        f"({kind}",
        -len(others) if others else len(items),
        len(keys),
        *[token for part in keys + items for token in _flatten(part, given, numbers)],
    ]


def with_results(steps: Sequence[Step], passed: Mapping[str, Arg], numbers: list[str]) -> tuple[Step, ...]:
    """The steps of a `FlatCall`, made to return what the call itself does."""
    end: Any = steps[-1]
    if isinstance(end, Branch):
        sides = [with_results(side, passed, numbers) for side in (end.then, end.otherwise)]
        return (*steps[:-1], Branch(end.condition, *sides))
    if end.value == ("changed",):
        raise Refusal("it changes a list, dict or dataclass that it is given")
    places = [place for place, _ in container_places(passed)]
    return (*steps[:-1], Return(_unflatten(iter(end.value), places, numbers)))


def _unflatten(tokens: Iterator[Any], places: list[str], numbers: list[str]) -> Arg:
    token = next(tokens)
    if token == "number":
        return Sym(numbers[next(tokens)])
    if token == "given":
        return Const("argument", places[next(tokens)])
    if not isinstance(token, str) or token.startswith("="):
        return token[1:] if isinstance(token, str) else token
    kind, count = token[1:], next(tokens)
    if count < 0:
        raise Refusal(f"it returns a {kind.rpartition(':')[2]}, which holds more than tensors and constants")
    keys: Any = tuple([_unflatten(tokens, places, numbers) for _ in range(next(tokens))])
    return Tree(kind, tuple([_unflatten(tokens, places, numbers) for _ in range(count)]), keys)
