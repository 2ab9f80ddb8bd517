"""Rewrites the writes in place of a graph with no branches as ops that make new tensors.

A write to a view makes a new value for each tensor between that view and the owner of its memory. The other
views of that memory are made again when they are next read. A write to a slice becomes a `cat`, so a blank
tensor that is filled slice by slice is never made at all.
"""

from dataclasses import replace

import torch

from aotc.compiler.graph import Graph, resized
from aotc.compiler.operators import base_name, functional_twin, is_random, mutated, named_arguments
from aotc.compiler.passes.simplify import RESHAPE, RESHAPES, SLICE, SPLITS, shape_arg
from aotc.ir.expr import Expr, evaluate, symbols
from aotc.ir.plan import Arg, Const, Op, Ref, Return, Step, Sym, TensorType, map_args, map_leaves, writes
from aotc.ops.dispatch import constant, dtype_name, find_dtype, find_op

_ALIASES = {"alias", "detach", "contiguous", "to", "type_as", "dropout", "expand", "slice", "narrow"}
_EXAMPLE_SIZE = 8


class _Stuck(Exception):
    """The write that is being rewritten has no form that makes a new tensor."""


def functionalize(graph: Graph) -> Op | None:
    """Leaves `graph` with no write in place, or leaves it as it is and returns the op that prevents that.

    A write to an input or a weight prevents it, since that outlives the call.
    """
    if not any(mutated(op) for op in graph.ops()):
        return None
    rewriter = _Rewriter(graph)
    *_, end = graph.steps
    assert isinstance(end, Return)
    for op in graph.ops():
        try:
            rewriter.add(op)
        except _Stuck:
            return op
    end = Return(map_leaves(end.value, rewriter.present))
    graph.steps, graph.types, graph.bases = [*rewriter.steps, end], rewriter.new.types, rewriter.new.bases
    return None


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._old, self.new = graph, graph.copy()
        self.steps: list[Step] = []
        self._makers = {name: op for op in graph.ops() for name in writes(op)}
        # For the owner of each memory that has been written to, the present value of it and of some views.
        self._values: dict[str, dict[str, Ref]] = {}
        # The dimension and the parts of each `cat` that stands for a write.
        self._joined: dict[Ref, tuple[int, list[Ref]]] = {}
        self._module = ""

    def add(self, op: Op) -> None:
        """Appends the steps that do what `op` does."""
        self._module = op.module
        if base_name(op).startswith("as_strided"):
            raise _Stuck
        if targets := mutated(op):
            target = targets[0]
            if len(targets) > 1 or op.args[0] != Ref(target) or self._old.is_outside(self._old.root(target)):
                raise _Stuck
            self._store(target, self._written(map_args(op, self.present), self._old.types[target]))
            return
        self.steps.append(map_args(op, self.present))
        for name in writes(op):
            if name in self._old.bases and (values := self._values.get(self._old.root(name))):
                self.new.bases[name] = self._value(self._old.bases[name]).name
                values[name] = Ref(name)

    def present(self, arg: Arg) -> Arg:
        """An operand as the writes so far have left it."""
        return self._value(arg.name) if isinstance(arg, Ref) else arg

    def _value(self, name: str) -> Ref:
        values = self._values.get(self._old.root(name))
        if values is None:
            return Ref(name)
        if name not in values:
            op, base = self._makers[name], self._value(self._old.bases[name])
            if mutated(op):
                return base
            fresh = {each: self.new.new_name(self._old.types[each]) for each in writes(op)}
            out = tuple(each and fresh[each] for each in op.out)
            self.steps.append(replace(map_args(op, self.present), out=out))
            self.new.bases |= dict.fromkeys(fresh.values(), base.name)
            values |= {each: Ref(new) for each, new in fresh.items()}
        return values[name]

    def _written(self, op: Op, type: TensorType) -> Ref:
        """What `op` leaves in the tensor, of this type, that it writes to."""
        if base_name(op) == "copy_" and isinstance(source := op.args[1], Ref):
            if self.new.types[source.name].host != type.host:
                raise _Stuck
            source = self._cast(source, type.dtype)
            if self.new.shape(source) == type.shape:
                return source
            return self._view("aten.expand.default", source, type, shape_arg(type))
        if base_name(op) == "index_put_" and self._fills_by_mask(op, type):
            target, (mask,), value = (named_arguments(op)[name] for name in ("self", "indices", "values"))
            return self._emit("aten.where.self", type, mask, value, target)
        twin = functional_twin(op)
        if twin is None or is_random(op):
            raise _Stuck
        # In place, the result keeps the first operand's dtype. Out of place, another operand could widen it.
        wide = replace(type, dtype=self._result_dtype(replace(op, op=twin)))
        result = self.new.emit(self.steps, twin, op.args, wide, kwargs=op.kwargs, module=op.module)
        return self._cast(result, type.dtype)

    def _fills_by_mask(self, op: Op, type: TensorType) -> bool:
        """Whether `op` is `x[mask] = number`, with a mask of the shape of `x`."""
        given = named_arguments(op)
        types = [each and self.new.types[each.name] for each in (*given["indices"], given["values"])]
        return not given["accumulate"] and types == [replace(type, dtype="bool"), replace(type, shape=())]

    def _result_dtype(self, op: Op) -> str:
        def size(expr: Expr) -> int:
            return int(evaluate(expr, dict.fromkeys(symbols(expr), _EXAMPLE_SIZE)))

        def example(arg: Arg) -> object:
            if isinstance(arg, Ref):
                type = self.new.types[arg.name]
                return torch.empty([*map(size, type.shape)], dtype=find_dtype(type.dtype), device="meta")
            if isinstance(arg, Const):
                return constant(arg, torch.device("meta"))
            return size(arg.expr) if isinstance(arg, Sym) else arg

        call = map_args(op, example)
        try:
            return dtype_name(find_op(op.op)(*call.args, **call.kwargs).dtype)
        except RuntimeError as error:
            raise _Stuck from error

    def _store(self, name: str, value: Ref) -> None:
        values = {name: value}
        while name in self._old.bases:
            name, value = self._old.bases[name], self._base_with(name, value)
            values[name] = value
        self._values[name] = values

    def _base_with(self, view: str, value: Ref) -> Ref:
        """The tensor that `view` was made from, with `value` in the place of `view`."""
        op, base = self._makers[view], self._old.bases[view]
        name, given, type = base_name(op), named_arguments(op), self._old.types[base]
        rank = len(type.shape)
        if mutated(op) or (name in _ALIASES | RESHAPES and type == self._old.types[view]):
            return value
        if name in RESHAPES and type.dtype == self._old.types[view].dtype:
            return self._view(RESHAPE, value, type, shape_arg(type))
        if name in ("transpose", "t"):
            return self._view(op.op, value, type, *op.args[1:])
        if name == "permute":
            order = [dim % rank for dim in given["dims"]]
            return self._view(op.op, value, type, tuple(map(order.index, range(rank))))
        if name not in {"slice", "narrow", "select", "unbind"} | SPLITS:
            raise _Stuck
        dim = given["dim"] % rank
        size = type.shape[dim]
        bounds = [given.get(key) for key in ("start", "end", "step", "index")]
        if not isinstance(size, int) or not all(isinstance(each, int | None) for each in bounds):
            raise _Stuck
        if name == "slice" and given["step"] != 1:
            return self._emit("aten.slice_scatter.default", type, self._value(base), value, dim, *bounds[:3])
        if name in ("select", "unbind"):
            one = resized(type, dim, 1)
            value = self._view(RESHAPE, value, one, shape_arg(one))
            start = given["index"] % size if name == "select" else op.out.index(view)
        elif name in SPLITS:
            start = sum(self._old.shape(each)[dim] for each in op.out[: op.out.index(view)])
        else:
            start = slice(given["start"], None).indices(size)[0]
        whole, stop = self._value(base), start + self.new.shape(value)[dim]
        parts = [*self._parts(whole, dim, 0, start), value, *self._parts(whole, dim, stop, size)]
        joined = self._emit("aten.cat.default", type, tuple(parts), dim)
        self._joined[joined] = dim, parts
        return joined

    def _parts(self, whole: Ref, dim: int, start: int, stop: int) -> list[Ref]:
        """Tensors that make up a span of `whole`. They skip its `cat`, and so what was written over."""
        along, parts = self._joined.get(whole, (dim, [whole]))
        found, offset = [], 0
        for part in parts if along == dim else [whole]:
            type = self.new.types[part.name]
            size = self.new.shape(part)[dim]
            first, last = max(start - offset, 0), min(stop - offset, size)
            if first < last:
                found.append(self._view(SLICE, part, resized(type, dim, last - first), dim, first, last))
            offset += size
        return found

    def _cast(self, value: Ref, dtype: str) -> Ref:
        type = self.new.types[value.name]
        if type.dtype == dtype:
            return value
        return self._emit("aten.to.dtype", replace(type, dtype=dtype), value, Const("dtype", dtype))

    def _view(self, op: str, source: Ref, type: TensorType, *args: Arg) -> Ref:
        view = self._emit(op, type, source, *args)
        self.new.bases[view.name] = source.name
        return view

    def _emit(self, op: str, type: TensorType, *args: Arg) -> Ref:
        return self.new.emit(self.steps, op, args, type, module=self._module)
