"""Names the attention backends, and lets users add their own."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from aotc.errors import InputMismatch, UsageError
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.interface import RunCut
from aotc.layers.layout import Layout
from aotc.recipes.options import ATTENTION_BACKENDS

UserAttention: TypeAlias = Callable[..., torch.Tensor]

_registered: dict[str, UserAttention] = {}


def register_attention(name: str, fn: UserAttention) -> None:
    """Makes `fn` the backend that `attention=name` selects.

    It is called as `fn(q, k, v, site, number, layout)` for each layer, with `sinks=` too where the site has
    them, and returns `[tokens, heads, value_dim]`.
    """
    if not isinstance(name, str) or not name or name in ATTENTION_BACKENDS:
        raise UsageError(f"{name!r} cannot name a new attention backend", "choose a name of your own")
    if not callable(fn):
        raise UsageError(
            f"an attention backend must be callable, not {type(fn).__name__}",
            "pass a function of (q, k, v, site, number, layout)",
        )
    _registered[name] = fn


def find_attention(choice: str | UserAttention) -> str | UserAttention:
    """The name of a built-in backend, or the user's function."""
    if callable(choice) or choice in ATTENTION_BACKENDS:
        return choice
    if isinstance(choice, str) and choice in _registered:
        return _registered[choice]
    known = ", ".join([*ATTENTION_BACKENDS, *_registered])
    raise UsageError(
        f"there is no attention backend named {choice!r}",
        f"use one of {known}, or call aotc.register_attention before loading",
    )


def bind_user_attention(fn: UserAttention, sites: Sequence[AttentionSpec], layout: Layout) -> RunCut:
    """The cut that calls `fn` and checks its result, which compiled code would read whatever it is."""

    def attend(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, number: int
    ) -> torch.Tensor:
        site = sites[number]
        out = fn(q, k, v, site, number, layout, **({} if sinks is None else {"sinks": sinks}))
        wanted = (q.dtype, [q.shape[0], site.heads, site.value_dim], q.device)
        came = (out.dtype, list(out.shape), out.device) if isinstance(out, torch.Tensor) else None
        if came != wanted:
            describe = "{} {} on {}".format
            raise InputMismatch(
                f"the attention backend returned {describe(*came) if came else type(out).__name__} "
                f"for site {number}, not {describe(*wanted)}",
                "return [tokens, heads, value_dim] with the dtype and device of q",
            )
        return out.contiguous()

    return attend
