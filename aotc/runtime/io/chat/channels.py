"""Answers in gpt-oss's harmony format: messages, each with a header that says what it is.

A model orders the fields of a call's header otherwise than its template does, so this is not learnt.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from aotc.runtime.io.chat.arguments import DECODER
from aotc.runtime.io.chat.calls import ToolCall, new_call
from aotc.runtime.io.chat.lark import ANY_TEXT, Lark
from aotc.runtime.io.chat.options import TOOL_NAME, ChatOptions
from aotc.runtime.io.chat.replies import Parts

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
MARKERS = (START, CHANNEL, MESSAGE, END, "<|constrain|>")
_RECIPIENT = re.compile(rf"\bto=(functions\.)?({TOOL_NAME})")
_BOUNDARY = re.compile(f"({re.escape(START)}|{re.escape(END)}|{re.escape(MESSAGE)})")


def has_channels(template: str, tags: Mapping[str, int]) -> bool:
    """Whether the source of a chat template writes this format, with each marker as one token."""
    return all(marker in template and marker in tags for marker in (START, CHANNEL, MESSAGE, END))


@dataclass(frozen=True)
class ChannelReply:
    """The prompt ends inside the header of the answer's first message, unless it continues a text."""

    options: ChatOptions
    tags: Mapping[str, int]
    kept: frozenset[int]

    def splitter(self) -> "_Splitter":
        return _Splitter(self.options)

    def grammar(self, answer: str | None) -> str | None:
        options, lark = self.options, Lark(self.tags)
        if not (answer or options.must_call or any(tool.strict for tool in options.tools)):
            return None
        text = lark.rule(answer or ANY_TEXT)
        if options.continues:
            return lark.grammar(text)
        choices = [] if options.must_call else [f"{lark.literal(f'{CHANNEL}final{MESSAGE}')} {text}"]
        for tool in options.tools:
            header = f"{CHANNEL}commentary to=functions.{tool.name} <|constrain|>json{MESSAGE}"
            choices.append(f"{lark.literal(header)} {lark.json(tool.parameters)}")
        reasoning = (
            f"{lark.literal(f'{CHANNEL}analysis{MESSAGE}')} {lark.text_through(f'{END}{START}assistant')}"
        )
        return lark.grammar(f"({reasoning})? {lark.rule(' | '.join(choices))}")


class _Splitter:
    """Markers are single tokens, so no piece of text ends inside one."""

    def __init__(self, options: ChatOptions) -> None:
        self._options = options
        self._header, self._in_body = "", options.continues
        self._body = ""  # Only that of a message to a tool.
        self._calls: list[ToolCall] = []
        self._begun: set[str] = set()
        self._is_new = True

    def feed(self, text: str) -> Parts:
        out = {"text": "", "reasoning": ""}
        for piece in filter(None, _BOUNDARY.split(text)):
            if piece in (START, END):
                self._add(out, "text", self._end_message())
            elif not self._in_body:
                self._in_body = piece == MESSAGE
                self._header += "" if self._in_body else piece
            elif _RECIPIENT.search(self._header):
                self._body += piece
            else:
                self._add(out, "reasoning" if f"{CHANNEL}analysis" in self._header else "text", piece)
        return Parts(out["text"], out["reasoning"])

    def finish(self) -> Parts:
        out = {"text": ""}
        self._add(out, "text", self._end_message())
        return Parts(out["text"], "", tuple(self._calls if self._options.parallel else self._calls[:1]))

    def _add(self, out: dict[str, str], part: str, text: str) -> None:
        if text:
            out[part] += "\n" * (self._is_new and part in self._begun) + text
            self._begun.add(part)
            self._is_new = False

    def _end_message(self) -> str:
        """Returns what the message held back, if that is no call."""
        header, body, in_body = self._header, self._body, self._in_body
        self._header, self._body, self._in_body, self._is_new = "", "", False, True
        recipient = _RECIPIENT.search(header)
        if not in_body:  # A model that ignores the format has written its answer where a header belongs.
            return "" if recipient or CHANNEL in header or "assistant".startswith(header) else header
        if recipient and recipient[1] and self._options.tools:
            try:
                self._calls.append(new_call(recipient[2], DECODER.decode(body)))
            except (ValueError, RecursionError):
                return body
            return ""
        return body
