"""Reads the calls of tools in an answer, given the syntax that the model writes them in."""

import json
import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aotc.runtime.io.chat.arguments import DECODER, Arguments, TaggedArguments
from aotc.runtime.io.chat.lark import Lark
from aotc.runtime.io.chat.literals import atoms, loose
from aotc.runtime.io.chat.options import TOOL_NAME, Tool
from aotc.runtime.io.completion import ToolCall

_ARGUMENT_KEYS = ("arguments", "parameters")


def new_call(name: str, arguments: object) -> ToolCall:
    """Raises ValueError if `arguments` is not an object."""
    if not isinstance(arguments, dict):
        raise ValueError("the arguments of a call are an object")
    # Mistral's templates take an id back only in this form.
    id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ToolCall(id, name, text.encode(errors="backslashreplace").decode())


@dataclass(frozen=True)
class CallSyntax:
    """Two calls are written `first CALL close again CALL close last`. `again` is None if one is the most.

    With `after_name`, a call is its name, that text and its `arguments`. Without, it is a JSON object that
    has the name, and the arguments under `arguments_key`.
    """

    first: str
    close: str
    again: str | None
    last: str
    arguments: Arguments
    after_name: str | None = None
    arguments_key: str = _ARGUMENT_KEYS[0]

    @property
    def opener(self) -> str:
        """What tells calls from text. Where that is nothing, only an answer's very start can be a call."""
        parts = atoms(self.first.strip().removesuffix("["))
        return parts[0] if parts and len(parts[0]) > 1 else "".join(parts)

    @property
    def literals(self) -> str:
        """All of the syntax's fixed text."""
        parts = (
            self.first,
            self.close,
            self.again,
            self.last,
            self.after_name,
            *vars(self.arguments).values(),
        )
        return "\n".join(filter(None, parts))

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[list[ToolCall], str]:
        """The calls in `text`, which starts with the opener, and whatever is not part of one."""
        head = re.compile(rf"(?:{loose(self.first)}|{loose(self.again or self.first)}|\s*;)\s*")
        close, last = re.compile(loose(self.close)), re.compile(loose(self.last))
        calls, others, place = [], [], 0
        while place < len(text):
            try:
                if not (opened := head.match(text, place)):
                    raise ValueError("no call starts here")
                call, end = self._call(text, opened.end(), tools)
                closed = close.match(text, end)
                # Tagged arguments have no end of their own, so they might be only some of them.
                if not closed and isinstance(self.arguments, TaggedArguments):
                    raise ValueError("the call is unfinished")
            except (ValueError, RecursionError):
                end = text.find(self.opener, place + 1) if self.opener else -1
                end = len(text) if end < 0 else end
                others.append(text[place:end])
                place = end
                continue
            calls.append(call)
            place = closed.end() if closed else end
            if ended := last.match(text, place):
                place = ended.end()
        return calls, "".join(others).strip() if calls else text

    def grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """An expression for what follows the opener."""
        call = lark.rule(" | ".join(self._call_grammar(lark, tool) for tool in tools))
        call = f"{call} {lark.literal(self.close)}"
        more = f"({lark.literal(self.again)} {call})*" if parallel and self.again is not None else ""
        return f"{lark.literal(self.first.lstrip().removeprefix(self.opener))} {call} {more}"

    def _call_grammar(self, lark: Lark, tool: Tool) -> str:
        arguments = self.arguments.grammar(lark, tool.parameters)
        if self.after_name is not None:
            return f"{lark.literal(tool.name + self.after_name)} {arguments}"
        start = f'{{"name": "{tool.name}", "{self.arguments_key}": '
        return f'{lark.literal(start)} {arguments} "}}"'

    def _call(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[ToolCall, int]:
        schemas = {tool.name: tool.parameters for tool in tools}
        if self.after_name is None:
            name, arguments, end = _read_object(text, start)
            # With no opener, this may just be an answer in JSON.
            if not self.opener and name not in schemas:
                raise ValueError("no such tool")
            return new_call(name, arguments), end
        # Before a brace there may be an id or a number, which differs from call to call.
        gap = loose(self.after_name) if isinstance(self.arguments, TaggedArguments) else r"[^{]{0,80}(?={)"
        if not (named := re.compile(f"((?>{TOOL_NAME})){gap}").match(text, start)):
            raise ValueError("the call has no name")
        arguments, end = self.arguments.read(text, named.end(), schemas.get(named[1], {}))
        return new_call(named[1], arguments), end


def _read_object(text: str, start: int) -> tuple[str, Any, int]:
    call, end = DECODER.raw_decode(text, start)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("the call has no name")
    key = next((key for key in _ARGUMENT_KEYS if key in call), None)
    if key is None and call.keys() - {"name", "type", "id"}:
        raise ValueError("the call's arguments are under another key")
    arguments = call.get(key) or {}
    return call["name"], DECODER.decode(arguments) if isinstance(arguments, str) else arguments, end
