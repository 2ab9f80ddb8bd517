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
    inputs: dict[str, torch.Tensor]
    outputs: dict[str, torch.Tensor]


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
        scalars = {writes(step)[0]: bind_arg(step.args[0], self.gpu.torch) for step in fills}
        inputs, outputs = [*copied, *scalars], tensors_read(steps[-1])
        sizes = list(dict.fromkeys(name for step in body for name in symbols_read(step)))
        make_inputs, direct = bind((*fills, Return(tuple(map(Ref, inputs))))), bind(body)
        graphs = _GraphsBySize()
        self._tables.append(weakref.ref(graphs))

        def replay(values: Values) -> None:
            key = (*[values[name].shape for name in copied], *map(values.__getitem__, sizes))
            with self._lock:
                graph = graphs.get(key)
                if graph is None and self._is_under_cap():
                    graph = graphs[key] = self._capture(direct, values, inputs, outputs, make_inputs)
                if graph is None:
                    self._stats.count("steps_past_graph_cap")
                    results = direct(values | dict(zip(inputs, make_inputs(dict(values)), strict=True)))
                    values.update(zip(outputs, results, strict=True))
                    return
                for name in copied:
                    graph.inputs[name].copy_(values[name])
                for name, scalar in scalars.items():
                    graph.inputs[name].fill_(scalar(values))
                graph.replay()
                # Copied, because the next replay of any graph in the pool may write over them.
                for name, result in graph.outputs.items():
                    values[name] = result.clone()
            self._stats.count("graph_replays")

        return replay

    def _is_under_cap(self) -> bool:
        self._tables = [table for table in self._tables if table() is not None]
        return sum(len(table() or ()) for table in self._tables) < MAX_GRAPHS

    def _capture(
        self, direct: Bound, values: Values, names: list[str], outputs: Sequence[str], make_inputs: Bound
    ) -> _Graph:
        results: list[torch.Tensor] = []
        # Tensors made in inference mode could not be written by a later call outside it.
        with torch.inference_mode(False), torch.no_grad():
            copies = [t.clone(memory_format=torch.contiguous_format) for t in make_inputs(dict(values))]
            inputs = dict(zip(names, copies, strict=True))

            def step() -> None:
                results[:] = direct(values | inputs)

            replay = self.gpu.capture(step)
        self._stats.count("graph_captures")
        return _Graph(replay, inputs, dict(zip(outputs, results, strict=True)))


class _GraphsBySize(dict[tuple[object, ...], _Graph]):
    """The graphs of one run by their sizes. It dies with its executor, when weights are replaced."""
