"""Runs the cuts that call back into transformers: a live KV cache's methods, and its attention function."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from aotc.errors import Error
from aotc.ops.dispatch import dtype_name


def call_back(name: str, expected: Sequence[Sequence[Any]], /, *args: Any, **kwargs: Any) -> Sequence[Any]:
    """The results of one callback. `expected` has the dtype and sizes of each that compiled code will read.

    A size of `None` may be any, but is the same in all the results.
    """
    results = _CALLBACKS[name](*args, **kwargs)
    length = None
    for result, (dtype, *sizes) in zip(results, expected, strict=False):
        shape = getattr(result, "shape", ())
        if length is None and None in sizes and len(shape) == len(sizes):
            length = shape[sizes.index(None)]
        sizes = [length if size is None else size for size in sizes]
        if type(result) is not torch.Tensor or result.dtype != dtype or list(shape) != sizes:
            is_tensor = type(result) is torch.Tensor
            found = f"{dtype_name(result.dtype)}{list(shape)}" if is_tensor else f"a {type(result).__name__}"
            raise Error(
                f"{name} gave a layer {found}, where its code needs {dtype_name(dtype)}{sizes}",
                "pass a cache that belongs to this model and these inputs",
            )
    return results


def _half(cache: Any, half: str | None) -> Any:
    return getattr(cache, half) if half else cache


def _update(cache: Any, half: str | None, /, *args: Any, **kwargs: Any) -> Sequence[Any]:
    return _half(cache, half).update(*args, **kwargs)


def _length(cache: Any, half: str | None, /, *args: Any, **kwargs: Any) -> Sequence[int]:
    # A static cache counts in a tensor.
    return (int(_half(cache, half).get_seq_length(*args, **kwargs)),)


def _mark_updated(cache: Any, _: None, layer: int, flag: bool) -> Sequence[int]:
    cache.is_updated[layer] = flag
    return (0,)


def _attention(*args: Any, **kwargs: Any) -> Sequence[torch.Tensor]:
    attend = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]
    return attend(*args, **kwargs)[:1]


_CALLBACKS: Mapping[str, Callable[..., Sequence[Any]]] = {
    "update": _update,
    "get_seq_length": _length,
    "keys": lambda cache, half, layer: (_half(cache, half).layers[layer].keys,),
    "values": lambda cache, half, layer: (_half(cache, half).layers[layer].values,),
    "bool": lambda cache, half: (int(bool(_half(cache, half))),),
    "is_updated": lambda cache, _, layer: (int(bool(cache.is_updated.get(layer))),),
    "mark_updated": _mark_updated,
    "attention": _attention,
}
