"""A live module or function as the subject of a build or a lookup: what it is, and how a bundle differs."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from aotc.cache.lookup import Difference
from aotc.cache.manifest import Identity
from aotc.errors import UsageError
from aotc.ir.text_digest import text_digest
from aotc.modules.calls import Call, leaves
from aotc.modules.containers import map_tensors, open_container
from aotc.modules.facts import changed_facts
from aotc.modules.holders import Holder, root_of
from aotc.modules.layouts import memory_order
from aotc.modules.marks import COMPILABLE, EAGER, class_mark, marked_functions
from aotc.modules.paths import member
from aotc.modules.signature import Signature, forward_of
from aotc.modules.watch import ABSENT, Watch
from aotc.ops.dispatch import dtype_name


@dataclass(frozen=True)
class Subject:
    """`root` is a module, a `Holder` of modules, or a function as it was written.

    Its `calls` are the user's examples, unless they were `recorded`. `methods` then has the work that each
    method of its modules did outside any forward.
    """

    root: Any
    name: str
    calls: list[Call] = field(default_factory=list)
    dynamic: dict[str, list[int]] = field(default_factory=dict)
    recorded: bool = False
    methods: dict[str, int] = field(default_factory=dict)

    def target(self, call: Call) -> Any:
        """The module or function that gets this call."""
        return member(self.root, call.place, Watch())

    def arguments(self, call: Call) -> dict[str, Any]:
        """Every argument of a call, by name."""
        return Signature.of(forward_of(self.target(call))).bind(call.args, call.kwargs)

    @cached_property
    def called(self) -> list[Any]:
        """What its calls go to. With no calls, that is taken to be all of it."""
        return list(dict.fromkeys(map(self.target, self.calls))) or [self.root]

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        """The parameters and buffers of what is called, then the tensors in its calls."""
        found = [tensor for target in self.called for tensor in _weights(target)]
        map_tensors([(call.args, call.kwargs) for call in self.calls], found.append)
        return found

    @property
    def device(self) -> torch.device:
        """The GPU that any of those tensors is on, else the CPU."""
        return next((tensor.device for tensor in self.tensors if tensor.is_cuda), torch.device("cpu"))

    @property
    def known_device(self) -> torch.device | None:
        """`device`, or `None` if it has no tensor to say where it will run, or holds modules on several."""
        if isinstance(self.root, Holder) and len({each.device for each in self.root.parameters()}) > 1:
            return None
        return self.device if self.tensors else None

    @property
    def dtype(self) -> str:
        """The dtype of its first floating-point tensor, whichever of its modules are called."""
        tensors = (*_weights(self.root), *self.tensors)
        return next((dtype_name(t.dtype) for t in tensors if t.is_floating_point()), "float32")

    @property
    def modules(self) -> dict[str, torch.nn.Module]:
        """Its modules, by their paths."""
        return dict(self.root.named_modules()) if isinstance(self.root, torch.nn.Module) else {}

    def identity(self) -> Identity:
        """What is known of it before a trace."""
        return Identity("module", self.name, {"class": kind_of(self.root)}, {}, {})

    def _kind(self) -> dict[str, Any]:
        # Facts about functions are of their bytecode, which differs between versions of Python.
        return {
            "class": kind_of(self.root),
            "python": "{}.{}".format(*sys.version_info),
            "default_dtype": dtype_name(torch.get_default_dtype()),
        }

    def description(self) -> dict[str, Any]:
        """What a build of it is asked for."""
        marks = {path: mark for path, module in self.modules.items() if (mark := class_mark(type(module)))}
        given = [] if self.recorded else map(self.arguments, self.calls)
        outlines = [{name: _outline(value) for name, value in arguments.items()} for arguments in given]
        return {
            **self._kind(),
            "asked": {
                "calls": sorted({call.digest for call in self.calls}) if self.recorded else outlines,
                "dynamic": {} if self.recorded else self.dynamic,
                "marks": marks,
                "functions": {
                    m: sorted({f.__qualname__ for f in marked_functions(m)}) for m in (COMPILABLE, EAGER)
                },
            },
        }

    def training(self) -> str | None:
        """The path of a module that is in training mode, in what is called."""
        used = {m for target in self.called if isinstance(target, torch.nn.Module) for m in target.modules()}
        return next((path for path, m in self.modules.items() if m.training and m in used), None)

    def differences(self, built: Identity, building: bool) -> Iterator[Difference]:
        """How it differs from what a bundle was traced from, and for a build, in what was asked for."""
        now = self.description() if building else self._kind()
        if building and self.recorded:
            # A bundle that was made for these calls and for others is as good.
            asked = built.given.get("asked", {})
            if all(call in asked.get("calls", ()) for call in now["asked"]["calls"]):
                now["asked"] |= {name: asked.get(name) for name in ("calls", "dynamic")}
        found = [
            Difference(name, built.given.get(name), now[name])
            for name in now
            if built.given.get(name) != now[name]
        ]
        yield from found
        for part in [] if found else built.parts.values():
            for place in part.at:
                target = find_place(self.root, place, Watch())
                if target is ABSENT:
                    yield Difference(place, "present", "not set")
                else:
                    yield from changed_facts(target, place, part.facts, Watch())


def _weights(target: object) -> list[torch.Tensor]:
    return [*target.parameters(), *target.buffers()] if isinstance(target, torch.nn.Module) else []


def kind_of(root: object) -> str:
    """The name of a module's class, or of a function."""
    return root.__qualname__ if inspect.isfunction(root) else type(root).__qualname__


def find_place(root: object, place: str, watch: Watch) -> Any:
    """The submodule at a path, or the marked function that `module:name` names, or `ABSENT`."""
    if ":" not in place:
        return member(root, place, watch)
    module, _, name = place.partition(":")
    named = [function for function in marked_functions(COMPILABLE) if function.__qualname__ == name]
    # A script's functions are in `__main__` when it runs, and in its own module when it is imported.
    return ([function for function in named if function.__module__ == module] or named or [ABSENT])[-1]


def checked_root(model: object) -> Any:
    """The root of what a caller passed as a model."""
    if (root := root_of(model)) is None:
        raise UsageError(
            f"{model!r:.80} is not a torch.nn.Module or a marked function, and holds no module",
            "pass a module instance or an object that holds one, or put @aotc.compilable on the function",
        )
    return root


def make_subject(model: object, examples: object = None, dynamic: object = None, name: str = "") -> Subject:
    """Checks what a caller passed as a model, its example inputs and its dynamic dimensions."""
    root = checked_root(model)
    if examples is not None and isinstance(root, Holder):
        raise UsageError(
            f"a {kind_of(root)} is not a torch.nn.Module, so it has no forward to give example inputs to",
            "call it inside `with aotc.record(thing):`",
        )
    if isinstance(examples, list) and not examples:
        raise UsageError("example_inputs is an empty list, so there is no call to build", _CALLS)
    listed = [] if examples is None else examples if isinstance(examples, list) else [examples]
    if listed and isinstance(examples, list) and any(isinstance(item, torch.Tensor) for item in listed):
        listed = [tuple(listed)]
    subject = Subject(root, name or kind_of(root), [_call(each) for each in listed], _dynamic(dynamic or {}))
    if not isinstance(root, Holder) and any(map(torch.nn.parameter.is_lazy, subject.tensors)):
        raise UsageError(f"{subject.name} has parameters that are not yet initialised", "call it once first")
    for call in subject.calls:
        try:
            inspect.signature(forward_of(root)).bind(*call.args, **call.kwargs)
        except TypeError as error:
            raise UsageError(f"{subject.name} cannot take its example inputs: {error}", _CALLS) from error
    return _checked_dynamic(subject)


def recorded_subject(root: Any, calls: list[Call], dynamic: object, methods: dict[str, int]) -> Subject:
    """The subject of a build from calls that were recorded."""
    listed = _dynamic(dynamic or {})
    calls = [replace(call, digest=text_digest(f"{call.digest} {sorted(listed.items())}")) for call in calls]
    return _checked_dynamic(Subject(root, kind_of(root), calls, listed, True, methods))


def _checked_dynamic(subject: Subject) -> Subject:
    known = {
        spelling
        for call in (subject.calls if subject.dynamic else ())
        for name, value in subject.arguments(call).items()
        for path, leaf in leaves(value, name)
        for spelling in (path, name)
        if isinstance(leaf, torch.Tensor)
    }
    for path in subject.dynamic:
        if path not in known:
            raise UsageError(
                f"dynamic names {path}, which is no argument that holds a tensor",
                f"choose from {', '.join(sorted(known))}" if known else "leave it out",
            )
    return subject


_CALLS = "example_inputs is a tuple of arguments, a dict of keyword arguments, or a list of such calls"


def _call(example: object) -> Call:
    if isinstance(example, Mapping):
        return Call((), dict(example))
    if not isinstance(example, tuple | list | torch.Tensor):
        raise UsageError(f"an example call cannot be a {type(example).__name__}", _CALLS)
    return Call((example,) if isinstance(example, torch.Tensor) else tuple(example), {})


def _dynamic(given: Any) -> dict[str, list[int]]:
    try:
        return {str(name): sorted(map(int, [d] if isinstance(d, int) else d)) for name, d in given.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"dynamic cannot be {given!r:.80}", 'give it as {"x": [0, 1]}') from error


def _outline(value: object) -> Any:
    if isinstance(value, torch.Tensor):
        is_dense = value.layout == torch.strided and not value.is_nested
        order = memory_order(value.shape, value.stride()) if is_dense else ()
        return f"{dtype_name(value.dtype)}{list(value.shape)}" + (f" in order {list(order)}" if order else "")
    if opened := open_container(value):
        kind, keys, items = opened
        names = [text_digest(k) if isinstance(k, str) else str(k) for k in keys or range(len(items))]
        return {kind.rpartition(":")[2]: dict(zip(names, map(_outline, items), strict=True))}
    if isinstance(value, str):
        return text_digest(value)
    is_constant = value is None or isinstance(value, bool | int | float | complex | torch.dtype)
    return repr(value) if is_constant else type(value).__qualname__
