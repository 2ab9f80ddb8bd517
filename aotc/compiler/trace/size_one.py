"""Checks a trace at size 1, which Dynamo takes for granted that no dynamic size is.

A model may branch on that size, squeeze it away or slice past it, and its trace shows none of this. So the
eager model and the graph both run without weights, and each result must come about in the same way.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from aotc.compat.patches import patched
from aotc.compat.private_torch import OpOverload, is_fake, tree_leaves
from aotc.compiler.graph import Graph
from aotc.compiler.trace.compat.exporting import AS_IF_TRACING
from aotc.compiler.trace.compat.fake_results import FakeResults
from aotc.compiler.trace.dynamo import quietly
from aotc.errors import BuildError
from aotc.ir.expr import evaluate
from aotc.ir.plan import Arg, Const, Op, Ref, Return, Sym, map_leaves
from aotc.modules.values import tensor_digest
from aotc.ops.dispatch import constant, find_op


def check_size_one(graph: Graph, call: Any, inputs: Sequence[torch.Tensor], case: str) -> None:
    """Raises unless `graph`, fresh from `convert`, does with `inputs` what `call` of `call.root` does.

    `case` describes their sizes, for the error.
    """
    try:
        eager = _origins(call, inputs)
        traced = _origins(lambda *tensors: _run(graph, call.root, tensors), inputs)
    except Exception as error:
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise BuildError(f"its trace does not hold for {case} ({cause})") from error
    if eager != traced:
        raise BuildError(f"it computes in another way for {case}, which a trace does not show")


def _origins(function: Callable[..., object], inputs: Sequence[torch.Tensor]) -> list[object]:
    tensors = [tensor.clone() for tensor in inputs]
    with torch.no_grad(), quietly(), patched(AS_IF_TRACING), _Origins(tensors) as origins:
        results = function(*tensors)
    return [origins.of(result) for result in tree_leaves(results)]


def _run(graph: Graph, root: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> object:
    values: dict[Any, Any] = dict(zip(graph.inputs, inputs, strict=True))
    for name, type in graph.inputs.items():
        values |= {
            s: size for s, size in zip(type.shape, values[name].shape, strict=True) if isinstance(s, str)
        }
    for name, weight in graph.weights.items():
        values[name] = graph.constants[weight.name] if weight.stored else root.get_parameter(weight.name)

    def value(arg: Arg) -> object:
        if isinstance(arg, Ref | Sym):
            return evaluate(arg.name if isinstance(arg, Ref) else arg.expr, values)
        return constant(arg, torch.device("cpu")) if isinstance(arg, Const) else arg

    for op in graph.ops():
        kwargs = {name: map_leaves(arg, value) for name, arg in op.kwargs.items()}
        result = find_op(op.op)(*map_leaves(op.args, value), **kwargs)
        values.update(zip(op.out, result if op.unpack else [result], strict=False))
        _check_shapes(graph, op, values)
    end = graph.steps[-1]
    assert isinstance(end, Return)
    return map_leaves(end.value, value)


def _check_shapes(graph: Graph, op: Op, values: Mapping[str, Any]) -> None:
    """The passes and Inductor believe the traced shapes. Sizes that come from data are read later."""
    for name in graph.types.keys() & op.out:
        try:
            traced = [evaluate(size, values) for size in graph.shape(name)]
        except KeyError:
            continue
        if traced != list(values[name].shape):
            where = op.module or "its forward"
            raise BuildError(f"{op.op} in {where} gives {list(values[name].shape)}, not {traced}")


class _Origins(FakeResults):
    """Hashes the operators that filled each piece of memory, from the inputs and the weights on.

    A view is its memory and its layout. What depends on neither an input nor a weight is its values.
    """

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._filled = {_memory(tensor): f"input {index}" for index, tensor in enumerate(inputs)}

    def of(self, tensor: torch.Tensor) -> tuple[object, ...]:
        if not self._varies(tensor):
            return tensor.dtype, tensor.shape, tensor_digest(tensor) if tensor.numel() else ""
        strides = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        memory = _memory(tensor)
        return (
            tensor.dtype,
            tensor.shape,
            strides,
            tensor.storage_offset(),
            self._filled.get(memory, memory.cdata),
        )

    def _described(self, value: object) -> object:
        if isinstance(value, list | tuple):
            return [self._described(item) for item in value]
        return self.of(value) if isinstance(value, torch.Tensor) else value

    def _varies(self, tensor: torch.Tensor) -> bool:
        return is_fake(tensor) or _memory(tensor) in self._filled

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if op.is_view or not any(map(self._varies, _tensors((args, [*kwargs.values()])))):
            return self.run(op, args, kwargs)
        call = repr((op, self._described((args, sorted(kwargs.items())))))
        result = self.run(op, args, kwargs)
        for index, tensor in enumerate(_tensors(result)):
            self._filled[_memory(tensor)] = hashlib.sha256(f"{index} {call}".encode()).hexdigest()
        return result


def _tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _memory(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
