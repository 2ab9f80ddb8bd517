"""The ways in which models write the arguments of a call. Each can be read, and given as a grammar.

`read` returns the arguments and where they end, and raises ValueError for text that is not well formed.
"""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from aotc.runtime.io.chat.lark import Lark
from aotc.runtime.io.chat.literals import loose

Schema: TypeAlias = Mapping[str, Any]
# A schema that refers to itself is followed this far.
_DEEPEST = 6


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# Models put real line breaks in strings.
DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse)


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object."""

    def read(self, text: str, start: int, schema: Schema) -> tuple[dict[str, Any], int]:
        return DECODER.raw_decode(text, start)

    def grammar(self, lark: Lark, schema: Schema) -> str:
        return lark.json(schema)


@dataclass(frozen=True)
class QuotedArguments:
    """Like JSON, but with bare keys, and with strings that stand unescaped between two `quote`s."""

    quote: str

    def read(self, text: str, start: int, schema: Schema) -> tuple[dict[str, Any], int]:
        quote = re.escape(self.quote)
        token = re.compile(rf"\s*(?:{quote}(.*?){quote}|([][{{}},:])|([^][{{}},:]+))", re.DOTALL)
        written, depth = [], 0
        while match := token.match(text, start):
            (string, mark, word), start = match.groups(), match.end()
            if word is not None and text.startswith(":", start):
                string = word.strip()
            written.append(json.dumps(string) if string is not None else mark or word)
            depth += (mark in ("{", "[")) - (mark in ("}", "]"))
            if not depth:
                break
        return DECODER.decode("".join(written)), start

    def grammar(self, lark: Lark, schema: Schema) -> str:
        return self._value(lark, schema, schema, _DEEPEST)

    def _value(self, lark: Lark, schema: object, root: Schema, depth: int) -> str:
        forms = [self._form(lark, form, root, depth) for form in _forms(schema, root)]
        return lark.rule(" | ".join(forms))

    def _form(self, lark: Lark, form: Schema, root: Schema, depth: int) -> str:
        quote, kind = lark.literal(self.quote), form.get("type", "string")
        if kind == "string" or not depth:
            return f"{quote} {_string(lark, form, self.quote)}"
        if kind == "array":
            item = self._value(lark, form.get("items", {}), root, depth - 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind != "object":
            return lark.json(form)
        # `rest` is what may follow a member, and `start` is what may follow the brace.
        start = rest = '""'
        for key, value in reversed(form.get("properties", {}).items()):
            member = f"{lark.literal(key + ':')} {self._value(lark, value, root, depth - 1)}"
            needed = key in form.get("required", ())
            start = lark.rule(f"{member} {rest}" + ("" if needed else f" | {start}"))
            rest = lark.rule(f'("," {member}){"" if needed else "?"} {rest}')
        return f'"{{" {start} "}}"'


@dataclass(frozen=True)
class TaggedArguments:
    """Each key and value between tags. A string stands as it is, so only the schema tells `1` from `"1"`."""

    before_key: str
    before_string: str
    before_other: str
    after_value: str

    def read(self, text: str, start: int, schema: Schema) -> tuple[dict[str, Any], int]:
        middle = f"(?:{loose(self.before_string)}|{loose(self.before_other)})"
        pair = re.compile(
            rf"{loose(self.before_key)}([^<>\n]+?){middle}(.*?){re.escape(self.after_value.strip())}",
            re.DOTALL,
        )
        lead = self.before_string[len(self.before_string.rstrip()) :]
        trail = self.after_value[: -len(self.after_value.lstrip())]
        arguments = {}
        while match := pair.match(text, start):
            key, value, start = match[1].strip(), match[2].removeprefix(lead).removesuffix(trail), match.end()
            arguments[key] = _typed(value, _forms(schema.get("properties", {}).get(key, {}), schema))
        return arguments, start

    def grammar(self, lark: Lark, schema: Schema) -> str:
        shared = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
        members = []
        for key, value in schema.get("properties", {}).items():
            forms = [
                f"{lark.literal(self.before_key + key + self.before_string)} "
                + _string(lark, form, self.after_value)
                if form.get("type", "string") == "string"
                else f"{lark.literal(self.before_key + key + self.before_other)} "
                + f"{lark.json({**shared, **form})} {lark.literal(self.after_value)}"
                for form in _forms(value, schema)
            ]
            members.append(lark.rule(" | ".join(forms)) + ("" if key in schema.get("required", ()) else "?"))
        return " ".join(members) or '""'


Arguments: TypeAlias = JsonArguments | QuotedArguments | TaggedArguments


def _forms(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that `schema` allows, each with one type or none."""
    forms: list[Schema] = []
    waiting, seen = [schema], set()
    while waiting:
        one = waiting.pop()
        if not isinstance(one, Mapping):
            forms.append({})
        elif id(one) in seen:
            continue
        elif isinstance(reference := one.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            waiting.append(target)
        elif isinstance(choices := one.get("anyOf") or one.get("oneOf") or one.get("allOf"), list):
            waiting += choices
        elif isinstance(values := [one["const"]] if "const" in one else one.get("enum"), list):
            forms += [{"type": _type_of(value), "const": value} for value in values]
        else:
            kinds = one.get("type", "object" if "properties" in one else None)
            kinds = kinds if isinstance(kinds, list) else [kinds]
            forms += [{**one, "type": kind} if isinstance(kind, str) else {} for kind in kinds]
        seen.add(id(one))
    return forms or [{}]


def _type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def _string(lark: Lark, form: Schema, end: str) -> str:
    return lark.literal(form["const"] + end) if "const" in form else lark.text_through(end)


def _typed(text: str, forms: list[Schema]) -> object:
    kinds = {form.get("type") for form in forms}
    if kinds == {"string"}:
        return text
    try:
        value = DECODER.decode(text)
    except (ValueError, RecursionError):
        try:  # Some templates print a value as Python does, and their models follow.
            value = DECODER.decode(json.dumps(ast.literal_eval(text)))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return text
    kind = _type_of(value)
    fits = kind in kinds or (kind == "number" and "integer" in kinds)
    return text if "string" in kinds and (kind == "string" or not fits) else value
