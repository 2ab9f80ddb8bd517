"""Other ways to say a chat that OpenAI's API allows and a template refuses. None loses any of its text."""

import hashlib
import itertools
from dataclasses import replace
from typing import TypeAlias

from aotc.errors import InputMismatch
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.io.chat.template import ChatTemplate, Message, text_of

Worded: TypeAlias = tuple[list[Message], ChatOptions]
_ID_LENGTH = 9


def _one_instruction(messages: list[Message], options: ChatOptions) -> Worded:
    """Many templates take one system message at most."""
    leading = list(itertools.takewhile(lambda m: m["role"] == "system", messages))
    texts = list(map(text_of, leading))
    if len(leading) < 2 or None in texts:
        return messages, options
    content = "\n\n".join(filter(None, texts))
    return [{**leading[0], "content": content}, *messages[len(leading) :]], options


def _described_tools(messages: list[Message], options: ChatOptions) -> Worded:
    """gpt-oss's template needs a description of each function."""
    declared = [
        {**tool, "function": {**tool["function"], "description": tool["function"].get("description") or ""}}
        for tool in options.declared or ()
    ]
    return messages, replace(options, declared=declared or None)


def _text_as_reasoning(messages: list[Message], options: ChatOptions) -> Worded:
    """That template takes reasoning or text before a call, although its model writes both."""

    def joined(message: Message) -> Message:
        if not (message.get("tool_calls") and message.get("thinking") and (text := text_of(message))):
            return message
        reasoning = f"{message['thinking']}\n\n{text}"
        return {**message, "content": "", "thinking": reasoning, "reasoning_content": reasoning}

    return list(map(joined, messages)), options


def _short_ids(messages: list[Message], options: ChatOptions) -> Worded:
    """Mistral's templates take only nine letters or digits as the id of a call."""

    def shortened(holder: Message, key: str) -> Message:
        id = holder.get(key)
        if not isinstance(id, str) or (len(id) == _ID_LENGTH and id.isalnum()):
            return holder
        return {**holder, key: hashlib.sha256(id.encode(errors="replace")).hexdigest()[:_ID_LENGTH]}

    def renamed(message: Message) -> Message:
        if isinstance(calls := message.get("tool_calls"), list):
            message = {**message, "tool_calls": [shortened(call, "id") for call in calls]}
        return shortened(message, "tool_call_id")

    return list(map(renamed, messages)), options


def render_reworded(template: ChatTemplate, messages: list[Message], options: ChatOptions) -> str:
    """The text of adapted messages. Only if the template refuses them are they reworded, step by step."""
    try:
        return template.render(messages, options)
    except InputMismatch as error:
        refusal = error
    worded = messages, options
    for reword in (_one_instruction, _described_tools, _text_as_reasoning, _short_ids):
        before, worded = worded, reword(*worded)
        try:
            if worded != before:
                return template.render(*worded)
        except InputMismatch as error:
            refusal = error
    raise refusal
