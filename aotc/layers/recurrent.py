"""Defines `RecurrentLayer`, the stateful layer that keeps one tensor of a fixed size for each sequence."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from aotc.errors import BuildError
from aotc.layers.interface import Backend, BackendOptions, RunCut, StatefulLayer
from aotc.layers.kernels import TritonKernel
from aotc.layers.layout import Layout, Span
from aotc.layers.memory import Footprint, Kept, LayerStore
from aotc.layers.recurrent_kernels import (
    ROLES,
    ROWS,
    Operands,
    RecurrentKernels,
    RecurrentSite,
    TritonRecurrence,
)
from aotc.ops.dispatch import dtype_name


@dataclass(frozen=True)
class StateSpec:
    """The shape and dtype of one sequence's state at one cut, and its `operands` if it has kernels."""

    shape: tuple[int, ...]
    dtype: str
    operands: Operands = ()


class Sequences(NamedTuple):
    """The sequences of one step. The first rows each continue the one in a slot, and the rest are prompts."""

    states: Sequence[torch.Tensor | None]
    decode_slots: torch.Tensor | None
    prompts: Sequence[Span]


class RecurrentLayer(StatefulLayer[StateSpec]):
    """A subclass says how a state starts and how a token advances it. This class does the batching."""

    spec_type = StateSpec
    # What takes the place of `decode` and `prefill` on a GPU. The arguments must then be tensors or `None`.
    kernels: ClassVar[RecurrentKernels | None] = None

    @abstractmethod
    def initial_state(self, *args: Any) -> torch.Tensor:
        """The state of one sequence before its first token."""

    @abstractmethod
    def decode(self, states: torch.Tensor, *args: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Advances each of a stack of `states` by one row, and gives the result's rows and the new states.

        A CUDA graph captures it, so it must not read a tensor's values on the host.
        """

    def prefill(self, state: torch.Tensor | None, *args: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Advances one sequence by every row, and gives the result's rows and the new state.

        `state` is `None` at the start of the sequence. Override this to take many tokens at once.
        """
        states = (self.initial_state(*args) if state is None else state)[None]
        rows = []
        for row in range(len(args[0])):
            out, states = self.decode(states, *self._rows(args, row, 1))
            rows.append(out)
        return torch.cat(rows), states[0]

    def run(self, sequences: Sequences, *args: Any) -> torch.Tensor:
        """The cut's result for a whole step. The last of `args` is the cut's number."""
        *inputs, number = args
        states, slots = sequences.states[number], sequences.decode_slots
        parts = []
        if states is not None and slots is not None and len(slots):
            out, after = self.decode(states.index_select(0, slots), *self._rows(inputs, 0, len(slots)))
            states.index_copy_(0, slots, after)
            parts.append(out)
        for span in sequences.prompts:
            before = states[span.slot] if states is not None and span.cached else None
            out, after = self.prefill(before, *self._rows(inputs, span.row, span.length))
            if states is not None:
                states[span.slot] = after
            parts.append(out)
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).contiguous()

    def spec(self, surveyed: StateSpec | None, *args: Any) -> StateSpec:
        state = self.initial_state(*args)
        self._check_states(state, args)
        self._check_results(state, args)
        return StateSpec(tuple(state.shape), dtype_name(state.dtype), self._operands(args))

    def footprint(self, spec: StateSpec) -> Footprint:
        return Footprint(per_sequence=Kept(spec.shape, spec.dtype))

    def sites(self, specs: Sequence[StateSpec]) -> list[RecurrentSite]:
        """What kernels are compiled for, for each cut. There is nothing unless kernels serve every cut."""
        if self.kernels is None or not all(spec.operands and math.prod(spec.shape) for spec in specs):
            return []
        layer, module = f"{type(self).__module__}:{type(self).__qualname__}", self.kernels.module
        return [RecurrentSite(layer, module, spec.operands, spec.shape, spec.dtype) for spec in specs]

    def gpu_kernels(self, specs: Sequence[StateSpec]) -> list[TritonKernel]:
        return [site.kernel(role) for site in dict.fromkeys(self.sites(specs)) for role in ROLES]

    def backend(self, specs: Sequence[StateSpec], options: BackendOptions) -> Backend:
        if options.kernels.has(self.gpu_kernels(specs)):
            triton = TritonRecurrence(self.sites(specs), options.kernels.launch)
            return Backend(triton, triton.decode, triton.prefill)
        return Backend(self._bind, self._bind_decode)

    def _bind(self, layout: Layout) -> RunCut:
        assert layout.store is not None
        prompts = layout.spans[layout.decodes :]
        return partial(self.run, Sequences(layout.store.states, layout.decode_slots, prompts))

    def _bind_decode(self, store: LayerStore, slots: torch.Tensor, positions: torch.Tensor) -> RunCut:
        return partial(self.run, Sequences(store.states, slots, ()))

    def _rows(self, args: Sequence[Any], first: int, count: int) -> list[Any]:
        per_token = [tensor[first : first + count] for tensor in args[: self.token_inputs]]
        return [*per_token, *args[self.token_inputs :]]

    def _operands(self, args: Sequence[Any]) -> Operands:
        def describe(place: int, tensor: torch.Tensor) -> tuple[tuple[int | str, ...], str]:
            shape = (ROWS, *tensor.shape[1:]) if place < self.token_inputs else tuple(tensor.shape)
            return shape, dtype_name(tensor.dtype)

        if self.kernels is None:
            return ()
        return tuple(None if each is None else describe(place, each) for place, each in enumerate(args))

    def _check_states(self, state: torch.Tensor, args: Sequence[Any]) -> None:
        states = torch.stack([state] * len(args[0]))
        _, after = self.decode(states, *args)
        if (after.dtype, after.shape) != (states.dtype, states.shape):
            raise BuildError(
                f"{type(self).__name__}.decode turns states of {dtype_name(state.dtype)}{list(states.shape)} "
                f"into {dtype_name(after.dtype)}{list(after.shape)}",
                "return the rows and then the states, each state with the shape and dtype of initial_state",
            )

    def _check_results(self, state: torch.Tensor, args: Sequence[Any]) -> None:
        """Tries both methods once, because compiled code would misread a result of another shape or dtype."""
        rows, wanted = len(args[0]), self.result(*args)
        states = [torch.stack([state] * rows)]
        trials = {
            "decode": Sequences(states, torch.arange(rows), ()),
            "prefill": Sequences(states, None, [Span(0, rows, 0, 0, np.arange(0))]),
        }
        for method, sequences in trials.items():
            out = self.run(sequences, *args, 0)
            if (out.dtype, out.shape) != (wanted.dtype, wanted.shape):
                raise BuildError(
                    f"{type(self).__name__}.{method} gives {dtype_name(out.dtype)}{list(out.shape)} for "
                    f"{rows} tokens, not {dtype_name(wanted.dtype)}{list(wanted.shape)}",
                    "return the shape and dtype of its first argument, or override its result method",
                )
