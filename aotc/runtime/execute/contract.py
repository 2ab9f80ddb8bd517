"""Checks a call against a variant's contract. Compiled code checks nothing itself."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from aotc.errors import InputMismatch
from aotc.ir.expr import Expr, evaluate, render, substitute, symbols
from aotc.ir.plan import Arg, Const, Ref, Sym, TensorType, Tree, Variant
from aotc.ir.text_digest import text_digest
from aotc.modules.caches import cache_kind, is_cache
from aotc.modules.containers import SEQUENCE, is_of_kind, item_path, literal, open_container
from aotc.ops.dispatch import dtype_name, find_dtype
from aotc.runtime.execute.assumptions import objection
from aotc.runtime.execute.steps import Values

# Adds what it finds to the table, and returns what is wrong, if anything is.
Matcher: TypeAlias = Callable[[object, Values], str | None]
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_INT64 = 2**63
_MOST_SIZES_REMEMBERED = 1024


class SizeProblem(str):
    """An objection to a call's sizes, and to nothing else so far."""


class SizeMismatch(InputMismatch):
    """A call whose sizes no variant covers."""


class GapProblem(SizeProblem):
    """An objection to sizes that the build left to Python."""


class GapMismatch(SizeMismatch):
    """A call of sizes that the build left to Python."""


class AssumptionProblem(str):
    """An objection to a call that is of the right types and sizes."""


class AssumptionMismatch(InputMismatch):
    """A call for which the traced code may do something else, as its tensors are not what a trace assumed."""


class Contract:
    """What one variant accepts."""

    def __init__(self, variant: Variant, device: torch.device, weights: Values) -> None:
        self._types, self._device = variant.inputs, device
        self._origins: dict[str, str] = {}
        self._paths: dict[str, str] = {}
        self._numbers: dict[str, str] = {}
        self._derived: list[tuple[str, str, int, Expr]] = []
        self._builtin = {each.tensor for each in variant.assumptions if each.kind == "builtin"}
        self._matchers = {name: self._matcher(arg, name) for name, arg in variant.arguments.items()}
        self._guards = [each for each in variant.guards if self._numbers.keys().isdisjoint(symbols(each))]
        self._number_guards = [each for each in variant.guards if each not in self._guards]
        self._size_problem = GapProblem if variant.has_gaps else SizeProblem
        self._known_sizes: set[tuple[int, ...]] = set()
        self._assumptions = [
            each for each in variant.assumptions if each.tensor not in weights and each.kind != "builtin"
        ]
        # An executor is made again when a weight's layout changes, so these are checked once.
        names = {name: name.removeprefix("@") for name in weights}
        problems = [objection(each, weights, names) for each in variant.assumptions if each.tensor in weights]
        self._weight_problem = next(filter(None, problems), None)

    def match(self, arguments: Mapping[str, object], values: Values) -> str | None:
        """Adds the call's tensors and sizes to `values`, or says why this variant cannot serve it."""
        if arguments.keys() != self._matchers.keys():
            return (
                f"the call has the arguments ({', '.join(arguments)}), "
                f"and was built with ({', '.join(self._matchers)})"
            )
        for name, matcher in self._matchers.items():
            if problem := matcher(arguments[name], values):
                return problem
        for name, path, dim, size in self._derived:
            got, expected = values[name].shape[dim], evaluate(size, values)
            if got != expected:
                return f"{path} has size {got} in dimension {dim}, and the other sizes call for {expected}"
        # A convolutional network has dozens of guards, which take longer than a replay does to launch.
        if (sizes := tuple([values[name] for name in self._origins])) not in self._known_sizes:
            if problem := self._failed(self._guards, values):
                return self._size_problem(problem)
            if len(self._known_sizes) < _MOST_SIZES_REMEMBERED:
                self._known_sizes.add(sizes)
        if self._number_guards and (problem := self._failed(self._number_guards, values)):
            return problem
        for assumption in self._assumptions:
            if problem := objection(assumption, values, self._paths):
                return AssumptionProblem(problem)
        return self._weight_problem and AssumptionProblem(self._weight_problem)

    def _failed(self, guards: Sequence[Expr], values: Values) -> str | None:
        for guard in guards:
            with contextlib.suppress(ArithmeticError, ValueError):
                if evaluate(guard, values):
                    continue
            found = [
                f"{self._numbers[s]} is {values[s]}"
                if s in self._numbers
                else f"{s} is {values[s]} ({self._origins[s]})"
                for s in symbols(guard)
            ]
            return f"it was built for {render(substitute(guard, self._numbers))}, and {', '.join(found)}"
        return None

    def _matcher(self, pattern: Arg, path: str) -> Matcher:
        if isinstance(pattern, Sym):
            assert isinstance(pattern.expr, tuple)
            kind, name = pattern.expr
            self._numbers[name] = path
            return _number_matcher(kind, name, path, name in self._builtin)
        if isinstance(pattern, Ref) and pattern.name in self._paths:
            problem = f"{path} is not the same tensor as {self._paths[pattern.name]}, and was built as that"
            return lambda value, values: None if value is values[pattern.name] else problem
        if isinstance(pattern, Ref):
            self._paths[pattern.name] = path
            return self._tensor_matcher(pattern.name, self._types[pattern.name], path)
        if isinstance(pattern, Tree):
            return self._tree_matcher(pattern, path)
        if isinstance(pattern, Const) and pattern.kind == "digest":
            return _text_matcher(pattern, path)
        if isinstance(pattern, Const) and pattern.kind == "any":
            return lambda value, values: None
        if isinstance(pattern, Const) and pattern.kind == "cache":
            return lambda value, values: (
                None
                if is_cache(value) and cache_kind(value) == pattern.name
                else f"{path} is {_show(value)}, and was built as {pattern.name}"
            )

        def match(value: object, values: Values) -> str | None:
            if type(value) is type(pattern) and value == pattern:
                return None
            try:
                if repr(literal(value)) == repr(pattern):
                    return _subclass_problem(value, path)
            except TypeError:
                pass
            return f"{path} is {_show(value)}, and was built as {getattr(pattern, 'name', repr(pattern))}"

        return match

    def _tree_matcher(self, tree: Tree, path: str) -> Matcher:
        keys = tree.keys or range(len(tree.items))
        items = [self._matcher(i, item_path(path, key)) for i, key in zip(tree.items, keys, strict=True)]
        hidden = [(n, _text_matcher(key, path)) for n, key in enumerate(tree.keys) if isinstance(key, Const)]
        kind = "list or a tuple" if tree.kind == SEQUENCE else tree.kind.rpartition(":")[2]

        def match(value: object, values: Values) -> str | None:
            opened = open_container(value)
            if opened is None or not is_of_kind(value, opened[0], tree.kind):
                return f"{path} is {_show(value)}, and was built as a {kind}"
            if opened[1] != tree.keys:
                # With each string that matches put as the plan has it.
                found = list(opened[1])
                for place, matcher in hidden:
                    if place < len(found) and not matcher(found[place], values):
                        found[place] = tree.keys[place]
                if tuple(found) != tree.keys:
                    built = _show_keys(tree, opened[1])
                    return f"{path} has the keys {list(opened[1])}, and was built with {built}"
            if len(opened[2]) != len(items):
                return f"{path} has {len(opened[2])} items, and was built with {len(items)}"
            for matcher, item in zip(items, opened[2], strict=True):
                if problem := matcher(item, values):
                    return problem
            return None

        return match

    def _tensor_matcher(self, name: str, expected: TensorType, path: str) -> Matcher:
        dtype, rank = find_dtype(expected.dtype), len(expected.shape)
        device = torch.device("cpu") if expected.host else self._device
        fixed, free = [], []
        for dim, size in enumerate(expected.shape):
            if isinstance(size, int):
                fixed.append((dim, size))
            elif isinstance(size, str) and size not in self._origins:
                free.append((dim, size))
                self._origins[size] = f"dimension {dim} of {path}"
            else:
                self._derived.append((name, path, dim, size))
        built = f"[{', '.join(str(s) if isinstance(s, int) else 'any' for s in expected.shape)}]"

        def match(value: Any, values: Values) -> str | None:
            if type(value) not in _PLAIN or value.layout != torch.strided or value.is_nested:
                return f"{path} is {_show(value)}, and was built as a plain tensor"
            if value.dtype != dtype:
                return f"{path} has dtype {dtype_name(value.dtype)}, and was built for {expected.dtype}"
            if value.device != device:
                return f"{path} is on {value.device}, and was built for {device}"
            shape = value.shape
            if len(shape) != rank or [dim for dim, size in fixed if shape[dim] != size]:
                problem = f"{path} has shape {list(shape)}, and was built for {built}"
                return SizeProblem(problem) if len(shape) == rank else problem
            for dim, symbol in free:
                values[symbol] = shape[dim]
            values[name] = value
            return None

        return match


def _number_matcher(kind: str, name: str, path: str, is_builtin: bool) -> Matcher:
    def match_int(value: object, values: Values) -> str | None:
        if type(value) is not int or not -_INT64 <= value < _INT64:
            return f"{path} is {_show(value)}, and was built as an int"
        values[name] = value
        return None

    def match_float(value: object, values: Values) -> str | None:
        if not isinstance(value, float):
            return f"{path} is {_show(value)}, and was built as a float"
        values[name] = float(value)
        return _subclass_problem(value, path) if is_builtin else None

    return match_int if kind == "int" else match_float


def _subclass_problem(value: object, path: str) -> str | None:
    """A trace is made with Python's own float. Code can tell NumPy's from that, as `torch.tensor` does."""
    if not isinstance(value, float) or type(value) is float:
        return None
    return AssumptionProblem(f"{path} is a {type(value).__name__}, which the forward may tell from a float")


def _text_matcher(pattern: Const, path: str) -> Matcher:
    matched: object = pattern  # The string, once a call has passed it.

    def match(value: object, values: Values) -> str | None:
        nonlocal matched
        if type(value) is str and (value == matched or text_digest(value) == pattern.name):
            values[pattern.name] = matched = value
        # A load from a state dict has the digest itself for a default.
        elif type(value) is not Const or value != pattern:
            built = "another string" if type(value) is str else "a string"
            return f"{path} is {_show(value)}, and was built as {built}"
        return None

    return match


def with_texts(message: str, values: Values) -> str:
    """`message`, with each key that a plan has as a digest given as the string that the call passed."""
    return re.sub(
        r"<(text \w+)>", lambda found: repr(values[found[1]]) if found[1] in values else found[0], message
    )


def _show_keys(tree: Tree, given: tuple[object, ...]) -> str:
    texts = {Const("digest", text_digest(key)): key for key in given if type(key) is str}
    keys = [texts.get(key, key) if isinstance(key, Const) else key for key in tree.keys]
    return f"[{', '.join('another string' if isinstance(key, Const) else repr(key) for key in keys)}]"


def _show(value: object) -> str:
    if isinstance(value, torch.Tensor):
        plain = type(value) in _PLAIN and value.layout == torch.strided and not value.is_nested
        return "a tensor" if plain else f"a special tensor ({type(value).__name__}, {value.layout})"
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return repr(value)[:80]
    return f"a {type(value).__name__}"
