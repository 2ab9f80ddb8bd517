"""Says what is compiled of a model that generates: its layers, around their KV cache and attention."""

import sys
from collections.abc import Callable

import torch

from aotc.compiler.trace.callbacks.layers import cache_names, trace_layer
from aotc.compiler.trace.calls import Example
from aotc.compiler.trace.errors import TraceError
from aotc.compiler.trace.variants import Variants
from aotc.modules.caches import generating_modules


def check_is_no_stack(root: object, target: object) -> None:
    """Raises if `target` is a transformers model that generates, or a stack of layers in one.

    Such a forward chooses masks and positions by values, by the kind of cache and by many options, and takes
    time to trace for each of its layers.
    """
    model = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if isinstance(target, model) and _is_in_generating(root, target):
        raise TraceError("generate calls it in many ways, so its layers are compiled one by one")


def trace_part(
    root: object, target: object, examples: list[Example], trace: Callable[[list[Example]], Variants]
) -> Variants:
    """What `trace` makes of a part's calls, with stand-ins if it is given a cache or may be."""
    if any(map(cache_names, examples)) or _is_in_generating(root, target):
        return trace_layer(target, examples, trace, is_part=target is not root)
    return trace(examples)


def _is_in_generating(root: object, target: object) -> bool:
    return isinstance(root, torch.nn.Module) and target in generating_modules(root.modules())
