"""Runs each stretch of steps between host cuts as a CUDA graph."""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from aotc.ir.plan import Op, Ref, Return, Step, symbols_read, tensors_read, writes
from aotc.ops.library import SCALAR_TENSOR
from aotc.runtime.device import Gpu
from aotc.runtime.execute.steps import Binder, Bound, Values, bind_arg
from aotc.runtime.locks import Depth, new_lock
from aotc.runtime.stats import Stats

MAX_GRAPHS = 64


@dataclass(frozen=True)
class _Graph:
    replay: Callable[[], None]
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


class Replayer:
    """The CUDA graphs of one model. They share a memory pool, so one lock guards them all."""

    def __init__(self, gpu: Gpu, stats: Stats) -> None:
        self.gpu, self._stats = gpu, stats
        self._lock = new_lock(Depth.REPLAY)
        self._tables: list[weakref.ref[_GraphsBySize]] = []

    def bind(self, weights: Collection[str], steps: Sequence[Step], bind: Binder) -> Bound:
        """One step for `steps`, which end in a return. A graph reads copies of all but the `weights`."""
        fills = [step for step in steps if isinstance(step, Op) and step.op == SCALAR_TENSOR and step.cut]
        body = [step for step in steps if step not in fills]
        made = {name for step in steps for name in writes(step)}
        read = dict.fromkeys(name for step in body for name in tensors_read(step))
        copied = [name for name in read if name not in made and name not in weights]
        inputs = [*copied, *[writes(step)[0] for step in fills]]
        sizes = list(dict.fromkeys(name for step in body for name in symbols_read(step)))
        outputs, scalars = tensors_read(steps[-1]), [bind_arg(step.args[0], self.gpu.torch) for step in fills]
        make_inputs, direct = bind((*fills, Return(tuple(map(Ref, inputs))))), bind(body)
        graphs = _GraphsBySize()
        self._tables.append(weakref.ref(graphs))

        def replay(values: Values) -> None:
            tensors = [values[name] for name in copied]
            key = (*[tensor.shape for tensor in tensors], *[values[name] for name in sizes])
            with self._lock:
                graph = graphs.get(key)
                if graph is None and self._is_under_cap():
                    graph = graphs[key] = self._capture(direct, values, inputs, make_inputs)
                if graph is None:
                    self._stats.count("steps_past_graph_cap")
                    results = direct(values | dict(zip(inputs, make_inputs(dict(values)), strict=True)))
                else:
                    for static, tensor in zip(graph.inputs, tensors, strict=False):
                        static.copy_(tensor)
                    for static, scalar in zip(graph.inputs[len(tensors) :], scalars, strict=True):
                        static.fill_(scalar(values))
                    graph.replay()
                    # Copied, because the next replay of any graph in the pool may write over them.
                    results = [tensor.clone() for tensor in graph.outputs]
                    self._stats.count("graph_replays")
            values.update(zip(outputs, results, strict=True))

        return replay

    def _is_under_cap(self) -> bool:
        self._tables = [table for table in self._tables if table() is not None]
        return sum(len(table() or ()) for table in self._tables) < MAX_GRAPHS

    def _capture(self, direct: Bound, values: Values, names: list[str], make_inputs: Bound) -> _Graph:
        results: list[torch.Tensor] = []
        # Tensors made in inference mode could not be written by a later call outside it.
        with torch.inference_mode(False), torch.no_grad():
            inputs = [t.clone(memory_format=torch.contiguous_format) for t in make_inputs(dict(values))]

            def step() -> None:
                results[:] = direct(values | dict(zip(names, inputs, strict=True)))

            replay = self.gpu.capture(step)
        self._stats.count("graph_captures")
        return _Graph(replay, inputs, results)


class _GraphsBySize(dict[tuple[object, ...], _Graph]):
    """The graphs of one run by their sizes. It dies with its executor, when weights are replaced."""
