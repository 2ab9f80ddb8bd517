"""Makes a layer that runs every expert on every token run only those that its router chose.

Such a layer stacks a copy of the tokens for each expert, scales each copy by a score that is zero unless the
expert was chosen, multiplies by the stacked weights, and adds up the copies. A copy that is proved to stay
zero adds nothing. So each `[experts, tokens, width]` tensor becomes `[tokens, chosen, width]`.
"""

from dataclasses import replace

import torch

from aotc.compiler.analysis.axes import example_shape
from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, is_pointwise, mutated, named_arguments
from aotc.compiler.passes.linears import replace_steps
from aotc.compiler.passes.simplify import RESHAPE, SLICE, shape_arg
from aotc.ir.plan import Arg, Const, Op, Ref, TensorType, map_args, tensors_read, writes
from aotc.ops.dispatch import constant, find_op
from aotc.ops.library import EXPERT_LINEAR


def route_experts(graph: Graph) -> None:
    """Rewrites each such layer of a simplified graph."""
    if any(mutated(op) for op in graph.ops()):
        return
    makers, changes = {name: op for op in graph.ops() for name in writes(op)}, {}
    for op in graph.ops():
        if op.op == "aten.sum.dim_IntList" and op.args[1:] == ((0,),) and len(graph.shape(op.args[0])) == 3:
            stack = tensors_read(op)[0]
            layer = _Layer(graph, makers, stack)
            if layer.follow(stack) and stack in layer.zeros and len(layer.choices) == 1:
                changes[writes(op)[0]] = layer.routed(op)
    if changes:
        replace_steps(graph, changes)


class _Layer:
    """The ops that lead to one sum over experts. `zeros` are zero for each expert that was not chosen."""

    def __init__(self, graph: Graph, makers: dict[str, Op], stack: str) -> None:
        self._graph, self._makers = graph, makers
        self._experts, self._tokens, _ = example_shape(graph.shape(stack))
        self._ops: dict[str, Op] = {}
        self._scores: dict[str, str] = {}
        self.zeros: set[str] = set()
        self.choices: set[str] = set()

    def follow(self, name: str) -> bool:
        """Whether `name` is a stack whose rows each depend on one token and one expert."""
        if name in self._ops:
            return True
        graph, op = self._graph, self._makers.get(name)
        *rows, width = example_shape(graph.shape(name)) or (0,)
        if op is None or rows not in ([self._experts, self._tokens], [self._experts * self._tokens]):
            return False
        kind, sources = base_name(op), tensors_read(op)
        if kind == "repeat":
            known, sources = op.args[1] == (self._experts, 1), []
        elif kind == "reshape" and width == 1 and self._takes_scores(name, sources[0]):
            known, sources = True, []
        elif kind == "bmm":
            known, sources = sources[-1] in graph.weights, sources[:1]
        elif kind == "slice":
            known = named_arguments(op)["dim"] in (-1, len(rows))
        else:
            known = kind == "reshape" or (is_pointwise(op) and bool(sources))
        if not known or not all(map(self.follow, sources)):
            return False
        if kind in ("mul", "bmm", "slice", "reshape", "to") and self.zeros.intersection(sources):
            self.zeros.add(name)
        self._ops[name] = op
        return True

    def _takes_scores(self, name: str, source: str) -> bool:
        """Whether `source` is the transpose of scores that are zero except where a top-k was scattered."""
        op = self._makers.get(source)
        if op is None or op.op != "aten.transpose.int" or op.args[1:] not in ((0, 1), (1, 0)):
            return False
        scores, after = tensors_read(op)[0], []
        op = self._makers.get(scores)
        while op and is_pointwise(op) and len(tensors_read(op)) == 1:
            after.append(op)
            op = self._makers.get(tensors_read(op)[0])
        is_table = example_shape(self._graph.shape(scores)) == (self._tokens, self._experts)
        if not is_table or op is None or op.op != "aten.scatter.src" or op.args[1] not in (1, -1):
            return False
        blank, chosen = tensors_read(op)[:2]
        # A top-k names no expert twice.
        if chosen not in self._makers or base_name(self._makers[chosen]) != "topk":
            return False
        if blank not in self._makers or base_name(self._makers[blank]) not in ("full_like", "zeros_like"):
            return False
        if self._graph.shape(chosen)[0] != self._graph.shape(scores)[0]:
            return False
        if _apply([self._makers[blank], *reversed(after)]).item() != 0:
            return False
        self._scores[name] = scores
        self.zeros.add(name)
        self.choices.add(chosen)
        return True

    def routed(self, total: Op) -> list[Op]:
        """The steps that replace the sum `total`."""
        graph, steps, new = self._graph, list[Op](), dict[Arg, Ref]()
        (chosen,) = map(Ref, self.choices)

        def emit(op: Op, type: TensorType, is_view: bool = False) -> Ref:
            made = graph.emit(steps, op.op, op.args, type, kwargs=op.kwargs, module=op.module)
            if is_view:
                graph.bases[made.name] = tensors_read(op)[0]
            return made

        def reshaped(source: Arg, type: TensorType) -> Ref:
            return emit(Op(RESHAPE, (source, shape_arg(type)), (), module=total.module), type, is_view=True)

        for name, op in self._ops.items():
            kind, source = base_name(op), op.args[0]
            type = replace(graph.types[name], shape=(*graph.shape(chosen), graph.shape(name)[-1]))
            if name in self._scores:
                gather = replace(op, op="aten.gather.default", args=(Ref(self._scores[name]), 1, chosen))
                made = reshaped(emit(gather, replace(type, shape=type.shape[:2])), type)
            elif kind == "repeat":
                rows = reshaped(source, replace(type, shape=(type.shape[0], 1, type.shape[2])))
                made = emit(replace(op, op="aten.expand.default", args=(rows, shape_arg(type))), type, True)
            elif kind == "reshape":
                made = new[source]
            elif kind == "bmm":
                args = (new[source], (op.args[1],), None, chosen, None, True)
                made = emit(replace(op, op=EXPERT_LINEAR, args=args), type)
            elif kind == "slice":
                made = emit(replace(op, op=SLICE, args=(new[source], -1, *op.args[2:])), type, is_view=True)
            else:
                made = emit(map_args(op, lambda arg: new[arg] if isinstance(arg, Ref) else arg), type)
            new[Ref(name)] = made
        return [*steps, replace(total, args=(new[total.args[0]], (1,)))]


def _apply(ops: list[Op]) -> torch.Tensor:
    """The result of a chain of pointwise ops that starts by filling a tensor."""
    value = torch.zeros(())

    def resolve(arg: Arg) -> object:
        if isinstance(arg, Const):
            return constant(arg, torch.device("cpu"))
        return value if isinstance(arg, Ref) else arg

    for op in ops:
        call = map_args(op, resolve)
        value = find_op(op.op)(*call.args, **call.kwargs)
    return value
