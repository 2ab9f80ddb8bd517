"""Reads the facts that a trace depends on from a live module, and says which have changed.

A fact is one of these, where a path is as in `aotc.modules.paths`:

    value(self.mlp.scale)             a value
    class_of(self.config)             the class of an object, whose attributes have facts of their own
    place_of(self.table)              whether an attribute is the instance's, a class's, or not set
    self.head.weight is self.embed.weight
    torch.is_grad_enabled()           torch's answer to one of the questions in `aotc.modules.modes`
"""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

from aotc.cache.lookup import Difference
from aotc.modules.modes import asker, is_call_mode, is_question
from aotc.modules.old_facts import read_old_fact
from aotc.modules.paths import attribute, follow_node, from_variable, parse, stored_attribute
from aotc.modules.values import describe_class, describe_value
from aotc.modules.watch import ABSENT, Watch

_DIGEST = re.compile(r"(?:\.\.\., )?'?(text [0-9a-f]{16})'?")
_FORM = re.compile(r"(value|class_of|place_of|type|content)\((.*)\)")
_FORM_NAMES = {"value": "{}", "class_of": "type({})", "place_of": "where {} is set"}
# How a message shortens a path.
_PLAINER = (
    (r"\[\.\.\.\]", ""),
    (r"^module\('([\w.]+)'\)", r"\1"),
    (r"\benviron\._data\[b?", "environ["),
    (r"\.__class__(\.__mro__\[\d+\])?\.__dict__\['(\w+)'\]", r".\2"),
)


def read_fact(fact: str, root: Any, watch: Watch) -> Any:
    """What `fact` is for the module or function `root`, as JSON data."""
    if is_question(fact):
        return asker(fact)()
    node = parse(fact)
    if isinstance(node, ast.Compare):
        return follow_node(node.left, root, watch) is follow_node(node.comparators[0], root, watch)
    form = getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""
    if form == "place_of":
        return _place(follow_node(node.args[0].value, root, watch), node.args[0].attr, watch)
    if form not in ("value", "class_of"):
        return read_old_fact(node, root, watch)
    value = follow_node(node.args[0], root, watch)
    if form == "value" or value is ABSENT:
        return describe_value(value, watch)
    return describe_class(watch.class_of(value))


def changed_facts(target: Any, place: str, facts: Mapping[str, Any], watch: Watch) -> Iterator[Difference]:
    """Each fact about `target`, the part at `place`, that is not as its trace found it, the nearest first.

    Modes that a caller sets around each call are left out.
    """
    own = place if ":" in place else f"self.{place}".rstrip(".")
    for fact in sorted(facts, key=lambda fact: (" is " in fact, fact.count("."))):
        if is_call_mode(fact):
            continue
        now = read_fact(fact, target, watch)
        # By repr, because 1, 1.0 and True are equal and trace differently.
        if repr(now) != repr(facts[fact]):
            field = _fact_name(fact, target, own)
            yield Difference(*[_readable(each, watch) for each in (field, facts[fact], now)])


def path_name(path: str, root: Any, own: str = "self") -> str:
    """What a message calls a path from `root`, which it calls `own`."""
    variable, function = from_variable(path, root)
    if function:
        return f"{variable} in {path_name(function, root, own)}"
    path = re.sub(r"^self\b", own, variable)
    for pattern, replacement in _PLAINER:
        path = re.sub(pattern, replacement, path)
    return path


def _fact_name(fact: str, root: Any, own: str) -> str:
    if found := _FORM.fullmatch(fact):
        return _FORM_NAMES.get(found[1], f"{found[1]}({{}})").format(path_name(found[2], root, own))
    return " is ".join(path_name(path, root, own) for path in fact.split(" is "))


def _place(owner: Any, name: str, watch: Watch) -> str:
    if owner is ABSENT or attribute(owner, name, watch) is ABSENT:
        return "not set"
    if not isinstance(owner, type) and stored_attribute(owner, name, watch) is not ABSENT:
        return "on the instance"
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    return next((f"on {cls.__qualname__}" for cls in classes if name in vars(cls)), "on the instance")


def _readable(described: Any, watch: Watch) -> Any:
    """`described` with the text of each digest that the live module has."""
    if isinstance(described, list):
        return [_readable(item, watch) for item in described]
    if isinstance(described, dict):
        return {key: _readable(item, watch) for key, item in described.items()}
    if not isinstance(described, str):
        return described
    return _DIGEST.sub(lambda m: repr(watch.strings[m[1]]) if m[1] in watch.strings else m[1], described)
