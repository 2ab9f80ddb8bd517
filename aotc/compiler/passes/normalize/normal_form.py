"""Brings a decoder's trace into the form that the proof about its tokens and the later passes can follow."""

from aotc.compiler.graph import Graph
from aotc.compiler.passes.normalize.complex_pairs import split_complex
from aotc.compiler.passes.normalize.dense_experts import route_experts
from aotc.compiler.passes.normalize.functionalize import functionalize
from aotc.compiler.passes.simplify import simplify
from aotc.compiler.passes.templates import drop_templates
from aotc.errors import BuildError
from aotc.ir.expr import symbols
from aotc.ir.plan import tensors_read


def normalise(graph: Graph) -> None:
    """Removes writes in place, templates, complex numbers, and the work of experts that were not chosen."""
    stuck = functionalize(graph)
    if stuck and symbols(*[size for name in tensors_read(stuck) for size in graph.shape(graph.root(name))]):
        where = stuck.module or "its forward"
        raise BuildError(f"{stuck.op} in {where} writes in place, in a way that aotc cannot follow")
    simplify(graph)
    drop_templates(graph)
    split_complex(graph)
    route_experts(graph)
