"""A model's side of a chat: the prompt for some messages, and the format of the answer to it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from aotc.errors import InputMismatch, UsageError
from aotc.runtime.io.chat import channels
from aotc.runtime.io.chat.calls import CallSyntax
from aotc.runtime.io.chat.control_tokens import ControlTokens
from aotc.runtime.io.chat.learning import learn_calls
from aotc.runtime.io.chat.marked import MarkedReply, reasoning_markers
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.io.chat.replies import Reply
from aotc.runtime.io.chat.rewordings import render_reworded
from aotc.runtime.io.chat.template import ChatTemplate, Message

if TYPE_CHECKING:
    import numpy as np
    import tokenizers

# More tokens than any marker of reasoning and its white space take.
_PROMPT_END = 24
_IMAGE_MARK = re.compile("image|vision|img", re.IGNORECASE)


class Chat:
    """`for_tools` is `template` unless the model has a second one. `decode` is the tokenizer's."""

    def __init__(
        self,
        template: ChatTemplate,
        for_tools: ChatTemplate,
        added: Mapping[int, "tokenizers.AddedToken"],
        control: ControlTokens,
        decode: Callable[[Sequence[int], frozenset[int]], str],
    ) -> None:
        self._template, self._for_tools, self._control, self._decode = template, for_tools, control, decode
        self._special = {token.content: number for number, token in added.items() if token.special}
        bracketed = {t.content: n for n, t in added.items() if t.content[:1] + t.content[-1:] == "<>"}
        self._tags = bracketed | self._special
        self._image_marks = {tag for tag in self._tags if _IMAGE_MARK.search(tag)}
        self._markers = reasoning_markers(template.source)
        self._has_channels = channels.has_channels(template.source, self._special)

    def encode(
        self,
        messages: Sequence[Mapping[str, object]],
        options: ChatOptions,
        rewrite: Callable[[str], str] | None = None,
    ) -> list[int]:
        """The ids of the prompt. Control tokens in the caller's text stay text."""
        template, control = self._for_tools if options.declared else self._template, self._control
        spared = self._image_marks if options.marks_images else ()
        disarmed = [self._disarm(message, spared) for message in template.adapt(messages)]
        options = replace(
            options, declared=control.disarm(options.declared), variables=control.disarm(options.variables)
        )
        try:
            text = render_reworded(template, disarmed, options)
        except InputMismatch as error:
            raise InputMismatch(control.restore(error.message), error.hint) from None
        return control.encode(rewrite(text) if rewrite else text)

    def reads(self, variable: str) -> bool:
        """Whether the template names this variable."""
        return variable in self._template.source

    def reply(self, prompt: "Sequence[int] | np.ndarray", options: ChatOptions) -> Reply | None:
        """How to read the answer to `prompt`, unless it can only be text."""
        if self._has_channels:
            return channels.ChannelReply(options, self._tags, self._ids_in("".join(channels.MARKERS)))
        calls = self._calls if options.tools else None
        if options.tools and calls is None:
            raise UsageError(
                f"tools cannot be used with {self._template.model}: its chat template writes no calls "
                "in a form that aotc can read",
                "leave tools out, or use a model that was trained to call them",
            )
        if calls is None and self._markers is None:
            return None
        kept = self._reasoning_ids | (self._call_ids if calls else frozenset())
        end = self._decode([int(token) for token in prompt[-_PROMPT_END:]], kept)
        return MarkedReply(self._markers, calls, options, end, self._tags, kept)

    def _disarm(self, message: Message, spared: Collection[str]) -> Message:
        # An answer that came back as text has its markers in it, and templates look for them there.
        if message["role"] == "assistant" and self._control.occur_in(message):
            own = "".join(self._markers or ()) + (self._calls.literals if self._calls else "")
            spared = {*spared, *(token for token in self._control.ordinary if token in own)}
        return self._control.disarm(message, spared)

    @cached_property
    def _calls(self) -> CallSyntax | None:
        return learn_calls(self._for_tools, self._markers.close if self._markers else "")

    @cached_property
    def _reasoning_ids(self) -> frozenset[int]:
        return self._ids_in("".join(self._markers or ()))

    @cached_property
    def _call_ids(self) -> frozenset[int]:
        return self._ids_in(self._calls.literals if self._calls else "")

    def _ids_in(self, text: str) -> frozenset[int]:
        return frozenset(number for token, number in self._tags.items() if token in text)
