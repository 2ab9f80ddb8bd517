"""Puts digests in the place of a call's and a module's strings in a plan, since a plan is shipped."""

import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from aotc.compiler.operators import base_name
from aotc.compiler.trace.errors import TraceError
from aotc.compiler.trace.variants import Variants
from aotc.ir.plan import Arg, Branch, Const, Op, Return, Step, Tree, map_args
from aotc.ir.text_digest import text_digest
from aotc.modules.containers import describe, find_class
from aotc.modules.signature import Signature, forward_of

# A run of letters, or of digits. Three digits may be an index, and more may be data.
_WORD = re.compile(r"[^\W\d_]+|\d{4,}")


def hide_texts(variants: Variants, target: object, module_texts: Mapping[str, str]) -> None:
    """Replaces the strings that the graphs take, return or give to a custom op.

    `module_texts` are the strings that facts read, by digest. A string of the source's words stays.
    """
    defaults = Signature.of(forward_of(target)).defaults
    default_texts = set(_texts(describe(defaults, lambda value, _: value)))
    codes = {code for export in variants.exports for code in export.code}
    source = {*default_texts, *_member_names(target), *[text for code in codes for text in literals(code)]}
    words = {word for text in source for word in _WORD.findall(text)}
    for graph in variants.graphs:
        passed = {text for pattern in graph.arguments.values() for text in _texts(pattern)} - default_texts
        hiding = _Hiding(passed | (set(module_texts.values()) - source), source, words)
        graph.arguments = {name: as_digests(pattern) for name, pattern in graph.arguments.items()}
        graph.steps = list(map(hiding.step, graph.steps))


@dataclass(frozen=True)
class _Hiding:
    """`data` holds the strings of one call and of the module. `words` are those in `source`."""

    data: set[str]
    source: set[str]
    words: set[str]

    def step(self, step: Step) -> Step:
        if isinstance(step, Branch):
            return Branch(
                step.condition, tuple(map(self.step, step.then)), tuple(map(self.step, step.otherwise))
            )
        if isinstance(step, Return):
            return Return(_map_texts(step.value, self._text))
        assert isinstance(step, Op)
        if base_name(step).startswith("_assert"):
            return map_args(step, lambda arg: _map_texts(arg, self._message))
        # torch's own operators take strings that choose what they compute, such as an einsum's equation.
        is_custom = not step.op.startswith(("aten.", "prims."))
        return map_args(step, lambda arg: _map_texts(arg, self._text)) if is_custom else step

    def _text(self, text: str) -> str | Const:
        if text in self.data:
            return Const("text", text_digest(text))
        if text in self.source or self.words.issuperset(_WORD.findall(text)):
            return text
        raise TraceError("it passes on a string that it makes from data, which a bundle may not hold")

    def _message(self, text: str) -> str:
        return "an assert in the forward failed" if any(part and part in text for part in self.data) else text


def as_digests(pattern: Arg) -> Arg:
    """The pattern of an argument or a default, with a digest for each string."""
    return _map_texts(pattern, lambda text: Const("digest", text_digest(text)))


def _map_texts(arg: Arg, change: Callable[[str], Any]) -> Any:
    """`arg` with `change` applied to its strings and its keys, but not to the names of a class's fields."""
    if not isinstance(arg, Tree):
        return change(arg) if isinstance(arg, str) else arg
    cls = find_class(arg)
    has_fields = not (cls and issubclass(cls, dict)) or hasattr(cls, "__dataclass_fields__")
    keys = arg.keys if has_fields else tuple(_map_texts(key, change) for key in arg.keys)
    return replace(arg, items=tuple(_map_texts(item, change) for item in arg.items), keys=keys)


def _texts(arg: Arg) -> list[str]:
    found: list[str] = []
    _map_texts(arg, found.append)
    return found


def literals(constant: object) -> Iterator[str]:
    """The strings and names that are written in a code object."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, types.CodeType):
        yield from literals((constant.co_consts, constant.co_names, constant.co_varnames))
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from literals(item)


def _member_names(target: object) -> Iterable[str]:
    """The names of a module's children and weights, which a plan has anyway."""
    if not isinstance(target, torch.nn.Module):
        return ()
    members = (
        *target.named_modules(remove_duplicate=False),
        *target.named_parameters(),
        *target.named_buffers(),
    )
    return {part for path, _ in members for part in (path, *path.split("."))}
