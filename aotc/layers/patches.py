"""Replaces the functions through which transformers' mixers call their kernels."""

import sys
from collections.abc import Iterable

from torch import Tensor

from aotc.compat.patches import Patch, value
from aotc.layers.table import LAYERS, find_layer


def _unmasked(hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
    return hidden_states


def mixer_patches(cls: type) -> list[Patch]:
    """What makes a module of this class call the layers' operators. It is empty if its file has no mixer.

    Each of transformers' modelling files has its own copy of the functions. Remote code is left alone, since
    a function of the same name may do something else there.
    """
    functions = {name: new for kind in LAYERS for name, new in find_layer(kind).functions().items()}
    patches = [
        Patch(target, "the core of a mixer is a cut", value(new))
        for name, new in functions.items()
        for target in _copies(cls, name)
    ]
    unmasked = [
        Patch(target, "a flat batch has no padding, and one token would get no mask", value(_unmasked))
        for target in _copies(cls, "apply_mask_to_padding_states")
    ]
    return patches and patches + unmasked


def _copies(cls: type, name: str) -> Iterable[str]:
    files = {base.__module__ for base in cls.__mro__ if base.__module__.startswith("transformers.models.")}
    return [f"{file}:{name}" for file in sorted(files) if hasattr(sys.modules[file], name)]
