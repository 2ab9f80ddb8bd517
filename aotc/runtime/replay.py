"""Runs each stretch of steps between host cuts as a CUDA graph."""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from aotc.bundle.plan import Step, symbols_read, tensors_read, writes
from aotc.runtime.device import Gpu
from aotc.runtime.stats import Stats
from aotc.runtime.steps import Bound, Values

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
        self._lock = threading.Lock()
        self._tables: list[Any] = []

    def bind(self, weights: Collection[str], steps: Sequence[Step], direct: Bound) -> Bound:
        """One step for `steps`, which `direct` runs. A graph reads copies of all but the `weights`."""
        made = {name for step in steps for name in writes(step)}
        read = dict.fromkeys(name for step in steps for name in tensors_read(step))
        inputs = [name for name in read if name not in made and name not in weights]
        sizes = list(dict.fromkeys(name for step in steps for name in symbols_read(step)))
        outputs = tensors_read(steps[-1])
        graphs = _Table()
        self._tables.append(weakref.ref(graphs))

        def replay(values: Values) -> None:
            tensors = [values[name] for name in inputs]
            key = (*[tensor.shape for tensor in tensors], *[values[name] for name in sizes])
            with self._lock:
                graph = graphs.get(key)
                if graph is None and self._has_room():
                    graph = graphs[key] = self._capture(direct, values, inputs)
                if graph is None:
                    self._stats.count("steps_past_graph_cap")
                    results = direct(dict(values))
                else:
                    for static, tensor in zip(graph.inputs, tensors, strict=True):
                        static.copy_(tensor)
                    graph.replay()
                    # Copied, because the next replay of any graph in the pool may write over them.
                    results = [tensor.clone() for tensor in graph.outputs]
                    self._stats.count("graph_replays")
            values.update(zip(outputs, results, strict=True))

        return replay

    def _has_room(self) -> bool:
        self._tables = [table for table in self._tables if table() is not None]
        return sum(len(table() or ()) for table in self._tables) < MAX_GRAPHS

    def _capture(self, direct: Bound, values: Values, names: list[str]) -> _Graph:
        results: list[torch.Tensor] = []
        # Tensors made in inference mode could not be written by a later call outside it.
        with torch.inference_mode(False), torch.no_grad():
            inputs = [values[name].clone(memory_format=torch.contiguous_format) for name in names]

            def step() -> None:
                results[:] = direct(values | dict(zip(names, inputs, strict=True)))

            replay = self.gpu.capture(step)
        self._stats.count("graph_captures")
        return _Graph(replay, inputs, results)


class _Table(dict[Any, _Graph]):
    """The graphs of one run by their sizes. It dies with its executor, when weights are replaced."""
