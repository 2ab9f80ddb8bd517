"""Splits a long run where one block of a model ends and the next begins.

Equal blocks then share a piece, and the others compile side by side. A block's result is written to memory in
any case, so little is lost that Inductor would have fused. A block is an item of a list of modules.
"""

import itertools
import math
from collections import Counter

from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, mutated
from aotc.ir.plan import Op, tensors_read, writes

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d", "conv_transpose2d")
# In products. A run that is repeated is compiled once already, so it may be longer.
_LONGEST, _LONGEST_REPEATED, _SHORTEST = 5, 16, 2
# With fewer weights than this, a call of a piece could take longer than its work.
_LEAST_WEIGHTS = 1 << 16


def split_at_blocks(graph: Graph, runs: list[list[Op]]) -> list[list[Op]]:
    """`runs`, with several in the place of each that is long."""
    forms = [tuple((op.op, *map(graph.types.get, writes(op))) for op in run) for run in runs]
    counts, result = Counter(forms), []
    for run, form in zip(runs, forms, strict=True):
        is_shared = counts[form] > 1 and _products(run) <= _LONGEST_REPEATED
        # A piece may change only the memory that it made.
        result += [run] if run[0].cut or is_shared or any(map(mutated, run)) else _split(graph, run, 1)
    return result


def _split(graph: Graph, run: list[Op], depth: int) -> list[list[Op]]:
    """Splits `run` between the blocks that are `depth` lists deep, and then each part within its block."""
    if _products(run) <= _LONGEST or all(len(_blocks(op)) < depth for op in run):
        return [run]
    parts: list[list[Op]] = []
    for _, ops in itertools.groupby(run, lambda op: _blocks(op)[:depth][-1:]):
        block = list(ops)
        if parts and _is_large(graph, parts[-1]) and _is_large(graph, block) and _follows(block, parts[-1]):
            parts.append(block)
        else:
            parts[-1:] = [[*(parts[-1] if parts else ()), *block]]
    return [inner for part in parts for inner in _split(graph, part, depth + 1)]


def _blocks(op: Op) -> list[list[str]]:
    """The path of each block that `op` is in, from the outermost."""
    path = op.module.split(".")
    return [path[: place + 1] for place, name in enumerate(path) if name.isdigit()]


def _products(ops: list[Op]) -> int:
    return sum(base_name(op) in _PRODUCTS for op in ops)


def _is_large(graph: Graph, ops: list[Op]) -> bool:
    weights = {name for op in ops for name in tensors_read(op) if name in graph.weights}
    return _products(ops) >= _SHORTEST and sum(math.prod(graph.shape(w)) for w in weights) >= _LEAST_WEIGHTS


def _follows(block: list[Op], before: list[Op]) -> bool:
    """Whether `block` goes on from the end of `before`. Blocks that run side by side can share kernels."""
    return any(name in writes(before[-1]) for op in block for name in tensors_read(op))
