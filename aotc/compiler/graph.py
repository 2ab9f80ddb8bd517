"""A traced callable as plan steps with types: what the passes between the trace and the partition edit."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from aotc.compiler.operators import has_effect
from aotc.ir.expr import Expr, symbols
from aotc.ir.plan import (
    Arg,
    Assumption,
    Branch,
    Op,
    Ref,
    Return,
    Step,
    Sym,
    TensorType,
    Weight,
    leaves,
    map_args,
    map_leaves,
    reads,
    tensors_read,
    walk,
    writes,
)


@dataclass
class Graph:
    """One variant before it is cut into pieces.

    `types` covers every tensor. `bases` says which tensor each view, or result of an in-place op, shares its
    memory with. `constants` holds the values of stored weights, by `Weight.name`. `checked` says that
    the runtime makes sure of every index before a call, as it does of a decoder's token ids. `orders` has the
    `memory_order` of each tensor that was not contiguous in the trace. `least` and `samples` are as in
    `Piece`, and `fixed` and `has_gaps` as in `Variant`. `conditions` are what the traced code itself asked of
    its sizes, each as it was answered. `follows_layout` says that its steps rely on the layouts in the trace.
    """

    arguments: dict[str, Arg]
    inputs: dict[str, TensorType]
    steps: list[Step]
    types: dict[str, TensorType]
    weights: dict[str, Weight]
    guards: tuple[Expr, ...] = ()
    batch: tuple[str, ...] = ()
    bases: dict[str, str] = field(default_factory=dict)
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    setup: list[Op] = field(default_factory=list)
    checked: bool = False
    orders: dict[str, tuple[int, ...]] = field(default_factory=dict)
    assumptions: frozenset[Assumption] = frozenset()
    least: dict[str, int] = field(default_factory=dict)
    fixed: tuple[dict[str, int], ...] | None = None
    samples: tuple[dict[str, int], ...] = ()
    conditions: tuple[Expr, ...] = ()
    follows_layout: bool = False
    has_gaps: bool = False

    def copy(self) -> "Graph":
        """A graph that can be edited without changing this one."""
        return Graph(**{name: copy.copy(value) for name, value in vars(self).items()})

    def ops(self) -> Iterator[Op]:
        """Every op, in order."""
        return (step for step in walk(tuple(self.steps)) if isinstance(step, Op))

    def shape(self, arg: Any) -> tuple[Any, ...]:
        """The shape of a tensor, given its name or a `Ref`."""
        return self.types[arg.name if isinstance(arg, Ref) else arg].shape

    def numbers(self) -> list[str]:
        """The symbols of the numbers among the arguments."""
        patterns = leaves(tuple(self.arguments.values()))
        return symbols(*[pattern.expr for pattern in patterns if isinstance(pattern, Sym)])

    def root(self, name: str) -> str:
        """The tensor that owns the memory of `name`."""
        while name in self.bases:
            name = self.bases[name]
        return name

    def is_outside(self, name: str) -> bool:
        """Whether a tensor outlives a call: an input or a weight."""
        return name in self.inputs or name in self.weights

    def layouts_as_traced(self, names: Iterable[str]) -> set[Assumption]:
        """The assumptions that these inputs and weights lie in memory as they did in the trace."""
        return {Assumption("layout", n, order=self.orders.get(n, ())) for n in names if self.shape(n)}

    def users(self) -> dict[str, list[Step]]:
        """The steps that read each tensor."""
        users: dict[str, list[Step]] = {name: [] for name in self.types}
        for step in walk(tuple(self.steps)):
            for name in tensors_read(step):
                users[name].append(step)
        return users

    def new_name(self, type: TensorType) -> str:
        """Declares a tensor of this type."""
        name = next(n for i in itertools.count(len(self.types)) if (n := f"n{i}") not in self.types)
        self.types[name] = type
        return name

    def emit(self, steps: list[Any], op: str, args: tuple[Arg, ...], type: TensorType, **more: Any) -> Ref:
        """Appends an op with one result, of this type, to `steps`."""
        name = self.new_name(type)
        steps.append(Op(op, args, (name,), **more))
        return Ref(name)

    def slice_weight(self, name: str, dim: int, start: int, stop: int) -> Ref:
        """A part of a weight, which is all that will be read of it."""
        whole, type = self.weights[name], self.types[name]
        if (start, stop) == (0, type.shape[dim]):
            return Ref(name)
        part = f"{name}[{dim}:{start}:{stop}]"
        self.weights[part] = replace(whole, slices=(*whole.slices, (dim, start, stop)))
        self.types[part] = resized(type, dim, stop - start)
        return Ref(part)

    def rename(self, names: dict[str, str]) -> None:
        """Makes every reader of a key of `names` read its value instead."""

        def follow(name: str) -> str:
            return follow(names[name]) if name in names else name

        self.steps = list(map_steps(self.steps, lambda a: Ref(follow(a.name)) if isinstance(a, Ref) else a))
        self.bases = {name: follow(base) for name, base in self.bases.items() if name not in names}

    def prune(self) -> None:
        """Drops the ops and weights that neither the result nor a side effect depends on."""
        live = {assumption.tensor for assumption in self.assumptions}
        self.steps = _live_steps(self.steps, live)
        self.setup = _live_steps(self.setup, live)
        self.weights = {name: weight for name, weight in self.weights.items() if name in live}


def resized(type: TensorType, dim: int, size: Expr) -> TensorType:
    """`type` with another size in one dimension."""
    shape = list(type.shape)
    shape[dim] = size
    return replace(type, shape=tuple(shape))


def map_steps(steps: Sequence[Step], change: Callable[[Arg], Arg]) -> tuple[Step, ...]:
    """`steps` with `change` applied to each leaf that an op or a return reads."""
    changed: list[Step] = []
    for step in steps:
        if isinstance(step, Op):
            step = map_args(step, change)
        elif isinstance(step, Return):
            step = Return(map_leaves(step.value, change))
        elif isinstance(step, Branch):
            step = Branch(step.condition, map_steps(step.then, change), map_steps(step.otherwise, change))
        changed.append(step)
    return tuple(changed)


def _live_steps(steps: Sequence[Step], live: set[str]) -> list[Any]:
    kept = []
    for step in reversed(steps):
        if isinstance(step, Branch):
            then, otherwise = _live_steps(step.then, live), _live_steps(step.otherwise, live)
            step = Branch(step.condition, tuple(then), tuple(otherwise))
        if not isinstance(step, Op) or has_effect(step) or live.intersection(writes(step)):
            live.update(reads(step))
            kept.append(step)
    return kept[::-1]
