"""Finds how a model writes its calls, by having its chat template write some.

A syntax counts only if it then reads a harder example back exactly. Any other is refused.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aotc.runtime.io.chat.arguments import DECODER, JsonArguments, QuotedArguments, TaggedArguments
from aotc.runtime.io.chat.calls import CallSyntax
from aotc.runtime.io.chat.literals import atoms, between, common_start
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.io.chat.template import ChatTemplate

_NAME, _QUESTION, _ANSWER = "probe_tool", "probe_question", "probe_answer"
_EASY = {"key_a": "value_a", "key_b": "value_b"}
_HARD = {"key_a": 'a "b"\n{c}', "key_b": "12", "key_c": 34567, "key_d": {"e": [1.5, "f"]}}
_TYPES = {"key_a": "string", "key_b": "string", "key_c": "integer", "key_d": "object"}
_PROPERTIES = {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()}
_FUNCTION = {
    "name": _NAME,
    "description": "A tool.",
    "parameters": {"type": "object", "properties": _PROPERTIES},
}
_PROBING = ChatOptions.take({"tools": [_FUNCTION]})


def _written_calls(template: ChatTemplate, calls: Sequence[dict[str, Any]], after_reasoning: str) -> str:
    """An answer that holds only calls with these arguments, without what stands around every answer."""

    def turn(**fields: object) -> str:
        messages = template.adapt([{"role": "user", "content": _QUESTION}, {"role": "assistant", **fields}])
        return template.attempt(messages, _PROBING).partition(_QUESTION)[2]

    functions = [{"name": _NAME, "arguments": arguments} for arguments in calls]
    listed = [
        {"id": f"abcdefgh{n}", "type": "function", "function": each} for n, each in enumerate(functions)
    ]
    text, (before, _, after) = turn(tool_calls=listed), turn(content=_ANSWER).partition(_ANSWER)
    if after_reasoning and after_reasoning in text:
        text = text.partition(after_reasoning)[2]
    else:
        text = text.removeprefix(common_start(text, before))
    parts, frame = atoms(text), {atom for atom in atoms(before + after) if len(atom) > 1 or atom.isspace()}
    while parts and parts[0] in frame:
        del parts[0]
    while parts and parts[-1] in frame:
        del parts[-1]
    return "".join(parts)


def learn_calls(template: ChatTemplate, after_reasoning: str) -> CallSyntax | None:
    """The syntax of the template's calls, if it has one that can be read."""

    def write(*calls: dict[str, Any]) -> str:
        return _written_calls(template, calls, after_reasoning)

    with suppress(ValueError):
        one, two, hard = write(_EASY), write(_EASY, _EASY), write(_HARD)
        syntax = _syntax(one, two if two.count("value_a") == 2 else None, hard)
        wanted = [_HARD] if syntax.again is None else [_HARD, {}, _EASY]
        calls, rest = syntax.read(write(*wanted), _PROBING.tools)
        if not rest and [(call.name, json.loads(call.arguments)) for call in calls] == [
            (_NAME, w) for w in wanted
        ]:
            return syntax
    return None


def _syntax(one: str, two: str | None, hard: str) -> CallSyntax:
    start, end, fields = _find_call(one, 0, hard)
    first, tail = one[:start], one[end:]
    if two is None:
        return CallSyntax(first, tail, None, "", **fields)
    end = _find_call(two, 0, hard)[1]
    gap = two[end : _find_call(two, end, hard)[0]]
    close = common_start(gap, tail).rstrip()
    return CallSyntax(first, close, gap[len(close) :], tail[len(close) :], **fields)


def _find_call(text: str, place: int, hard: str) -> tuple[int, int, dict[str, Any]]:
    """Where the next call starts and ends, and the fields of `CallSyntax` that describe its inside."""
    name = text.index(_NAME, place)
    with suppress(ValueError):
        start = text.rindex("{", place, name)
        call, end = DECODER.raw_decode(text, start)
        key = list(call)[list(call.values()).index(_EASY)]
        return start, end, {"arguments": JsonArguments(), "arguments_key": key}
    call = text[name:]
    before_key, before_value = between(call, _NAME, "key_a"), between(call, "key_a", "value_a")
    after_last = name + call.index("value_b") + len("value_b")
    if "{" in before_key:
        quote = before_value.partition(":")[2].strip()
        arguments = JsonArguments() if quote == '"' else QuotedArguments(quote)
        fields = {"arguments": arguments, "after_name": before_key[: before_key.index("{")]}
        return name, text.index("}", after_last) + 1, fields
    gap = between(call, "value_a", "key_b")
    after_value = common_start(gap, text[after_last:])
    # The two texts may go on alike, as with `</value><key=` and `</value></call`.
    after_value = after_value[: after_value.rindex(">") + 1]
    opening = gap[len(after_value) :]
    tagged = TaggedArguments(opening, before_value, between(hard, "key_c", "34567"), after_value)
    after_name = before_key.removesuffix(opening)
    return name, after_last + len(after_value), {"arguments": tagged, "after_name": after_name}
