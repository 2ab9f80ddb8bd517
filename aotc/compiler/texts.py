"""Puts digests in the place of a call's and a module's strings in a plan, since a plan is shipped."""

import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from aotc.bundle.digests import text_digest
from aotc.bundle.plan import Arg, Branch, Const, Return, Step, Tree
from aotc.compiler.dynamo import TraceError
from aotc.compiler.variants import Variants
from aotc.ops.containers import describe, find_class
from aotc.ops.signature import Signature, forward_of

# A run of letters, or of digits. Three digits may be an index, and more may be data.
_WORD = re.compile(r"[^\W\d_]+|\d{4,}")


def hide_texts(variants: Variants, target: Any, module_texts: Collection[str]) -> None:
    """Replaces the strings that the graphs take and return. `module_texts` are the digests that facts hold.

    A result stays as it is only if it is made of words that the source has, so that it needs no module.
    """
    defaults = Signature.of(forward_of(target)).defaults
    default_texts = set(_texts(describe(defaults, lambda value, _: value)))
    codes = {code for export in variants.exports for code in export.code}
    source = [*default_texts, *_member_names(target), *[text for code in codes for text in _literals(code)]]
    words = {word for text in source for word in _WORD.findall(text)}
    for graph in variants.graphs:
        passed = {text for pattern in graph.arguments.values() for text in _texts(pattern)} - default_texts

        def result(text: str, passed: set[str] = passed) -> str | Const:
            is_read = text_digest(text) in module_texts
            if text not in passed and (
                text in source or (not is_read and words.issuperset(_WORD.findall(text)))
            ):
                return text
            if text not in passed and not is_read:
                raise TraceError("it returns a string that it makes from data, which a bundle may not hold")
            return Const("text", text_digest(text))

        graph.arguments = {name: as_digests(pattern) for name, pattern in graph.arguments.items()}
        graph.steps = _with_results(graph.steps, result)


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


def _with_results(steps: Sequence[Step], change: Callable[[str], Any]) -> list[Step]:
    end = steps[-1]
    if isinstance(end, Branch):
        sides = [tuple(_with_results(side, change)) for side in (end.then, end.otherwise)]
        return [*steps[:-1], Branch(end.condition, *sides)]
    assert isinstance(end, Return)
    return [*steps[:-1], Return(_map_texts(end.value, change))]


def _literals(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, types.CodeType):
        yield from _literals((constant.co_consts, constant.co_names, constant.co_varnames))
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _literals(item)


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
