"""Turns text and chats into token ids and back, as AutoTokenizer does.

With the files that the build had, it works from the build's record and does not import transformers.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from aotc.errors import InputMismatch, UsageError
from aotc.hf.auto_tokenizer import SAVE_HINT, backend_of, describe, make_tokenizer, tidy_spaces
from aotc.hf.files import ModelFiles
from aotc.hf.tokenizer_record import has_tokenizer, read_record, tokenizer_digest
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.io.chat.template import ChatTemplate
from aotc.runtime.io.text_stream import TextStream
from aotc.runtime.locks import new_lock

if TYPE_CHECKING:
    import tokenizers
    from transformers import PreTrainedTokenizerBase

    from aotc.runtime.io.chat.chat import Chat

# A character may be spread over several tokens, and tidying may yet take a space away.
_UNFINISHED = ("\ufffd",)
_UNTIDIED = (" ", "'", " n", "'v", "'r")
# Past this many characters a text is encoded as a batch, which lets other threads run meanwhile.
_LONG_TEXT = 10_000


class Encoded(NamedTuple):
    """The tokens of a text or of a pair of texts. `type_ids` is None if the tokenizer gives none."""

    ids: list[int]
    type_ids: list[int] | None


class Tokenizer:
    """A model's tokenizer. Threads may share it.

    `chat_template` replaces the tokenizer's. `lower_case` is sentence-transformers' `do_lower_case`.
    """

    def __init__(
        self, files: ModelFiles | None, chat_template: str | None = None, lower_case: bool = False
    ) -> None:
        if files is None or not has_tokenizer(files):
            name = files.name if files else "this model"
            raise UsageError(
                f"{name} has no tokenizer.json or other tokenizer, so it cannot use text", SAVE_HINT
            )
        import tokenizers

        self._files, self._lower_case = files, lower_case
        # A call sets the truncation of transformers' tokenizer.
        self._lock = new_lock()
        recorded = read_record(files)
        self._settings = recorded[0] if recorded else describe(self._theirs)
        if not recorded and not self._settings.python_encode:
            _warn_of_slow_start(files)
        backend = tokenizers.Tokenizer.from_str(recorded[1]) if recorded else backend_of(self._theirs)
        # By the length to which each truncates. A tokenizer that is all Python has none.
        self._backends: dict[int | None, tokenizers.Tokenizer] = {}
        if backend:
            backend.encode_special_tokens = self._settings.split_special_tokens
            if lower_case:
                _lower_first(backend)
            self._backends[None] = backend
        self._template_source = chat_template or self._settings.chat_template
        self.gives_mask, self.padding_side = self._settings.gives_mask, self._settings.padding_side
        self.gives_token_types = self._settings.gives_token_types
        self.max_length, self.special_ids = self._settings.max_length, self._settings.special_ids

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`."""
        _check_unicode(text)
        if self._settings.python_encode:
            return self._encode_in_python([text], add_special_tokens=add_special_tokens).ids
        if len(text) > _LONG_TEXT:
            return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_truncated(self, texts: Sequence[str | tuple[str, ...]], limit: int | None) -> list[Encoded]:
        """Each text or pair of texts, cut to `limit` tokens."""
        for text in texts:
            _check_unicode("".join(text) if isinstance(text, tuple) else text)
        if self._settings.python_encode:
            options = {"truncation": limit is not None, "max_length": limit}
            return [self._encode_in_python(t if isinstance(t, tuple) else [t], **options) for t in texts]
        if limit is not None and limit not in self._backends:
            # Truncation is a setting of the backend, which other threads are using.
            backend = copy.copy(self._backend)
            backend.encode_special_tokens = self._settings.split_special_tokens  # A copy forgets it.
            backend.enable_truncation(limit, direction=self._settings.truncation_side)
            self._backends[limit] = backend
        has_types = self._settings.gives_token_types
        encoded = self._backends[limit].encode_batch(texts)
        return [Encoded(each.ids, each.type_ids if has_types else None) for each in encoded]

    def encode_whole(self, text: str, pair: str | None = None) -> "tokenizers.Encoding":
        """Every token of a text or of a pair of texts, with its characters and its word."""
        _check_unicode(text + (pair or ""))
        if self._settings.python_encode:
            raise UsageError(
                f"the tokenizer of {self._files.name} does not say where in a text each token lies",
                "call the model on the tokenizer's output",
            )
        return self._backend.encode(text, pair)

    def special_id(self, role: str) -> int | None:
        """The id of the special token that has this role, such as `pad_token`, if there is one."""
        if role not in self._settings.special_tokens:
            return None
        if self._settings.python_encode:
            return getattr(self._theirs, f"{role}_id")
        return self._backend.token_to_id(self._settings.special_tokens[role])

    @cached_property
    def marks_subwords(self) -> bool:
        """Whether a token says that it continues a word, as WordPiece's `##` does."""
        model = None if self._settings.python_encode else self._backend.model
        return bool(getattr(model, "continuing_subword_prefix", None))

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, object]],
        rewrite: Callable[[str], str] | None = None,
        options: ChatOptions | None = None,
    ) -> list[int]:
        """The ids of `messages` in the chat template, up to where the assistant's answer starts.

        `rewrite` changes the template's text before that is encoded, as a processor of images does.
        """
        return self.chat.encode(messages, options or ChatOptions(), rewrite)

    @cached_property
    def chat(self) -> "Chat":
        """The chat template, and what it says of the model's answers."""
        from aotc.runtime.io.chat.chat import Chat
        from aotc.runtime.io.chat.control_tokens import ControlTokens

        if not self._template_source:
            raise UsageError(
                f"{self._files.name} has no chat template",
                "pass plain text without chat, or use an instruct model",
            )
        template, second = self._template(self._template_source), self._settings.tool_template
        backend = None if self._settings.python_encode else self._backend
        encode = partial(self.encode, add_special_tokens=False)
        source = self._template_source + (second or "")
        control = ControlTokens(self._added, source, backend, encode)
        return Chat(
            template, self._template(second) if second else template, self._added, control, self.decode
        )

    def decode(self, ids: Sequence[int], kept: frozenset[int] = frozenset()) -> str:
        """The text of `ids`, without special tokens other than those `kept`."""
        if kept:
            ids = [token for token in ids if token in kept or token not in self._skipped]
        if self._settings.python_decode:
            return self._decode_in_python(ids, not kept)
        text = self._backend.decode(ids, skip_special_tokens=not kept)
        return tidy_spaces(text) if self._settings.tidies_spaces else text

    def new_stream(self, kept: frozenset[int] = frozenset()) -> TextStream:
        """Gives parts of the text as ids come. Joined, they are what `decode` gives.

        One case differs. Where a run of byte-fallback tokens is not UTF-8, `decode` loses all of the run, and
        a stream has given its first whole characters.
        """
        if self._settings.python_decode:
            tidies, skipped = self._theirs.clean_up_tokenization_spaces, frozenset[int]()
        else:
            tidies, skipped = self._settings.tidies_spaces, self._skipped - kept if kept else self._skipped
        decode = partial(self.decode, kept=kept) if kept else self.decode
        return TextStream(decode, (*_UNFINISHED, *_UNTIDIED) if tidies else _UNFINISHED, skipped)

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Yields the parts of a new stream as `ids` come."""
        return self.new_stream().follow(ids)

    @property
    def backend(self) -> "tokenizers.Tokenizer | None":
        """The tokenizer of the `tokenizers` library, which one that is all Python lacks."""
        return self._backends.get(None)

    def _encode_in_python(self, parts: Sequence[str], **options: object) -> Encoded:
        theirs = self._theirs
        try:
            with self._lock:
                encoded = theirs(*parts, verbose=False, **options)
        except Exception as error:  # transformers raises whatever a tokenizer's class does
            raise InputMismatch(
                f"the tokenizer of {self._files.name} refused this text: {error}", "pass token ids"
            ) from error
        return Encoded(encoded["input_ids"], encoded.get("token_type_ids"))

    def _decode_in_python(self, ids: Sequence[int], skip_special: bool) -> str:
        try:
            with self._lock:
                return str(self._theirs.decode(list(ids), skip_special_tokens=skip_special))
        except (LookupError, ValueError, TypeError) as error:
            raise InputMismatch(
                f"the tokenizer of {self._files.name} cannot decode these ids: {error}",
                "check that the tokenizer belongs to this model",
            ) from error

    def _template(self, source: str) -> ChatTemplate:
        from aotc.runtime.io.chat.sandbox import compile_template

        name = self._files.name
        render = compile_template(source, name).render

        def ours(**given: Any) -> str:
            return render({"documents": None, **self._settings.special_tokens, **given})

        def theirs(messages: object, **given: Any) -> str:
            with self._lock:
                return self._theirs.apply_chat_template(
                    messages, chat_template=source, tokenize=False, **given
                )

        return ChatTemplate(source, theirs if self._settings.python_chat else ours, name)

    @property
    def _backend(self) -> "tokenizers.Tokenizer":
        return self._backends[None]

    @cached_property
    def _theirs(self) -> "PreTrainedTokenizerBase":
        tokenizer = make_tokenizer(self._files)
        if self._lower_case and (backend := backend_of(tokenizer)):
            _lower_first(backend)
        elif self._lower_case:
            getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True
        return tokenizer

    @cached_property
    def _added(self) -> "dict[int, tokenizers.AddedToken]":
        return self.backend.get_added_tokens_decoder() if self.backend else self._theirs.added_tokens_decoder

    @cached_property
    def _skipped(self) -> frozenset[int]:
        return frozenset(number for number, token in self._added.items() if token.special)


def _warn_of_slow_start(files: ModelFiles) -> None:
    """Says nothing if the build had these very files, as another would not help."""
    if files.built and files.built.digest != tokenizer_digest(files):
        warnings.warn(
            f"the bundle has no record of the tokenizer of {files.name}, so each process takes seconds "
            f"to import transformers; to add one, run: {files.built.rebuild}",
            stacklevel=1,
        )


def _lower_first(backend: "tokenizers.Tokenizer") -> None:
    """As a step of the normalizer, which special tokens in a text do not pass through."""
    from tokenizers import normalizers

    given: Any = backend.normalizer  # The stubs do not know that a Sequence has items.
    is_sequence = isinstance(given, normalizers.Sequence)
    steps = list(given) if is_sequence else [given] if given else []
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputMismatch(
            f"the text is not valid Unicode at character {error.start}", "decode it as UTF-8 first"
        ) from None
