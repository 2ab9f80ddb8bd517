"""Turns text and chats into token ids and back, as transformers does, without importing it."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aotc.bundle.errors import InputMismatch, UsageError
from aotc.runtime.chat_template import compile_template

if TYPE_CHECKING:
    from aotc.bundle.source import ModelFiles

# What `clean_up_tokenization_spaces` replaces, in transformers' order.
_TIDY = {
    " .": ".",
    " ?": "?",
    " !": "!",
    " ,": ",",
    " ' ": "'",
    " n't": "n't",
    " 'm": "'m",
    " 's": "'s",
    " 've": "'ve",
    " 're": "'re",
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """A model's tokenizer.json, with the special tokens and the chat template of its other files."""

    def __init__(self, files: "ModelFiles | None") -> None:
        path = files.find("tokenizer.json") if files else None
        if files is None or path is None:
            raise UsageError(
                f"{files.name if files else 'this model'} has no tokenizer.json, so it cannot use text",
                "pass token ids, or save the tokenizer beside config.json with save_pretrained",
            )
        import tokenizers

        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise UsageError(f"cannot read {path}: {error}", "download or save the tokenizer again") from None
        # Saved along with a tokenizer that was last used with them, but off in transformers unless asked for.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._files = files
        self._config = files.json("tokenizer_config.json") or {}
        if "added_tokens_decoder" not in self._config:
            self._config = {**self._config, **(files.json("special_tokens_map.json") or {})}
        self._special = {
            name: _content(value)
            for name, value in self._config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self._add_missing_tokens()
        self._tokenizer.encode_special_tokens = bool(self._config.get("split_special_tokens"))
        self._truncating: dict[int | None, Any] = {None: self._tokenizer}
        is_bpe = isinstance(self._tokenizer.model, tokenizers.models.BPE)
        self._tidy = bool(self._config.get("clean_up_tokenization_spaces")) and not is_bpe

    def _add_missing_tokens(self) -> None:
        """Adds the tokens that only the config names, in transformers' order, which fixes their ids."""
        from tokenizers import AddedToken

        listed = sorted(self._config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
        tokens = [
            AddedToken(token["content"], **{flag: token[flag] for flag in _TOKEN_FLAGS if flag in token})
            for _, token in listed
        ]
        extra = (
            self._config.get("extra_special_tokens") or self._config.get("additional_special_tokens") or []
        )
        names = [
            *self._special.values(),
            *map(_content, extra.values() if isinstance(extra, dict) else extra),
        ]
        tokens += [AddedToken(name, special=True) for name in names]
        present = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        if missing := [token for token in tokens if token.content not in present]:
            self._tokenizer.add_tokens(missing)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`."""
        _check_unicode(text)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    @property
    def max_length(self) -> int | None:
        """The length that the tokenizer's own files say to truncate to."""
        length = self._config.get("model_max_length")
        # transformers saves 1e30 for none.
        return length if isinstance(length, int) and 0 < length < 1 << 31 else None

    def encode_truncated(self, texts: Sequence[str | tuple[str, ...]], limit: int | None) -> list[Any]:
        """The `ids` and `type_ids` of each text or pair of texts, cut to `limit` tokens."""
        for text in texts:
            _check_unicode("".join(text) if isinstance(text, tuple) else text)
        if limit is not None and limit not in self._truncating:
            # Truncation is a setting of the tokenizer, which other threads are using.
            tokenizer = copy.copy(self._tokenizer)
            tokenizer.encode_special_tokens = self._tokenizer.encode_special_tokens  # A copy forgets it.
            tokenizer.enable_truncation(limit, direction=self._config.get("truncation_side", "right"))
            self._truncating[limit] = tokenizer
        return self._truncating[limit].encode_batch(texts)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of `messages` in the chat template, up to where the assistant's answer starts."""
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InputMismatch(
                "a chat message has no role", 'pass messages such as {"role": "user", "content": "Hello"}'
            )
        template = self._template
        try:
            # A template comes from the model's author, so it gets plain data, not the caller's objects.
            given = [
                {key: value for key, value in message.items() if value is not None} for message in messages
            ]
            plain = json.loads(json.dumps(given, default=lambda value: f"<{type(value).__name__}>"))
            text = template.render(
                messages=plain, tools=None, documents=None, add_generation_prompt=True, **self._special
            )
        except Exception as error:  # a template can raise anything that Python can
            raise InputMismatch(
                f"the chat template of {self._files.name} refused these messages: {error}",
                "check the roles, their order, and that each message has content",
            ) from None
        return self.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        if self._tidy:
            for spaced, joined in _TIDY.items():
                text = text.replace(spaced, joined)
        return text

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Yields parts of the text as `ids` come. Joined, they are what `decode` gives.

        One case differs. Where a run of byte-fallback tokens is not UTF-8, `decode` loses all of the run, and
        a stream has yielded its first whole characters.
        """
        window: list[int] = []
        given = 0  # tokens at the start of the window, whose text is out already
        shown = ""
        for token in ids:
            window.append(int(token))
            text = self.decode(window)
            # A character may be spread over several tokens, and tidying may yet take a space away.
            unsettled = text.endswith("\ufffd") or (
                self._tidy and text.endswith((" ", "'", " n", "'v", "'r"))
            )
            if len(text) > len(shown) and not unsettled:
                yield text[len(shown) :]
                # A token's text depends on what precedes it, so the last part stays as context.
                window = window[given:]
                given, shown = len(window), self.decode(window)
        if rest := self.decode(window)[len(shown) :]:
            yield rest

    @cached_property
    def _template(self) -> Any:
        path = self._files.find("chat_template.jinja")
        source = path.read_text(encoding="utf-8-sig") if path else self._config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not source:
            raise UsageError(
                f"{self._files.name} has no chat template",
                "pass plain text without chat, or use an instruct model",
            )
        return compile_template(source, self._files.name)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputMismatch(
            f"the text is not valid Unicode at character {error.start}", "decode it as UTF-8 first"
        ) from None


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
