"""Knows transformers' KV caches, and the models that generate with them, without importing transformers."""

import sys
from collections.abc import Iterable

import torch

from aotc.ir.plan import Const

SINGLE, PAIR = "a KV cache", "an encoder-decoder's KV cache"
HALVES = ("self_attention_cache", "cross_attention_cache")
# The patterns of an argument that a layer only hands on, and of such an argument that a call may leave out.
ANY, OPTIONAL = Const("any", "anything"), Const("any", "optional")


def is_cache(value: object) -> bool:
    """Whether this is a transformers `Cache`, of any subclass."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def cache_kind(cache: object) -> str:
    """All that compiled code knows of a cache: whether it is one, or a `PAIR` with these `HALVES`."""
    return PAIR if isinstance(cache, sys.modules["transformers.cache_utils"].EncoderDecoderCache) else SINGLE


def generating_modules(modules: Iterable[object]) -> set[torch.nn.Module]:
    """Each of these that is a transformers model with `generate`, and all the modules in it."""
    models = [each for each in modules if hasattr(each, "generate") and hasattr(each, "generation_config")]
    return {inner for model in models if isinstance(model, torch.nn.Module) for inner in model.modules()}
