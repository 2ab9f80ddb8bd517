"""Renders messages, in transformers' shape or OpenAI's, with a model's chat template."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias, TypeGuard

from aotc.errors import Error, InputMismatch, UsageError
from aotc.runtime.io.chat.options import ChatOptions, plain

Message: TypeAlias = dict[str, Any]
# Takes `messages`, `tools`, `add_generation_prompt` and the caller's variables, all by name.
Render: TypeAlias = Callable[..., str]

_REASONING = ("reasoning_content", "thinking", "reasoning")
_CONTINUE_HERE = "CONTINUE_HERE "
_WORD = "zebra"


def is_chat(prompt: object) -> TypeGuard[Sequence[Mapping[str, object]]]:
    """Whether `prompt` is a list of messages."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class ChatTemplate:
    """One template. What it can read is found by trying it, since templates declare nothing."""

    def __init__(self, source: str, render: Render, model: str) -> None:
        self.source, self._render, self.model = source, render, model

    def adapt(self, messages: Sequence[Mapping[str, object]]) -> list[Message]:
        """A copy of `messages` in plain data, with each field in a form that the template reads."""
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InputMismatch(
                "a chat message has no role", 'pass messages such as {"role": "user", "content": "Hello"}'
            )
        try:
            given = plain([{key: value for key, value in m.items() if value is not None} for m in messages])
        except (TypeError, ValueError, RecursionError) as error:
            raise InputMismatch(f"the messages are not plain data: {error}") from None
        return [self._adapted(message) for message in given]

    def render(self, messages: list[Message], options: ChatOptions, opens_answer: bool = True) -> str:
        """The text of adapted messages, up to where the model is to go on."""
        if options.continues:
            messages = [*messages[:-1], _to_continue(messages[-1])]
        try:
            text = self._render(
                **options.variables,
                messages=messages,
                tools=options.declared,
                add_generation_prompt=opens_answer and not options.continues,
            )
        except Error:
            raise
        except Exception as error:  # a template can raise anything that Python can
            raise InputMismatch(
                f"the chat template of {self.model} refused these messages: {error}",
                "check the roles, their order, and that each message has content",
            ) from None
        if options.declared and (self._ignores_tools or not any(tool.name in text for tool in options.tools)):
            raise UsageError(
                f"the chat template of {self.model} ignores tools",
                "use a model that was trained to call them",
            )
        return self._up_to_the_mark(text) if options.continues else text

    def attempt(self, messages: list[Message], options: ChatOptions, opens_answer: bool = False) -> str:
        """The text of `messages`, or nothing if the template refuses them."""
        with suppress(InputMismatch, UsageError):
            return self.render(messages, options, opens_answer)
        return ""

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "developer" and not any(f"{q}developer{q}" in self.source for q in "'\""):
            message["role"] = "system"
        if reasoning := next((message[name] for name in _REASONING if name in message), None):
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
        if isinstance(calls := message.get("tool_calls"), list):
            if not calls:
                del message["tool_calls"]
            message.setdefault("content", "")
            for call in calls:
                self._adapt_call(call)
        parts, text = message.get("content"), text_of(message)
        if isinstance(parts, list) and text is not None and not self._reads_parts(message["role"]):
            message["content"] = text
        return message

    def _adapt_call(self, call: object) -> None:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict):
            raise InputMismatch("a message's tool_calls holds something that is not a call of a function")
        arguments = function.get("arguments")
        if not self.reads_objects:
            function["arguments"] = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
        elif isinstance(arguments, str):
            try:
                function["arguments"] = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                raise InputMismatch("the arguments of a call in tool_calls are not valid JSON") from None

    @cached_property
    def reads_objects(self) -> bool:
        """Whether it takes a call's arguments as an object. A few templates can only paste a string."""

        def text(arguments: object) -> str:
            call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
            answer = {"role": "assistant", "content": "", "tool_calls": [call]}
            return self.attempt([{"role": "user", "content": "?"}, answer], ChatOptions())

        return _WORD in text({"a": _WORD}) or _WORD not in text(json.dumps({"a": _WORD}))

    @cached_property
    def _ignores_tools(self) -> bool:
        """A prompt cannot tell, because a tool's name may be in it as a mere word."""
        function = {"name": _WORD, "description": "?", "parameters": {"type": "object", "properties": {}}}
        tools, question = [{"type": "function", "function": function}], {"role": "user", "content": "?"}
        with suppress(Exception):  # a template can raise anything that Python can
            return _WORD not in self._render(messages=[question], tools=tools, add_generation_prompt=True)
        return False

    def _reads_parts(self, role: object) -> bool:
        return self._roles_with_parts.get(str(role), self._roles_with_parts["user"])

    @cached_property
    def _roles_with_parts(self) -> dict[str, bool]:
        question, parts = {"role": "user", "content": "?"}, [{"type": "text", "text": _WORD}]
        found = {}
        for role in ("system", "user", "assistant", "tool"):
            before, after = [question] * (role in ("assistant", "tool")), [question] * (role == "system")
            as_parts, as_text = (
                self.attempt([*before, {"role": role, "content": content}, *after], ChatOptions())
                for content in (parts, _WORD)
            )
            printed = "'type'" in as_parts or '"type"' in as_parts
            if _WORD in as_parts + as_text or role == "user":
                found[role] = _WORD in as_parts and not (printed and _WORD in as_text)
        return found

    def _up_to_the_mark(self, text: str) -> str:
        before, mark, after = text.rpartition(_CONTINUE_HERE.strip())
        if not mark:
            raise InputMismatch(
                f"the chat template of {self.model} drops the last message, so it cannot be continued",
                "leave continue_final_message out",
            )
        # A template that trims the mark's space would have trimmed the message's own.
        return before if after.startswith(" ") else before.rstrip()


def text_of(message: Message) -> str | None:
    """Its content as one string, unless that is more than text."""
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text, content)):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else None


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _to_continue(message: Message) -> Message:
    content = message.get("content")
    if isinstance(content, str):
        return {**message, "content": content + _CONTINUE_HERE}
    if isinstance(content, list) and content and _is_text(content[-1]):
        last = {**content[-1], "text": content[-1]["text"] + _CONTINUE_HERE}
        return {**message, "content": [*content[:-1], last]}
    raise InputMismatch("continue_final_message is set, but the last message does not end with text")
