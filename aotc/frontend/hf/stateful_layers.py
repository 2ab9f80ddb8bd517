"""Makes a transformers decoder call the operator of each stateful layer that it has."""

import re
from collections.abc import Callable, Sequence

import torch

from aotc.errors import BuildError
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


def replace_forwards(model: torch.nn.Module) -> None:
    """Gives each module that a layer names that layer's `forward`, and refuses a mixer that none names."""
    forwards = {name: forward for kind in LAYERS for name, forward in find_layer(kind).forwards().items()}
    subclasses: dict[type, type] = {}
    for module in model.modules():
        cls, name = type(module), type(module).__name__
        if name in forwards:
            if cls not in subclasses:
                subclasses[cls] = type(name, (cls,), {"forward": forwards[name]})
            module.__class__ = subclasses[cls]
        elif hasattr(module, "layer_idx") and any(isinstance(c, torch.nn.Conv1d) for c in module.children()):
            # transformers starts the name of each class with that of its model.
            models = sorted({re.split(r"(?<=.)(?=[A-Z])", known)[0].lower() for known in forwards})
            raise BuildError(
                f"{name} is a mixer that aotc has no cut for; it has those of {' and '.join(models)}"
            )


def survey_layers(run: Callable[[], None], context_length: int) -> dict[str, Sequence[object]]:
    """What each layer that makes a survey learns from `run`, a forward pass without weights, by kind."""
    surveys = {kind: find_layer(kind).survey(run, context_length) for kind in LAYERS}
    return {kind: specs for kind, specs in surveys.items() if specs is not None}
