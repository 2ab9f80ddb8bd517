"""What every model that generates tokens offers: `generate`, `stream` and `astream`."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias

import torch

from aotc.errors import InputMismatch, UsageError
from aotc.hf.tokenizer_record import has_tokenizer
from aotc.runtime.closing import Closable
from aotc.runtime.engine.client import Client, Reply
from aotc.runtime.engine.reader import Prepared, Reader
from aotc.runtime.engine.request import Inputs, Request
from aotc.runtime.execute.inference import refuse_autocast
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.io.chat.template import is_chat
from aotc.runtime.io.completion import Completion
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.io.text_stream import TextStream
from aotc.runtime.sampling.config import GenerationConfig
from aotc.runtime.sampling.grammar import Vocabulary, lark_expression, read_vocabulary
from aotc.runtime.sampling.params import SamplingParams

if TYPE_CHECKING:
    import asyncio

    from aotc.runtime.engine.driver import Driver


class Prompted(NamedTuple, Generic[Inputs]):
    """The request for one prompt of a call, that prompt's length, and whether it is text and a chat."""

    request: Request[Inputs]
    tokens: int
    is_text: bool
    is_chat: bool


# Gives what a stream yields for one part of an answer.
_Form: TypeAlias = Callable[[Completion], Sequence[object]]


class Generative(Closable, ABC, Generic[Inputs]):
    """A model that continues or answers prompts. Its family turns a call into requests."""

    device: torch.device
    vocab_size: int

    def generate(
        self,
        prompts: object = None,
        max_new_tokens: int | None = None,
        *,
        details: bool = False,
        **options: Any,
    ) -> Any:
        """The answer to one prompt, or to each of a list: new ids for ids, and text for text or messages.

        `options`, such as `temperature` and `stop`, override the model's generation config. With `details`,
        each answer is a `Completion`.
        """
        chat = ChatOptions.take(options)
        prompted, single = self._requests_of(prompts, {**options, "max_new_tokens": max_new_tokens}, chat)
        prepared = [self._prepared(each, details, chat) for each in prompted]
        replies = self.client().complete([each.request for each in prepared])
        answers = [Reader(*pair).read() for pair in zip(prepared, replies, strict=True)]
        results = [
            answer if details else answer.text if each.is_text else answer.token_ids
            for each, answer in zip(prompted, answers, strict=True)
        ]
        return results[0] if single else results

    def stream(
        self,
        prompt: object = None,
        max_new_tokens: int | None = None,
        *,
        details: bool = False,
        **options: Any,
    ) -> Iterator[Any]:
        """Yields the answer to one prompt as it is made. It takes what `generate` takes."""
        prepared, form = self._prepare_stream(prompt, max_new_tokens, details, options)
        return _follow(self.client(), prepared, form)

    async def astream(
        self,
        prompt: object = None,
        max_new_tokens: int | None = None,
        *,
        details: bool = False,
        **options: Any,
    ) -> AsyncIterator[Any]:
        """`stream` for `async for`. Other threads do the work, so the event loop is free meanwhile."""
        import asyncio

        if self._rank.group is not None:
            # Ranks must add their requests between the same steps, which threads would leave to chance.
            for item in self.stream(prompt, max_new_tokens, details=details, **options):
                yield item
                await asyncio.sleep(0)
            return
        refuse_autocast(self.device)
        prepared, form = await asyncio.to_thread(
            self._prepare_stream, prompt, max_new_tokens, details, options
        )
        feed = self._driver().submit(prepared)
        try:
            async for part in feed:
                for item in form(part):
                    yield item
        finally:
            feed.abort()
        self.client().warn_if_cut_short([feed.reply], stacklevel=3)

    def prepare_request(
        self, prompt: object, max_new_tokens: int | None = None, **options: Any
    ) -> Prepared[Inputs]:
        """Does all for one prompt that needs no engine. Any thread may call it, and a `Driver` runs it."""
        return self._prepare_stream(prompt, max_new_tokens, True, options)[0]

    def encode(self, text: object, chat: bool = False, **options: Any) -> list[int]:
        """The token ids of a string or of messages. With `chat`, a string is one message from the user.

        `options` are those that go to the chat template, such as `tools`.
        """
        return self._encode(text, ChatOptions.only({**options, "chat": chat}))

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, which is read when it is first needed."""
        return self._tokenizer

    def token_bytes(self, token: int) -> bytes:
        """The bytes that one token stands for, which may be part of a character or a special token's name."""
        if self._vocabulary is None:
            return self._tokenizer.decode([token], frozenset([token])).encode()
        return self._vocabulary.token_bytes(token)

    @abstractmethod
    def client(self) -> Client[Inputs]:
        """What a call runs its requests through."""

    @abstractmethod
    def _requests_of(
        self, prompts: object, options: dict[str, Any], chat: ChatOptions
    ) -> tuple[list[Prompted[Inputs]], bool]:
        """Checks a call. Gives a request for each prompt, and whether there was a single prompt."""

    def _encode(self, text: object, chat: ChatOptions) -> list[int]:
        if is_chat(text):
            return self._tokenizer.encode_chat(text, options=chat)
        if not isinstance(text, str):
            raise InputMismatch(
                f"cannot encode a {type(text).__name__}", "pass a string or a list of messages"
            )
        if chat.wraps_text:
            return self._tokenizer.encode_chat([{"role": "user", "content": text}], options=chat)
        chat.refuse_for_raw_prompt()
        return self._tokenizer.encode(text)

    @cached_property
    def _config(self) -> GenerationConfig:
        return GenerationConfig.read(self._rank.files)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._rank.files)

    @cached_property
    def _vocabulary(self) -> Vocabulary | None:
        return read_vocabulary(self._tokenizer.backend, self.vocab_size, self._config.end_tokens())

    @cached_property
    def _drivers(self) -> "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Driver[Inputs]]":
        return weakref.WeakKeyDictionary()

    def _driver(self) -> "Driver[Inputs]":
        import asyncio

        from aotc.runtime.engine.driver import Driver

        loop = asyncio.get_running_loop()
        if loop not in self._drivers:
            self._drivers[loop] = Driver(self.client())
        return self._drivers[loop]

    def _prepare_stream(
        self, prompt: object, max_new_tokens: int | None, details: bool, options: dict[str, Any]
    ) -> tuple[Prepared[Inputs], _Form]:
        chat = ChatOptions.take(options)
        prompted, _ = self._requests_of(prompt, {**options, "max_new_tokens": max_new_tokens}, chat)
        if len(prompted) != 1:
            raise InputMismatch(f"stream takes one prompt, not {len(prompted)}", "use generate for several")
        form = _as_details if details else _as_text if prompted[0].is_text else _as_ids
        return self._prepared(prompted[0], details, chat), form

    def _prepared(self, prompted: Prompted[Inputs], details: bool, chat: ChatOptions) -> Prepared[Inputs]:
        """Adds to a request what needs the tokenizer: its grammar, and how its answer is read."""
        request, params = prompted.request, prompted.request.params
        _check_options(params, details, self.vocab_size)
        expression, reply = lark_expression(params), None
        if not prompted.is_chat:
            chat.refuse_for_raw_prompt()
        elif details or expression or chat.must_call:
            reply = self._tokenizer.chat.reply(request.prompt, chat)
        kept = reply.kept if reply else frozenset()
        # An answer's text would never show a special token that a stop string names.
        if ends := tuple(self._special_ids[stop] for stop in params.stop if stop in self._special_ids):
            params = replace(
                params, eos_token_id=params.eos_token_id + ends, stop_token_ids=params.stop_token_ids + ends
            )
            request = replace(request, params=params)
        new_text: Callable[[], TextStream] | None = None
        if lark := reply.grammar(expression) if reply else expression and f"start: {expression}":
            name = "tools" if chat.tools else "regex" if params.json_schema is None else "json_schema"
            if params.forced_bos_token_id and len(request.prompt) == 1:
                raise UsageError(
                    f"{name} and forced_bos_token_id both decide the first token",
                    "pass forced_bos_token_id=None",
                )
            vocabulary = self._vocabulary_for(name)
            request = replace(request, grammar=vocabulary.grammar(lark, name))
            # An end token is no part of the match, even if it has text.
            decode, skipped = partial(vocabulary.decode, kept=kept), set(params.eos_token_id) - kept
            new_text = partial(TextStream, decode, ("\ufffd",), skipped)
        elif prompted.is_text or params.stop or (details and self._has_tokenizer):
            new_text = partial(self._tokenizer.new_stream, kept)
        if params.stop:
            request = replace(request, new_text=new_text)
        if not (details or prompted.is_text):
            return Prepared(request, prompted.tokens, None)
        # Without details, calls could only be lost, so they stay in the text.
        splitter = reply.splitter if reply and (details or not chat.tools) else None
        return Prepared(request, prompted.tokens, new_text, splitter)

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        backend = self._tokenizer.backend
        added = backend.get_added_tokens_decoder() if backend else {}
        return {token.content: id for id, token in added.items() if token.special}

    def _vocabulary_for(self, option: str) -> Vocabulary:
        if self._vocabulary is None:
            raise UsageError(
                f"{option} needs the bytes of each token, and this model's tokenizer does not state them",
                "use a model whose tokenizer is byte-level, or falls back to bytes",
            )
        return self._vocabulary

    @cached_property
    def _has_tokenizer(self) -> bool:
        return self._rank.files is not None and has_tokenizer(self._rank.files)


def _check_options(params: SamplingParams, details: bool, vocab_size: int) -> None:
    if not details and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise UsageError("log-probabilities come only with an answer's details", "pass details=True")
    for name, tokens in (("logit_bias", dict(params.logit_bias)), ("stop_token_ids", params.stop_token_ids)):
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise InputMismatch(
                    f"{name} holds {token}, but the token ids of the vocabulary are 0 to {vocab_size - 1}",
                    "use this model's own tokenizer",
                )


def _follow(client: Client[Inputs], prepared: Prepared[Inputs], form: _Form) -> Iterator[object]:
    reply = Reply()
    reader = Reader(prepared, reply)
    for _ in client.follow(prepared.request, reply):
        if reader.has_news():
            yield from form(reader.read())
    if not reader.done:
        yield from form(reader.read())


def _as_details(part: Completion) -> Sequence[Completion]:
    return (part,)


def _as_text(part: Completion) -> Sequence[str]:
    return (part.text,) if part.text else ()


def _as_ids(part: Completion) -> Sequence[int]:
    return part.token_ids
