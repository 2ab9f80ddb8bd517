"""The decoder that `aotc.load` returns for a multimodal checkpoint whose towers were not built."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from aotc.errors import InputMismatch
from aotc.hf.processor_files import processor_template
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.tasks.decoder import inputs
from aotc.runtime.tasks.decoder.model import Decoder

# A processor marks the tokens of images with these, and gives zeros for text.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class TextOnly(Decoder):
    """A decoder that uses its processor's chat template, and takes the processor's tensors for text."""

    def __call__(self, *args: Any, **others: Any) -> Any:
        """As a decoder's."""
        for name in _TOKEN_TYPES:
            if others.get(name) is not None and not inputs.integers(others[name], name, 2).any():
                del others[name]
        return super().__call__(*args, **others)

    def _encode(self, text: object, chat: ChatOptions) -> list[int]:
        if chat.wraps_text and isinstance(text, str):
            text = [{"role": "user", "content": text}]
        if inputs.is_chat(text) and self.template_needs_parts:
            text = [_in_parts(message) for message in text]
        return super()._encode(text, chat)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        files = self._rank.files
        return Tokenizer(files, processor_template(files) if files else None)

    @cached_property
    def template_needs_parts(self) -> bool:
        """Whether the chat template looks only for parts in a message, and so drops or refuses a string."""
        tokenizer, word = self._tokenizer, "zebra"
        with suppress(InputMismatch):
            chat = tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": word}]))
            return tokenizer.decode(tokenizer.encode(word, add_special_tokens=False)).strip() not in chat
        return True


def _in_parts(message: object) -> object:
    if isinstance(message, Mapping) and isinstance(message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message
