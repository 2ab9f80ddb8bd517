"""Finds the attention layers that are given an earlier layer's keys and values, which are kept once."""

from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.compiler.operators import mutated
from aotc.compiler.passes.stateful import Surveyed
from aotc.ir.plan import Arg, Op, Ref, map_leaves, writes
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.table import operator_of


def share_keys(graph: Graph, surveyed: Surveyed) -> Surveyed:
    """`surveyed`, with `keys_of` set for each such cut of one stage's graph."""
    if any(map(mutated, graph.ops())):
        return surveyed
    makers = {name: op for op in graph.ops() for name in writes(op)}

    def view_of(arg: Arg) -> object:
        """Equal for equal views of one tensor. Each layer makes its own."""
        if not isinstance(arg, Ref) or arg.name not in graph.bases or arg.name not in makers:
            return arg
        op: Op = makers[arg.name]
        return op.op, op.out.index(arg.name), map_leaves(op.args, view_of), repr(op.kwargs)

    firsts: dict[object, int] = {}
    changed = dict(surveyed)
    for number, op in enumerate(op for op in graph.ops() if op.op == operator_of("attention")):
        site = surveyed[writes(op)[0]]
        assert isinstance(site, AttentionSpec)
        # Pages are freed by a layer's window, so only layers with the same one can share them.
        first = firsts.setdefault((map_leaves(op.args[1:3], view_of), site.window, site.chunk), number)
        if first != number:
            changed[writes(op)[0]] = replace(site, keys_of=first)
    return changed
