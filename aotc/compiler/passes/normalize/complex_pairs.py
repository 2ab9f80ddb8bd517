"""Rewrites arithmetic on complex tensors, as some models write RoPE, as arithmetic on their two parts.

Inductor generates no code for complex numbers, so it could fuse none of that work.
"""

from dataclasses import replace
from typing import NamedTuple

from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, mutated
from aotc.ir.plan import Arg, Op, Ref, Step, TensorType, tensors_read, writes

_PART_DTYPES = {"complex64": "float32", "complex128": "float64"}
# These only move elements, so they apply to each part.
_MOVES = {"reshape", "slice", "select", "transpose", "permute", "expand", "contiguous", "clone"}
_MUL = "aten.mul.Tensor"


class _Pair(NamedTuple):
    real: Ref
    imaginary: Ref


def split_complex(graph: Graph) -> None:
    """Leaves a simplified graph with no complex tensor, or as it is if an op on one has no rule here."""
    if not any(type.dtype in _PART_DTYPES for type in graph.types.values()):
        return
    new, pairs, steps = graph.copy(), dict[Arg, _Pair](), list[Step]()
    for step in graph.steps:
        types = [graph.types[name] for name in (*tensors_read(step), *writes(step)) if name in graph.types]
        if isinstance(step, Op) and mutated(step):
            return
        if not any(type.dtype in _PART_DTYPES for type in types):
            steps.append(step)
        elif not (isinstance(step, Op) and len(step.out) == 1 and _rewrite(new, step, pairs, steps)):
            return
    graph.steps, graph.types, graph.bases = steps, new.types, new.bases


def _rewrite(graph: Graph, op: Op, pairs: dict[Arg, _Pair], steps: list[Step]) -> bool:
    """Appends the steps that do `op`, if there is a rule for it."""
    name, out = base_name(op), writes(op)[0]
    result = graph.types[out]
    part = replace(result, dtype=_PART_DTYPES.get(result.dtype, result.dtype))
    dtypes = {graph.types[each].dtype for each in tensors_read(op)}
    first, second = [*op.args, None][:2]

    def emit(name: str, *args: Arg, type: TensorType = part) -> Ref:
        return graph.emit(steps, name, args, type, module=op.module)

    if name == "view_as_real" and first in pairs:
        steps.append(Op("aten.stack.default", (tuple(pairs[first]), -1), op.out, module=op.module))
        graph.bases.pop(out, None)
        return True
    if not dtypes <= {result.dtype, part.dtype}:
        return False
    if name == "view_as_complex":
        parts = [emit("aten.select.int", first, -1, index) for index in (0, 1)]
        graph.bases |= {each.name: tensors_read(op)[0] for each in parts}
    elif name == "polar" and isinstance(second, Ref):
        angles = graph.types[second.name]
        parts = [emit(_MUL, first, emit(f"aten.{f}.default", second, type=angles)) for f in ("cos", "sin")]
    elif name in _MOVES and first in pairs:
        parts = [emit(op.op, each, *op.args[1:]) for each in pairs[first]]
        if out in graph.bases:
            graph.bases |= {new.name: old.name for new, old in zip(parts, pairs[first], strict=True)}
    elif name == "mul" and first in pairs and second in pairs:
        (a, b), (c, d) = pairs[first], pairs[second]
        parts = [
            emit("aten.sub.Tensor", emit(_MUL, a, c), emit(_MUL, b, d)),
            emit("aten.add.Tensor", emit(_MUL, a, d), emit(_MUL, b, c)),
        ]
    elif name == "mul" and first in pairs and isinstance(second, int | float):
        parts = [emit(_MUL, each, second) for each in pairs[first]]
    else:
        return False
    pairs[Ref(out)] = _Pair(*parts)
    return True
