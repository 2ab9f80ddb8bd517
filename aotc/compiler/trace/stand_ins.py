"""What a trace is given in the place of a KV cache, and of the values that a layer only hands on.

Dynamo traces all the code here. Each use of a cache becomes an operator, which a plan runs on the live one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from aotc.modules.caches import HALVES

# What code may do with a stand-in, besides reading an attribute.
TRUTH, NONE_TEST, ITEM = "truth", "comparison with None", "item"


def place_of(module: torch.nn.Module) -> Any:
    """The path of a submodule. The listener answers."""


def note_call(name: str, args: object, kwargs: object) -> Any:
    """The number of a callback with these arguments, as `_written` gives them. The listener answers."""


def note_shared(tensors: Sequence[torch.Tensor]) -> None:
    """Tells the listener of tensors that a cache may keep."""


def stored_type(name: str, found: object = None) -> Any:
    """The heads, width and dtype that the listener was last told of for a cache's keys or values."""


class StandIn:
    """Code may do with one only what its class `offers`, and hand it on."""

    offers: ClassVar[tuple[str, ...]] = ()


@dataclass
class Held(StandIn):
    """Stands for whatever the argument `name` is."""

    name: str


@dataclass
class HeldIndex(Held):
    """Stands for the attribute with a layer's number, so that one trace serves all the layers."""


def held_index(path: str) -> HeldIndex:
    """What the traced code gets when it reads the attribute at `path`."""
    return HeldIndex(path)


@dataclass
class HeldCache(Held):
    """Stands for a cache, or for a `half` of one. `rows` is a tensor with a row for each sequence."""

    offers: ClassVar[tuple[str, ...]] = ("update", "get_seq_length", "layers", TRUTH, NONE_TEST)
    half: str | None
    rows: torch.Tensor

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        new = [key_states, value_states]
        for name, states in zip(("keys", "values"), new, strict=True):
            if states.dim() == 4:
                stored_type(f"{self.half} {name}", (states.shape[1], states.shape[3], states.dtype))
        keys, values = _tensors("update", (self, self.half, *new, *args), kwargs, new, grows=True)
        note_shared([*new, keys, values])
        return keys, values

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return _number("get_seq_length", (self, self.half, *args), kwargs)

    @property
    def layers(self) -> "_Layers":
        return _Layers(self)

    def __bool__(self) -> bool:
        return _is_set(_number("bool", (self, self.half), {}))


@dataclass
class HeldPair(HeldCache):
    """Stands for an encoder-decoder's cache."""

    offers: ClassVar[tuple[str, ...]] = (*HALVES, "is_updated", "get_seq_length", TRUTH, NONE_TEST)

    @property
    def self_attention_cache(self) -> HeldCache:
        return HeldCache(self.name, HALVES[0], self.rows)

    @property
    def cross_attention_cache(self) -> HeldCache:
        return HeldCache(self.name, HALVES[1], self.rows)

    @property
    def is_updated(self) -> "_Updated":
        return _Updated(self)


@dataclass
class _Layers(StandIn):
    offers: ClassVar[tuple[str, ...]] = (ITEM,)
    cache: HeldCache

    def __getitem__(self, index: object) -> "_Layer":
        return _Layer(self.cache, index)


@dataclass
class _Layer(StandIn):
    offers: ClassVar[tuple[str, ...]] = ("keys", "values")
    cache: HeldCache
    index: object

    @property
    def keys(self) -> torch.Tensor:
        return self._stored("keys")

    @property
    def values(self) -> torch.Tensor:
        return self._stored("values")

    def _stored(self, name: str) -> torch.Tensor:
        cache = self.cache
        heads, width, dtype = stored_type(f"{cache.half} {name}")
        like = cache.rows.new_empty((cache.rows.shape[0], heads, 1, width), dtype=dtype)
        found = _tensors(name, (cache, cache.half, self.index), {}, [like], grows=True)
        note_shared(found)
        return found[0]


@dataclass
class _Updated(StandIn):
    offers: ClassVar[tuple[str, ...]] = ("get", ITEM)
    cache: HeldPair

    def get(self, index: object) -> "_Flag":
        return _Flag(_number("is_updated", (self.cache, None, index), {}))

    def __setitem__(self, index: object, flag: bool) -> None:
        _number("mark_updated", (self.cache, None, index, flag), {})


@dataclass
class _Flag(StandIn):
    """A flag that was read from a cache. The trace branches only where the code tests it."""

    offers: ClassVar[tuple[str, ...]] = (TRUTH,)
    number: int

    def __bool__(self) -> bool:
        return _is_set(self.number)


def _is_set(flag: int) -> bool:
    # The side on which a condition holds is traced first. A cache must be filled before its shape is known.
    if flag == 0:  # noqa: SIM103  # Only a branch makes a constant of it.
        return False
    return True


def attention(
    module: torch.nn.Module, query: torch.Tensor, key: Any, value: torch.Tensor, *args: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """Stands in for transformers' function around `scaled_dot_product_attention`."""
    rows, heads, length, _ = query.shape
    like = query.new_empty((rows, length, heads, value.shape[-1]))
    return _tensors("attention", (module, query, key, value, *args), kwargs, [like], grows=False)[0], None


def insist_on_shape(shape: Sequence[int], expected: Sequence[int]) -> None:
    """Tells a trace what the code is about to check. It may learn that a cache is as long as a mask."""
    for size, other in zip(shape, expected, strict=False):
        torch._check(size == other)


def _tensors(name: str, args: object, kwargs: object, like: list[torch.Tensor], grows: bool) -> Any:
    given: list[torch.Tensor] = []
    number = note_call(name, _written(args, given), _written(kwargs, given))
    return torch.ops.aotc.tensors_called_back(given, number, like, grows)


def _number(name: str, args: object, kwargs: object) -> Any:
    given: list[torch.Tensor] = []
    number = note_call(name, _written(args, given), _written(kwargs, given))
    return torch.ops.aotc.number_called_back(given, number)


def _written(value: Any, given: list[torch.Tensor]) -> tuple[object, ...]:
    """`value` as nested tuples of constants. Each tensor is added to `given`, and is its place there."""
    if isinstance(value, torch.Tensor):
        given.append(value)
        return "tensor", len(given) - 1
    if isinstance(value, Held):
        return "member" if isinstance(value, HeldIndex) else "argument", value.name
    if isinstance(value, torch.nn.Module):
        return "member", place_of(value)
    if type(value) is dict:
        return "dict", tuple([_written(item, given) for item in value.values()]), tuple(value.keys())
    if type(value) in (tuple, list):
        return "tuple" if type(value) is tuple else "list", tuple([_written(i, given) for i in value]), ()
    return "constant", value
