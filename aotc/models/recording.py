"""Runs a module on its examples, to learn how each of its parts is called, and leaves it as it was."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from aotc.bundle.errors import BuildError
from aotc.bundle.marks import COMPILABLE, STAND_INS, marked_functions
from aotc.compiler.calls import Example, make_example
from aotc.compiler.dynamo import TraceError
from aotc.ops.containers import map_tensors
from aotc.ops.signature import Signature, forward_of

Invocation: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
# For each module or marked function: its calls, or why one cannot be written down.
Recording: TypeAlias = dict[Any, list[Example | TraceError]]


def record(root: Any, calls: Sequence[Invocation]) -> Recording:
    """The calls that each submodule and marked function gets."""
    recording: Recording = defaultdict(list)

    def note(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            _check_modes()
            recording[target].append(make_example(Signature.of(forward_of(target)), args, kwargs))
        except TraceError as error:
            recording[target].append(error)

    def noting(function: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            note(function, args, kwargs)
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        stack.enter_context(_restoring(root))
        for module in _modules(root)[1:]:
            stack.callback(module.register_forward_pre_hook(note, with_kwargs=True).remove)
        stack.callback(STAND_INS.reset, STAND_INS.set({f: noting(f) for f in marked_functions(COMPILABLE)}))
        for args, kwargs in map_tensors(list(calls), lambda tensor: tensor.detach().clone()):
            try:
                with torch.no_grad():
                    root(*args, **kwargs)
            except Exception as error:
                raise BuildError(
                    f"the model fails on its example inputs with {type(error).__name__}: {error}",
                    "check that model(*example_inputs) runs",
                ) from error
    return recording


def _check_modes() -> None:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise TraceError("it is called with autocast on")
    if torch.is_grad_enabled():
        raise TraceError("it is called with gradients on")


def _modules(root: Any) -> list[torch.nn.Module]:
    return list(root.modules()) if isinstance(root, torch.nn.Module) else []


@contextlib.contextmanager
def _restoring(root: Any) -> Iterator[None]:
    """Undoes what a forward does to its modules' attributes and buffers, and to the random generator."""
    tables = [vars(module) for module in _modules(root)]
    containers = [
        *tables,
        *[v for table in tables for v in table.values() if isinstance(v, list | dict | set)],
    ]
    contents = [copy.copy(container) for container in containers]
    tensors = [
        v for table in tables for v in (*table.values(), *table["_buffers"].values()) if torch.is_tensor(v)
    ]
    values = [tensor.detach().clone() for tensor in tensors]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, value in zip(tensors, values, strict=True):
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)
