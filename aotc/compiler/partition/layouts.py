"""Lets a tensor cross a cut in the layout that its maker and its readers prefer.

A piece takes and returns only contiguous tensors. A channels-last image is contiguous once its dimensions are
permuted, and so are attention's operands and result. So that view crosses, and each reader permutes it back.
Any choice made here gives the same values: a tensor that is not laid out as expected is copied.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from aotc.compiler.cut_kinds import ATTENDS, LAYOUT, VIEW
from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, is_pointwise, mutated
from aotc.ir.plan import Op, Ref, Step, map_args, reads, tensors_read, writes

CHANNELS_LAST = (0, 2, 3, 1)
TOKENS_FIRST = (0, 2, 1, 3)
_CONVOLUTIONS = ("conv2d", "conv_transpose2d", "convolution", "_convolution")
_PERMUTE = "aten.permute.default"
_SLICES = ("select", "slice", "unbind")
_KEEPS_AN_IMAGE = re.compile(r".*((batch|group|instance)_norm|pool2d|pad|upsample|shuffle).*|cat|slice|mean")
# A smaller filter takes no longer to permute than a kernel takes to launch, so its piece does that.
_LEAST_FILTER = 1 << 16


class Layouts:
    """The order in memory that suits each tensor of a graph, where that is not its own."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        images = [name for name, order in graph.orders.items() if order == CHANNELS_LAST]
        self._orders: dict[str, tuple[int, ...]] = dict.fromkeys(
            filter(graph.is_outside, images), CHANNELS_LAST
        )
        for op in graph.ops():
            self._orders |= self._preferred(op)
        changed = {graph.root(name) for op in graph.ops() for name in mutated(op)}
        changed |= {assumption.tensor for assumption in graph.assumptions}
        self._orders = {n: order for n, order in self._orders.items() if graph.root(n) not in changed}

    def keep(self, runs: list[list[Op]], end: Step) -> list[list[Op]]:
        """`runs`, with the views that carry layouts from one to another. `end` follows them."""
        outside = {*reads(end), *[name for run in runs for op in run if op.cut for name in tensors_read(op)]}
        inner = [op for run in runs for op in run if op.cut == ATTENDS and outside.isdisjoint(writes(op))]
        runs = self._sliced_by_torch(runs, inner, end)
        # What torch or the caller sees stays contiguous, but for the operands of attention between pieces.
        seen = set(reads(end))
        for op in (op for run in runs for op in run if op.cut):
            loose = [n for n in _attended(op) if self._orders.get(n) == TOKENS_FIRST] if op in inner else []
            seen.update(name for name in tensors_read(op) if name not in loose)
        carried: dict[str, str] = {}
        crossing = {name for run in runs for name in _taken(run) if name in self._orders} - seen
        result: list[list[Op]] = []
        for run in runs:
            if run[0].cut:
                result.append([*self._permuted_back(run, carried, is_cut=True)])
                continue
            # These come from torch: a weight, or a cut's result.
            given, taken = [n for n in _taken(run) if n in crossing and n not in carried], dict(carried)
            result.append([replace(self._carrier(name, taken), cut=LAYOUT) for name in given])
            body = [*self._permuted_back(run, taken, is_cut=False)]
            made = [name for op in run for name in writes(op) if name in crossing]
            result.append([*body, *[self._carrier(name, carried) for name in made]])
        return [run for run in result if run]

    def _sliced_by_torch(self, runs: list[list[Op]], inner: list[Op], end: Step) -> list[list[Op]]:
        """Leaves to torch the views that part one projection into attention's operands, with no copy."""
        graph, result = self._graph, []
        readers: dict[str, list[Step]] = defaultdict(list)
        for step in (*[op for run in runs for op in run], end):
            for name in reads(step):
                readers[name].append(step)
        for run in runs:
            views: list[Op] = []
            for op in reversed(run) if inner and not run[0].cut and not any(map(mutated, run)) else ():
                taken = [(name, step) for name in writes(op) for step in readers[name]]
                is_view = all(name in graph.bases for name in writes(op))
                if is_view and all(s in views or (s in inner and n in _attended(s)) for n, s in taken):
                    views.insert(0, op)
            is_dense = not any(name in graph.orders or name in self._orders for name in _taken(views))
            if is_dense and any(base_name(op) in _SLICES for op in views):
                result += [[op for op in run if op not in views], [replace(op, cut=VIEW) for op in views]]
            else:
                result.append(run)
        return [run for run in result if run]

    def _preferred(self, op: Op) -> dict[str, tuple[int, ...]]:
        graph, name = self._graph, base_name(op)
        results = [each for each in writes(op) if each in graph.types and len(graph.shape(each)) == 4]
        if not results:
            return {}
        if name in _CONVOLUTIONS:
            filters = [arg.name for arg in op.args[1:2] if isinstance(arg, Ref) and self._is_large(arg.name)]
            return dict.fromkeys((*results, *filters), CHANNELS_LAST)
        if op.cut == ATTENDS:
            # Some kernels give this order, and the others give that of the queries.
            return dict.fromkeys((*results, *tensors_read(op)[:1]), TOKENS_FIRST)
        takes_image = CHANNELS_LAST in map(self._orders.get, tensors_read(op))
        if takes_image and (is_pointwise(op) or _KEEPS_AN_IMAGE.fullmatch(name)):
            return dict.fromkeys(results, CHANNELS_LAST)
        return {n: graph.orders[n] for n in results if graph.orders.get(n) in (CHANNELS_LAST, TOKENS_FIRST)}

    def _is_large(self, name: str) -> bool:
        if name not in self._graph.weights:
            return False
        outputs, inputs, height, width = self._graph.shape(name)
        return inputs > 1 and height * width > 1 and outputs * inputs * height * width >= _LEAST_FILTER

    def _carrier(self, name: str, carried: dict[str, str]) -> Op:
        """The step that makes the contiguous view of `name`, which `carried` then lists."""
        order, type = self._orders[name], self._graph.types[name]
        carried[name] = self._graph.new_name(replace(type, shape=tuple(type.shape[dim] for dim in order)))
        return Op(_PERMUTE, (Ref(name), order), (carried[name],))

    def _permuted_back(self, run: list[Op], carried: dict[str, str], is_cut: bool) -> Iterator[Op]:
        """`run`, after steps that make its operands from the views that were carried to it."""
        names = {}
        for name in filter(carried.__contains__, _taken(run)):
            order, names[name] = self._orders[name], self._graph.new_name(self._graph.types[name])
            back = tuple(map(order.index, range(len(order))))
            yield Op(_PERMUTE, (Ref(carried[name]), back), (names[name],), cut=LAYOUT if is_cut else None)
        for op in run:
            yield map_args(op, lambda a: Ref(names.get(a.name, a.name)) if isinstance(a, Ref) else a)


def _attended(attention: Any) -> list[str]:
    """The queries, keys and values."""
    return [arg.name for arg in attention.args[:3] if isinstance(arg, Ref)]


def _taken(run: list[Op]) -> list[str]:
    """The tensors that `run` reads and does not make."""
    made = {name for op in run for name in writes(op)}
    return list(dict.fromkeys(name for op in run for name in tensors_read(op) if name not in made))
