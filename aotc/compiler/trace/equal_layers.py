"""Finds the layers of a model that compute the same function, each of its own weights.

A layer here is a module in a `ModuleList`. Two are equal if an eager run gives them arguments of the same
form, and they differ in nothing but their weights' values and attributes that their code does not use. The
code then has no way to tell them apart.
"""

import collections
import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from aotc.compat.patches import patched
from aotc.compiler.trace.compat.exporting import AS_IF_TRACING
from aotc.compiler.trace.compat.fake_results import FakeResults
from aotc.compiler.trace.dynamo import quietly
from aotc.compiler.trace.layer_state import Attribute, LayerState, layout_of, state_of, uses, weights_of

# What a layer returns, with each tensor replaced by the place of an argument that has its type and layout.
Result: TypeAlias = int | tuple["Result", ...] | None


@dataclass(frozen=True)
class EqualLayers:
    """The paths of equal layers, in the order in which they run, and what each returns.

    `used` has the attributes that their code uses, of those in which similar layers differ.
    """

    paths: list[str]
    result: Result
    used: dict[Attribute, str]


class _Unlike(Exception):
    """A call has something that cannot be compared with another call's."""


def find_equal_layers(module: nn.Module, example: Sequence[Tensor]) -> list[EqualLayers]:
    """Runs `module(*example)`, and groups its layers. One that is not proven equal to another is left out."""
    names = collections.Counter(id(tensor) for _, tensor in weights_of(module))
    # A trace may call a tensor that has several names by any one of them.
    layers = {
        path: layer
        for path, layer in _layers(module, "")
        if all(names[id(tensor)] == 1 for _, tensor in weights_of(layer))
    }
    sorter = _Sorter({path: state_of(layer) for path, layer in layers.items()})
    if not sorter.differing:
        return []
    with contextlib.ExitStack() as hooks, torch.no_grad(), quietly(), patched(AS_IF_TRACING), FakeResults():
        for path in sorter.differing:
            layer, after = layers[path], partial(sorter.after, path)
            hooks.enter_context(layer.register_forward_pre_hook(sorter.before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after, prepend=True, with_kwargs=True))
        try:
            module(*example)
        except Exception:  # the trace says what is wrong, and where
            return []
    groups = [group for similar in sorter.groups.values() for group in similar]
    return [each for each in groups if len(each.paths) > 1 and {sorter.calls[p] for p in each.paths} == {1}]


def tensors_in(value: object) -> list[Tensor]:
    """The tensors among a layer's arguments or results, in order. Dynamo traces this too."""
    return [each for each in _leaves(value) if isinstance(each, Tensor)]


def integers_in(value: object) -> list[int]:
    """Two of these that are equal in one run may depend on its sizes in other ways, which a trace shows."""
    return [each for each in _leaves(value) if isinstance(each, int) and not isinstance(each, bool)]


def _leaves(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return _leaves([value[key] for key in value])
    return [each for item in value for each in _leaves(item)] if isinstance(value, tuple | list) else [value]


def _layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


class _Sorter:
    """Puts each layer into a group as it runs.

    `differing` has, for each layer that shares its structure, the attributes in which those layers differ.
    """

    def __init__(self, states: Mapping[str, LayerState]) -> None:
        self.differing: dict[str, list[Attribute]] = {}
        self.groups: dict[Hashable, list[EqualLayers]] = collections.defaultdict(list)
        self.calls = collections.Counter[str]()
        self._states = states
        self._given: dict[nn.Module, tuple[Hashable, list[Tensor]]] = {}
        similar = collections.defaultdict(list)
        for path, state in states.items():
            similar[state.structure].append(path)
        for paths in similar.values():
            if len(paths) > 1:
                first = states[paths[0]].scalars
                differing = [at for at in first if any(states[p].scalars[at] != first[at] for p in paths)]
                self.differing |= dict.fromkeys(paths, differing)

    def before(self, layer: nn.Module, args: object, kwargs: object) -> None:
        with contextlib.suppress(_Unlike):
            self._given[layer] = _form((args, kwargs)), tensors_in((args, kwargs))

    def after(self, path: str, layer: nn.Module, args: Any, kwargs: Any, result: object) -> None:
        self.calls[path] += 1
        form, inputs = self._given.pop(layer, (None, []))
        state = self._states[path]
        with contextlib.suppress(_Unlike):
            # A layer may hand a tensor to later ones through a dict that it is given.
            if form != _form((args, kwargs)) or [*map(id, inputs)] != [*map(id, tensors_in((args, kwargs)))]:
                raise _Unlike
            returned = _result(result, inputs)
            similar = self.groups[state.structure, form, _sharing(inputs, tensors_in(result)), returned]
            if group := next((each for each in similar if each.used.items() <= state.scalars.items()), None):
                group.paths.append(path)
            else:
                again = partial(layer.forward, *args, **kwargs)
                used = {at: state.scalars[at] for at in self.differing[path] if uses(layer, at, again)}
                similar.append(EqualLayers([path], returned, used))


def _form(argument: object) -> Hashable:
    if isinstance(argument, Tensor):
        return layout_of(argument)
    if isinstance(argument, Mapping):
        return type(argument), *[(key, _form(item)) for key, item in argument.items()]
    if isinstance(argument, tuple | list):
        return type(argument), *map(_form, argument)
    if argument is None or isinstance(argument, int | str):
        return repr(argument)
    raise _Unlike


def _sharing(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Hashable:
    """Which inputs are one object, and which share memory. Each output must have memory of its own."""
    objects = [*map(id, inputs)]
    memory = [StorageWeakRef(each.untyped_storage()) for each in (*inputs, *outputs)]
    if any(memory.count(each) > 1 for each in memory[len(inputs) :]):
        raise _Unlike
    return tuple(map(objects.index, objects)), tuple(map(memory.index, memory))


def _result(result: object, inputs: Sequence[Tensor]) -> Result:
    if type(result) is tuple:
        return tuple(_result(item, inputs) for item in result)
    if isinstance(result, Tensor) and layout_of(result) in (layouts := [*map(layout_of, inputs)]):
        return layouts.index(layout_of(result))
    if result is None:
        return None
    raise _Unlike
