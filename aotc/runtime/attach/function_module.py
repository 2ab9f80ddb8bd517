"""Makes any function the forward of a module, whose children are the modules that it names or is given."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch

from aotc.modules.holders import Holder, root_of
from aotc.modules.values import code_digest

# The arguments that are objects and not data, by position or keyword. A call has `None` in their places.
Given: TypeAlias = dict[int | str, object]


class FunctionModule(torch.nn.Module):
    """Its children are not its own, so its compiled parts serve them only while it runs."""

    def __init__(self, function: Callable[..., Any], given: Given) -> None:
        super().__init__()
        self.training = False
        self.aotc_function, self.aotc_given = function, given
        # A bundle has the dtype of its first weight. With this one, calls in every dtype share a bundle.
        self.register_buffer("aotc_dtype", torch.empty(0, dtype=torch.float32, device="cpu"))
        self.gather()

    def gather(self) -> bool:
        """Takes the modules that the function has now as its children. Returns whether they are others."""
        function, before = self.aotc_function, list(self.modules())
        names: dict[int | str, str] = dict(enumerate(signature_of(function).parameters))
        given = {names.get(place, str(place)): value for place, value in self.aotc_given.items()}
        held = root_of(variables_of(function)() | given)
        children = dict(held.named_children()) if held else {}
        for name, _ in list(self.named_children()):
            if name not in children:
                delattr(self, name)
        for name, child in children.items():
            self.add_module(name, child)
        return _real(before) != _real(self.modules())


def _real(modules: Iterable[torch.nn.Module]) -> list[int]:
    return [id(module) for module in modules if not isinstance(module, Holder)]


def function_module(function: Callable[..., Any], given: Given) -> FunctionModule:
    """An instance of a class of the function's own, since a bundle knows its model by its class."""

    def forward(self: FunctionModule, /, *args: Any, **kwargs: Any) -> Any:
        objects = self.aotc_given
        return self.aotc_function(
            *[objects.get(place, value) for place, value in enumerate(args)],
            **{name: objects.get(name, value) for name, value in kwargs.items()},
        )

    receiver = inspect.Parameter("aotc_self", inspect.Parameter.POSITIONAL_ONLY)
    signature = inspect.Signature([receiver, *signature_of(function).parameters.values()])
    vars(forward).update(__signature__=signature, __wrapped__=function)
    written = _written(function)
    name = getattr(written, "__qualname__", type(written).__qualname__)
    # Lambdas share a name, and no fact would notice an edit to a function that stays in Python.
    name += f"@{code_digest(written.__code__)[:6]}" if inspect.isfunction(written) else ""
    members = {"forward": forward, "__module__": getattr(written, "__module__", None) or __name__}
    return type(name, (FunctionModule,), members)(function, given)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """The function's signature. One that is written in C may have none, and is taken to accept anything."""
    try:
        return inspect.signature(function)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)


def variables_of(function: Callable[..., Any]) -> Callable[[], dict[str, object]]:
    """What reads the function's closure, the globals that it names, and any arguments that it comes with."""
    written, fixed = _written(function), dict[str, object]()
    if isinstance(function, functools.partial):
        fixed = {f"argument_{place}": value for place, value in enumerate(function.args)} | function.keywords
    if not inspect.isfunction(written):
        return lambda: fixed
    fixed = {name: each.default for name, each in signature_of(written).parameters.items()} | fixed
    names, table = list(dict.fromkeys(_global_names(written.__code__))), written.__globals__
    cells = list(zip(written.__code__.co_freevars, written.__closure__ or (), strict=True))

    def read() -> dict[str, object]:
        found = fixed | {name: table.get(name) for name in names}
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # An empty cell.
                found[name] = cell.cell_contents
        return found

    return read


def _written(function: Any) -> Any:
    """The function under its decorators."""
    function = inspect.unwrap(function)
    return _written(function.func) if isinstance(function, functools.partial) else function


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
