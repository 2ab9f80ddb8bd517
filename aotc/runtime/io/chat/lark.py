"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from aotc.errors import UsageError
from aotc.runtime.io.chat.literals import atoms
from aotc.runtime.sampling.schemas import schema_text

ANY_TEXT = r"/(?s:.*)/"
SPACE = r"/\s{0,4}/"
_MOST_RULES = 10_000


class Lark:
    """`tags` has the id of each token that llguidance matches only by its id, and never as text."""

    def __init__(self, tags: Mapping[str, int]) -> None:
        self._tags = tags
        self._rules: list[str] = []

    def literal(self, text: str) -> str:
        """An expression for exactly `text`."""
        parts, run = [], ""
        for atom in atoms(text):
            if atom in self._tags:
                parts += [_quoted(run)] * bool(run) + [f"<[{self._tags[atom]}]>"]
            run = "" if atom in self._tags else run + atom
        return " ".join(parts + [_quoted(run)] * bool(run)) or '""'

    def rule(self, expression: str, attribute: str = "") -> str:
        """The name of a new rule."""
        if len(self._rules) >= _MOST_RULES:
            raise UsageError(f"the schemas in tools need more than {_MOST_RULES:,} rules", "simplify them")
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {expression}")
        return name

    def json(self, schema: Mapping[str, Any]) -> str:
        """An expression for the JSON that matches `schema`, spaced as templates write it."""
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        checked = json.loads(schema_text(schema, "a schema in tools"))
        return self.rule(f"%json {json.dumps({**checked, 'x-guidance': spacing})}")

    def text_through(self, end: str) -> str:
        """An expression for any text up to the first `end`, and that too."""
        end = end.lstrip()
        plain = next((end[: end.index(atom)] for atom in atoms(end) if atom in self._tags), end)
        if not plain:
            return f"{ANY_TEXT} {self.literal(end)}"
        return f"{self.rule(f'{ANY_TEXT} {_quoted(plain)}', '[lazy]')} {self.literal(end[len(plain) :])}"

    def text_without(self, marker: str) -> str:
        """An expression for any text that does not hold `marker`."""
        if any(atom in self._tags for atom in atoms(marker)):
            return ANY_TEXT
        name = f"TEXT_{len(self._rules)}"
        pattern = re.sub(r"[^\w]", lambda match: rf"\x{{{ord(match[0]):x}}}", marker)
        self._rules.append(f"{name}: {ANY_TEXT} & ~/(?s:.*){pattern}(?s:.*)/")
        return name

    def grammar(self, start: str) -> str:
        """The whole grammar."""
        return "\n".join([f"start: {start}", *self._rules])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
