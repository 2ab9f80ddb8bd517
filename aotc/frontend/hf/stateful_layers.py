"""Makes a transformers decoder call the operator of each stateful layer that it has."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from aotc.compat.patches import patched
from aotc.errors import BuildError
from aotc.layers.patches import mixer_patches
from aotc.layers.table import LAYERS, find_layer
from aotc.ops.library import define


def layer_options() -> dict[str, str]:
    """Defines each layer's operator, and gives the options of a model's constructor that put them to use."""
    options: dict[str, str] = {}
    for kind in LAYERS:
        layer = find_layer(kind)
        define(f"{kind}({layer.arguments}) -> Tensor", layer.result)
        options |= layer.register_functions()
    return options


@contextlib.contextmanager
def cutting_mixers(model: torch.nn.Module) -> Iterator[bool]:
    """Makes the mixers of `model` call their operators while the block runs, and says whether it has any.

    A mixer that no layer serves raises if it is called.
    """
    served = _replace_forwards(model)
    patches = {cls: mixer_patches(cls) for cls in dict.fromkeys(map(type, model.modules()))}
    served |= {cls for cls, found in patches.items() if found}
    with contextlib.ExitStack() as undo:
        undo.enter_context(
            patched({each.target: each for found in patches.values() for each in found}.values())
        )
        for module in model.modules():
            convolves = any(isinstance(child, torch.nn.Conv1d) for child in module.children())
            if convolves and hasattr(module, "layer_idx") and type(module) not in served:
                undo.enter_context(module.register_forward_pre_hook(_refuse))
        yield bool(served)


def survey_layers(
    run: Callable[[], None], context_length: int, has_mixers: bool
) -> dict[str, Sequence[object]]:
    """What each layer that makes a survey learns from `run`, a forward pass without weights, by kind."""
    surveys = {kind: find_layer(kind).survey(run, context_length) for kind in LAYERS}
    if not has_mixers and not any(surveys.values()):
        raise BuildError("its attention does not go through transformers' attention interface")
    return {kind: specs for kind, specs in surveys.items() if specs is not None}


def _replace_forwards(model: torch.nn.Module) -> set[type]:
    """Gives each module that a layer names a subclass with that layer's `forward`. Returns the subclasses."""
    forwards = {name: forward for kind in LAYERS for name, forward in find_layer(kind).forwards().items()}
    subclasses: dict[type, type] = {}
    for module in model.modules():
        cls, name = type(module), type(module).__name__
        if name in forwards:
            if cls not in subclasses:
                subclasses[cls] = type(name, (cls,), {"forward": forwards[name]})
            module.__class__ = subclasses[cls]
    return set(subclasses.values())


def _refuse(module: torch.nn.Module, args: object) -> None:
    raise BuildError(f"{type(module).__name__} is a mixer that aotc has no cut for")
