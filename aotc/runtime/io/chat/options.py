"""The options of a request that concern its chat."""

import json
import re
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from aotc.errors import UsageError

_NAMES = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "continue_final_message")
TOOL_NAME = r"[\w.-]+"
# What the template is given in any case.
_TAKEN = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize")
_TOOL_HINT = 'pass a list of {"type": "function", "function": {"name": ..., "parameters": ...}}'


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. A `strict` one gets only arguments that match its schema."""

    name: str
    parameters: Mapping[str, Any]
    strict: bool


@dataclass(frozen=True)
class ChatOptions:
    """`declared` is what the template is told of the tools, and `tools` are those that may be called.

    With `wraps_text`, a string is one message from the user. With `marks_images`, the image tokens that are
    typed in a message stand for images.
    """

    given: tuple[str, ...] = ()
    declared: list[dict[str, Any]] | None = None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True
    variables: Mapping[str, object] = field(default_factory=dict)
    continues: bool = False
    wraps_text: bool = False
    marks_images: bool = False

    @staticmethod
    def take(options: MutableMapping[str, Any]) -> "ChatOptions":
        """Takes the chat's options out of `options`, and checks them."""
        given = {name: value for name in _NAMES if (value := options.pop(name, None)) is not None}
        wraps_text = bool(options.pop("chat", False))
        if not given:
            return ChatOptions(wraps_text=wraps_text)
        for name in ("parallel_tool_calls", "continue_final_message"):
            if not isinstance(given.get(name, False), bool):
                raise UsageError(f"{name} must be true or false, not {given[name]!r:.80}")
        declared = _declared(given.get("tools", []))
        choice = given.get("tool_choice", "auto")
        tools = _chosen(tuple(map(_tool, declared)), choice)
        return ChatOptions(
            given=tuple(given),
            declared=declared if tools else None,
            tools=tools,
            must_call=choice not in ("auto", "none"),
            parallel=given.get("parallel_tool_calls", True) and isinstance(choice, str),
            variables=_variables(given.get("chat_template_kwargs", {})),
            continues=given.get("continue_final_message", False),
            wraps_text=wraps_text,
        )

    @staticmethod
    def only(options: dict[str, Any]) -> "ChatOptions":
        """Refuses any other option."""
        taken = ChatOptions.take(options)
        if options:
            raise UsageError(f"there is no option {next(iter(options))!r:.80}", f"use {', '.join(_NAMES)}")
        return taken

    def refuse_for_raw_prompt(self) -> None:
        """Refuses these options for a prompt that goes through no template."""
        if self.given:
            raise UsageError(f"{self.given[0]} needs a chat", "pass messages, or a string with chat=True")


def plain(value: object) -> Any:
    """`value` as JSON's types. A template comes from the model's author, so it gets no caller's object."""
    return json.loads(json.dumps(value, default=_stand_in))


def _stand_in(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else f"<{type(value).__name__}>"


def _declared(tools: object) -> list[dict[str, Any]]:
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise UsageError("tools is not a list of descriptions of functions", _TOOL_HINT)
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in plain(tools)]


def _tool(declared: Mapping[str, Any]) -> Tool:
    function = declared.get("function")
    if declared["type"] != "function" or not isinstance(function, dict):
        raise UsageError(f"tools holds a {declared['type']!r:.40} that describes no function", _TOOL_HINT)
    name, parameters = function.get("name"), function.get("parameters") or {"properties": {}}
    if not isinstance(name, str) or not re.fullmatch(TOOL_NAME, name):
        raise UsageError(f"tools holds the name {name!r:.80}", "use letters, digits, '_', '-' and '.'")
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
        raise UsageError(f"the parameters of {name} in tools are not the JSON schema of an object")
    return Tool(name, {"type": "object", **parameters}, function.get("strict") is True)


def _chosen(tools: tuple[Tool, ...], choice: object) -> tuple[Tool, ...]:
    if len({tool.name for tool in tools}) < len(tools):
        raise UsageError("tools holds two functions with the same name")
    if choice in ("auto", "none"):
        return tools if choice == "auto" else ()
    if choice != "required":
        function = choice.get("function") if isinstance(choice, Mapping) else None
        if not isinstance(function, Mapping) or "name" not in function:
            raise UsageError(
                f"tool_choice cannot be {choice!r:.80}",
                'pass "auto", "none", "required" or {"type": "function", "function": {"name": ...}}',
            )
        tools = tuple(tool for tool in tools if tool.name == function["name"])
    if not tools:
        raise UsageError(f"tool_choice is {choice!r:.120}, but tools has no such function")
    return tools


def _variables(given: object) -> dict[str, object]:
    if not isinstance(given, Mapping):
        raise UsageError(
            "chat_template_kwargs is not a mapping", 'pass one such as {"enable_thinking": False}'
        )
    if taken := [name for name in _TAKEN if name in given]:
        raise UsageError(f"chat_template_kwargs cannot set {taken[0]}")
    return plain(given)
