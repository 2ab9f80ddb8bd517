"""`compile`: what stands where `torch.compile` stood."""

import inspect
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from aotc.api.attach_settings import AttachSettings, is_disabled, policy_of
from aotc.errors import UsageError
from aotc.recipes.options import nearest

T = TypeVar("T")
# The level that each asks for. The default level has CUDA graphs, and a bundle of any level will do for it.
_MODES = {"default": None, "reduce-overhead": 2, "max-autotune": 3}
_BACKENDS = {"inductor": None, "eager": 0, "aot_eager": 0}
_INDUCTOR_OPTIONS = {"triton.cudagraphs=False": 1, "triton.cudagraphs=True": 2, "max_autotune=True": 3}


@overload
def compile(model: None = None, **options: Any) -> Callable[[T], T]: ...
@overload
def compile(model: T, **options: Any) -> T: ...
def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | Mapping[str, int | Sequence[int]] | None = None,
    backend: object = "inductor",
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    disable: bool = False,
    on_miss: str | None = None,
    **own: Any,
) -> Any:
    """Makes `model` run the compiled code that the cache has for it, and build what the cache lacks.

    `model` is a module, an object that holds modules, a function, a method or a class. A module or an object
    is changed in place, and returned. With no `model`, this returns a decorator.

    The first six options are torch.compile's. The rest are those of `attach`, and `jobs`. The cache is not
    read until the first call. With AOTC_ON_MISS=error nothing is built, whatever `on_miss` says.
    """
    for name, flag in (("fullgraph", fullgraph), ("disable", disable)):
        if not isinstance(flag, bool):
            raise UsageError(f"{name} cannot be {flag!r:.80}", "give True or False")
    if not isinstance(dynamic, bool | Mapping | None):
        raise UsageError(f"dynamic cannot be {dynamic!r:.80}", 'give True, False or, say, {"x": [0, 1]}')
    own = _with_torchs(own, backend, mode, options)

    # A decorator runs at import, which may be before the program has set its environment.
    def settings() -> AttachSettings:
        is_strict = os.environ.get("AOTC_ON_MISS", "").strip().lower() == "error"
        policy = policy_of(on_miss, "error" if own.get("key") or own.get("digest") else "build")
        return AttachSettings.of("error" if is_strict else policy, own, fullgraph=fullgraph, dynamic=dynamic)

    def decorate(model: Any) -> Any:
        return model if disable or is_disabled() else _compile(model, settings)

    settings()  # Raises now for a bad option.
    return decorate if model is None else decorate(model)


def _compile(model: Any, settings: Callable[[], AttachSettings]) -> Any:
    import torch

    from aotc.api.on_demand import attach_on_demand
    from aotc.modules.holders import places_in, root_of
    from aotc.runtime.attach.functions import compiled_function
    from aotc.runtime.attach.stand_in import StandIn
    from aotc.runtime.stats import Stats

    def start(thing: object, stats: Stats | None = None) -> None:
        attach_on_demand(settings(), thing, stats)

    if inspect.iscoroutinefunction(model) or inspect.isasyncgenfunction(model):
        raise UsageError(
            "an async function cannot be compiled", "compile the module or function that it calls"
        )
    if isinstance(model, type):
        name = "forward" if issubclass(model, torch.nn.Module) else "__call__"
        method = next((vars(base)[name] for base in model.__mro__ if name in vars(base)), None)
        if not inspect.isfunction(method) or method is torch.nn.Module.forward:
            raise UsageError(f"the class {model.__name__} has no {name} to compile", "decorate its methods")
        setattr(model, name, compiled_function(method, start))
        return model
    owner = model.owner if isinstance(model, StandIn) else getattr(model, "__self__", None)
    if isinstance(owner, torch.nn.Module) and model == owner.forward:
        start(owner)
        return owner.forward
    if isinstance(model, types.MethodType):
        return types.MethodType(compiled_function(model.__func__, start), owner)
    if not inspect.isroutine(model) and (root := root_of(model)) is not None:
        if not places_in(root):
            raise UsageError(
                f"this {type(model).__name__} has no forward that is written in Python",
                "pass the module as it was before torch.jit, or one that has a forward",
            )
        start(model)
        return model
    if not callable(model):
        raise UsageError(
            f"{model!r:.80} is not a module or a function, and holds no module",
            "for a Hugging Face model's name, use aotc.build and aotc.load",
        )
    return compiled_function(model, start)


def _with_torchs(
    own: dict[str, Any], backend: object, mode: object, options: Mapping[str, object] | None
) -> dict[str, Any]:
    """aotc's options, with those that torch.compile's arguments stand for."""
    if not isinstance(options, Mapping | None):
        raise UsageError(f"options cannot be {options!r:.80}", "give a dict")
    if mode == "max-autotune-no-cudagraphs":
        raise UsageError("aotc tunes only at level 3, which has CUDA graphs", 'give mode="max-autotune"')
    inductor = {f"{name}={value!r:.80}" for name, value in (options or {}).items()}
    if unknown := sorted(inductor - _INDUCTOR_OPTIONS.keys()):
        raise UsageError(
            f"aotc sets Inductor's options itself, so it cannot take {unknown[0]}",
            f"leave it out; options takes only {', '.join(_INDUCTOR_OPTIONS)}",
        )
    if "max_autotune=True" in inductor:
        inductor.discard("triton.cudagraphs=True")
    levels = {
        f"backend={backend!r}": _choice("backend", backend, _BACKENDS),
        f"mode={mode!r}": _choice("mode", "default" if mode is None else mode, _MODES),
        **{name: _INDUCTOR_OPTIONS[name] for name in sorted(inductor)},
        f"level={own.get('level')!r}": own.get("level"),
    }
    asked = {name: level for name, level in levels.items() if level is not None}
    if len(set(map(str, asked.values()))) > 1:
        raise UsageError(f"{' and '.join(asked)} ask for different levels", "give only one of them")
    return own | {"level": next(iter(asked.values()), None)}


def _choice(name: str, value: object, levels: Mapping[str, int | None]) -> int | None:
    if not isinstance(value, str) or value not in levels:
        raise UsageError(f"{name} cannot be {value!r:.80}", nearest(str(value), tuple(levels)))
    return levels[value]
