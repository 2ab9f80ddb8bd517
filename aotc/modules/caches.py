"""Knows transformers' KV caches by their classes, without importing transformers."""

import sys

import torch

SINGLE, PAIR = "a KV cache", "an encoder-decoder's KV cache"
HALVES = ("self_attention_cache", "cross_attention_cache")


def is_cache(value: object) -> bool:
    """Whether this is a transformers `Cache`, of any subclass."""
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def cache_kind(cache: object) -> str:
    """All that compiled code knows of a cache: whether it is one, or a `PAIR` with these `HALVES`."""
    return PAIR if isinstance(cache, sys.modules["transformers.cache_utils"].EncoderDecoderCache) else SINGLE


def cache_tensors(cache: object) -> list[torch.Tensor]:
    """The tensors that a cache holds, layer by layer."""
    if hasattr(cache, HALVES[0]):
        return [tensor for half in HALVES for tensor in cache_tensors(getattr(cache, half))]
    held = [value for layer in getattr(cache, "layers", ()) for _, value in sorted(vars(layer).items())]
    items = [item for value in held for item in (value.values() if isinstance(value, dict) else [value])]
    return [item for item in items if isinstance(item, torch.Tensor)]
