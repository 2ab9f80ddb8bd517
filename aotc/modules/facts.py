"""Reads the facts that a trace depends on from a live module, and says which have changed.

A fact is one of these, where a path is as in `aotc.modules.paths`:

    value(self.mlp.scale)             a value
    class_of(self.config)             the class of an object, whose attributes have facts of their own
    place_of(self.table)              whether an attribute is the instance's, a class's, or not set
    outline(self.act)                 a value as Python's own lookup gives it, loosely described
    content(self.tables[0])           the same, and a tensor's elements
    class_alone(self.mode)            the outline of a value's class, where no other fact describes the value
    own_hooks(self.attn._forward_hooks)   the hooks, less those with which transformers collects outputs
    self.head.weight is self.embed.weight
    torch.is_grad_enabled()           torch's answer to one of the questions in `aotc.modules.modes`
"""

import ast
import contextlib
import functools
import re
from collections.abc import Iterator, Mapping

from aotc.cache.lookup import Difference
from aotc.compat.captured_outputs import captured_key
from aotc.errors import CorruptArtifact
from aotc.modules.modes import asker, is_call_mode, is_question
from aotc.modules.outlines import class_alone, content, outline
from aotc.modules.paths import attribute, follow_node, from_variable, is_path, parse, stored_attribute
from aotc.modules.values import describe_class, describe_value
from aotc.modules.watch import ABSENT, Watch

_DIGEST = re.compile(r"(?:\.\.\., )?'?(text [0-9a-f]{16})'?")
_FORM = re.compile(r"(value|class_of|place_of|outline|content|class_alone|own_hooks)\((.*)\)")
_FORM_NAMES = {
    "value": "{}",
    "class_of": "type({})",
    "place_of": "where {} is set",
    "outline": "{}",
    "content": "content({})",
    "class_alone": "{}",
    "own_hooks": "{}",
}
# How a message shortens a path.
_PLAINER = (
    (r"\[\.\.\.\]", ""),
    (r"^module\('([\w.]+)'\)", r"\1"),
    (r"\benviron\._data\[b?", "environ["),
    (r"\.__class__(\.__mro__\[\d+\])?\.__dict__\['(\w+)'\]", r".\2"),
)


def read_fact(fact: str, root: object, watch: Watch) -> object:
    """What `fact` is for the module or function `root`, as JSON data."""
    if is_question(fact):
        return asker(fact)()
    match _parse_fact(fact):
        case "is", [one, other]:
            return follow_node(one, root, watch) is follow_node(other, root, watch)
        case "place_of", [ast.Attribute(value=owner, attr=name)]:
            return _place(follow_node(owner, root, watch), name, watch)
        case "value", [path]:
            return describe_value(follow_node(path, root, watch), watch)
        case "class_of", [path]:
            value = follow_node(path, root, watch)
            return describe_value(value, watch) if value is ABSENT else describe_class(watch.class_of(value))
        case "outline", [path]:
            return outline(follow_node(path, root, watch, runs_code=True), watch)
        case "content", [path]:
            return content(follow_node(path, root, watch, runs_code=True), watch)
        case "class_alone", [path]:
            return class_alone(follow_node(path, root, watch, runs_code=True), watch)
        case "own_hooks", [path]:
            hooks = follow_node(path, root, watch)
            own = hooks if hooks is ABSENT else tuple(hook for hook in hooks if not captured_key(hook))
            return describe_value(own, watch)
    raise CorruptArtifact(f"a bundle holds {fact!r:.80}, which is not a fact", "remove it, and build again")


def changed_facts(
    target: object, place: str, facts: Mapping[str, object], watch: Watch
) -> Iterator[Difference]:
    """Each fact about `target`, the part at `place`, that is not as its trace found it, the nearest first.

    Modes that a caller sets around each call are left out.
    """
    self_name = place if ":" in place else f"self.{place}".rstrip(".")
    for fact in sorted(facts, key=lambda fact: (" is " in fact, fact.count("."))):
        if is_call_mode(fact):
            continue
        now = read_fact(fact, target, watch)
        # By repr, because 1, 1.0 and True are equal and trace differently.
        if repr(now) != repr(facts[fact]):
            field = str(_readable(_fact_name(fact, target, self_name), watch))
            yield Difference(field, _readable(facts[fact], watch), _readable(now, watch))


def path_name(path: str, root: object, self_name: str = "self") -> str:
    """What a message calls a path from `root`, which it calls `self_name`."""
    variable, function = from_variable(path, root)
    if function:
        return f"{variable} in {path_name(function, root, self_name)}"
    path = re.sub(r"^self\b", self_name, variable)
    for pattern, replacement in _PLAINER:
        path = re.sub(pattern, replacement, path)
    return path


@functools.lru_cache(maxsize=1 << 14)
def _parse_fact(fact: str) -> tuple[str, list[ast.expr]]:
    """A fact's form and its paths. What is not a fact has no form."""
    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        match parse(fact):
            case ast.Compare(left=one, ops=[ast.Is()], comparators=[other]) if is_path(one) and is_path(
                other
            ):
                return "is", [one, other]
            case ast.Call(func=ast.Name(id=form), args=[path]) if is_path(path):
                return form, [path]
    return "", []


def _fact_name(fact: str, root: object, self_name: str) -> str:
    if found := _FORM.fullmatch(fact):
        return _FORM_NAMES[found[1]].format(path_name(found[2], root, self_name))
    return " is ".join(path_name(path, root, self_name) for path in fact.split(" is "))


def _place(owner: object, name: str, watch: Watch) -> str:
    if owner is ABSENT or attribute(owner, name, watch) is ABSENT:
        return "not set"
    if not isinstance(owner, type) and stored_attribute(owner, name, watch) is not ABSENT:
        return "on the instance"
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    return next((f"on {cls.__qualname__}" for cls in classes if name in vars(cls)), "on the instance")


def _readable(described: object, watch: Watch) -> object:
    """`described` with the text of each digest that the live module has."""
    if isinstance(described, list):
        return [_readable(item, watch) for item in described]
    if isinstance(described, dict):
        return {key: _readable(item, watch) for key, item in described.items()}
    if not isinstance(described, str):
        return described
    return _DIGEST.sub(lambda m: repr(watch.strings[m[1]]) if m[1] in watch.strings else m[1], described)
