"""The encoder-decoder that `aotc.load` returns."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from aotc.errors import Error, InputMismatch, UsageError
from aotc.hf.files import ModelFiles
from aotc.runtime.engine.client import Client
from aotc.runtime.engine.request import Request
from aotc.runtime.execute.outputs import Output
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.io.chat.template import is_chat
from aotc.runtime.io.processors import AudioProcessor
from aotc.runtime.rank import Rank
from aotc.runtime.sampling.config import GenerationConfig
from aotc.runtime.sampling.params import DEFAULT_NEW_TOKENS, is_integer
from aotc.runtime.tasks.decoder.inputs import (
    check_token_ids,
    integers,
    is_empty,
    is_text,
    split_prompts,
)
from aotc.runtime.tasks.generative import Generative, Prompted
from aotc.runtime.tasks.padded import by_name, padded_ids
from aotc.runtime.tasks.seq2seq.batcher import new_client, requests_for
from aotc.runtime.tasks.seq2seq.search import EncodedRow
from aotc.runtime.tasks.seq2seq.steps import EncodedBatch, Stepper
from aotc.runtime.tasks.seq2seq.transcription import Transcription
from aotc.runtime.tasks.seq2seq.whisper import first_timestamp

# Whisper joins the answers of windows, to which these do not apply.
_TEXT_ONLY = ("details", "stop", "stop_token_ids", "logprobs", "prompt_logprobs", "json_schema", "regex")


class Seq2Seq(Generative[EncodedRow]):
    """A compiled encoder-decoder. Threads may share it."""

    def __init__(self, rank: Rank, files: ModelFiles) -> None:
        self._rank, self._files = rank, files
        self.stats, self.manifest, self.device = rank.stats, rank.manifest, rank.device
        self._stepper = Stepper(rank)
        self.max_length, self.input_shape = self._stepper.input_length, self._stepper.input_shape
        self._main, self.vocab_size = self._stepper.main, self._stepper.vocab_size
        self.takes_audio = self._main == "input_features"

    def generate(self, prompts: object = None, max_new_tokens: int | None = None, **options: Any) -> Any:
        """The answer to one prompt, or to each of a list: text for text, and ids for ids or features.

        The options override the model's generation config. In place of `prompts` it takes what the tokenizer
        or processor gives, as keywords.
        """
        if not self.takes_audio:
            return super().generate(prompts, max_new_tokens, **options)
        inputs, _, single = self._inputs(prompts, options, ChatOptions())
        answers = self._transcription(inputs, {**options, "max_new_tokens": max_new_tokens}).complete()
        return answers[0] if single else answers

    def stream(
        self, prompt: object = None, max_new_tokens: int | None = None, **options: Any
    ) -> Iterator[Any]:
        """Yields the answer to one prompt as it becomes certain. It takes what `generate` takes."""
        if not self.takes_audio:
            return super().stream(prompt, max_new_tokens, **options)
        inputs, _, _ = self._inputs(prompt, options, ChatOptions())
        transcription = self._transcription(inputs, {**options, "max_new_tokens": max_new_tokens})
        if len(transcription) != 1:
            raise InputMismatch("stream takes one prompt", "use generate for several")
        return transcription.follow()

    def astream(
        self, prompt: object = None, max_new_tokens: int | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        """`stream` for `async for`."""
        if not self.takes_audio:
            return super().astream(prompt, max_new_tokens, **options)
        return _in_threads(partial(self.stream, prompt, max_new_tokens, **options))

    def client(self) -> Client[EncodedRow]:
        """A new one each time, as calls share no batch."""
        return new_client(self._stepper)

    def transcribe(self, path: str | os.PathLike[str], *, ids: bool = False, **options: object) -> Any:
        """The text of a sound file or, with `ids`, an iterator of its tokens. It takes `generate`'s options.

        A long recording is taken one window at a time, and `max_new_tokens` holds for each.
        """
        if not self.takes_audio:
            raise UsageError(f"{self._files.name} takes text, not sound", "use generate")
        from aotc.runtime.io.sound import read_sound

        features = self._processor(read_sound(path, self._processor.rate))
        tokens = self._transcription({"input_features": features}, options, default_most=None).follow()
        return tokens if ids else self.decode(list(tokens))

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """The eager model's `logits` and `encoder_last_hidden_state`."""
        inputs = by_name((self._main, "attention_mask", "decoder_input_ids"), args, kwargs)
        given, mask = inputs.pop("decoder_input_ids", None), inputs.pop("decoder_attention_mask", None)
        if given is None:
            raise InputMismatch("decoder_input_ids is missing", "pass them, or use generate")
        if mask is not None and not torch.as_tensor(mask).all():
            raise InputMismatch(
                "a compiled encoder-decoder cannot honour padding in decoder_attention_mask",
                "pad on the right and leave the mask out: no token sees those after it",
            )
        ids = integers(given, "decoder_input_ids", 2)
        check_token_ids(ids, "decoder_input_ids", self.vocab_size)
        if self.takes_audio:
            inputs.pop("attention_mask", None)  # Whisper's encoder takes a mask, and does not use it.
        hidden, encoded = self._stepper.encode(inputs)
        longest = self._stepper.context_length
        if len(ids) != len(hidden) or ids.shape[1] > (longest or ids.shape[1]):
            most = f", of up to {longest} tokens" if longest else ""
            raise InputMismatch(
                f"decoder_input_ids has shape {list(ids.shape)}", f"pass {len(hidden)} rows{most}"
            )
        tokens, history = torch.from_numpy(ids).to(self.device), dict[int, torch.Tensor]()
        logits = [self._stepper.step(tokens[:, : at + 1], encoded, history) for at in range(ids.shape[1])]
        output = Output(logits=torch.stack(logits, 1), encoder_last_hidden_state=hidden)
        return tuple(output.values()) if kwargs.get("return_dict") is False else output

    def warmup(self) -> None:
        """Opens every artifact, runs both programs once, and reads any tokenizer and processor."""
        self._rank.open_all()
        with contextlib.suppress(Error):
            _ = self._tokenizer
            if self.takes_audio:
                _ = self._processor
        shape = [size if isinstance(size, int) else 1 for size in self.input_shape]
        self(
            torch.zeros(shape, dtype=torch.float32 if self.takes_audio else torch.long),
            decoder_input_ids=[[0]],
        )

    def decode(self, ids: object) -> str:
        """The text of `ids`, without special tokens or timestamps."""
        array = np.zeros(0, np.int64) if is_empty(ids) else integers(ids, "ids", 1)
        check_token_ids(array, "ids", self.vocab_size)
        return self._tokenizer.decode(list(self._untimed(array.tolist())))

    def text_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Yields the text of `ids` as they come, never splitting a character."""
        return self._tokenizer.decode_stream(self._untimed(ids))

    def _stop(self) -> None:
        self._stepper.close()

    def _encode(self, text: object, chat: ChatOptions) -> list[int]:
        if isinstance(text, str) and not text:
            raise InputMismatch("the prompt is empty", "pass some text")
        return super()._encode(text, chat)

    def _inputs(
        self, prompts: Any, options: dict[str, object], chat: ChatOptions
    ) -> tuple[dict[str, object], dict[int, bool], bool]:
        """The encoder's arguments, whether each row of text is a chat, and whether there was one prompt."""
        main = self._main
        inputs = {name: options.pop(name) for name in (main, "attention_mask") if name in options}
        if prompts is None or isinstance(prompts, Mapping):
            return {**(prompts or {}), **inputs}, {}, False
        if self.takes_audio and isinstance(prompts, str | os.PathLike):
            raise InputMismatch(
                f"{self._files.name} takes sound, not text", "pass a sound file to transcribe"
            )
        if self.takes_audio or inputs:
            single = self.takes_audio and getattr(prompts, "ndim", 0) == 2
            return by_name((main,), [prompts[None] if single else prompts], inputs), {}, single
        prompts, single = split_prompts(prompts)
        texts = {row: chat.wraps_text or is_chat(p) for row, p in enumerate(prompts) if is_text(p)}
        rows = [integers(self._encode(p, chat) if is_text(p) else p, "a prompt", 1).tolist() for p in prompts]
        return dict(padded_ids(rows, max(map(len, rows), default=0), self._files.config)), texts, single

    def _requests_of(
        self, prompts: object, options: dict[str, Any], chat: ChatOptions
    ) -> tuple[list[Prompted[EncodedRow]], bool]:
        if self.takes_audio:
            raise UsageError(f"{self._files.name} takes sound, not text", "use transcribe")
        if options.get("prompt_logprobs") is not None:
            raise UsageError("an encoder gives its prompt no probabilities", "leave prompt_logprobs out")
        inputs, texts, single = self._inputs(prompts, options, chat)
        requests = self._requests(inputs, options)
        mask = inputs.get("attention_mask")
        kept = torch.ones_like(torch.as_tensor(inputs[self._main])) if mask is None else torch.as_tensor(mask)
        lengths = kept.count_nonzero(1).tolist()
        return [
            Prompted(request, lengths[row], row in texts, texts.get(row, False))
            for row, request in enumerate(requests)
        ], single

    def _requests(self, inputs: dict[str, object], options: dict[str, object]) -> list[Request[EncodedRow]]:
        """Checks a call with text, and runs the encoder."""
        start, params = self._start_token(), self._config.params(options, beams=True)
        encoded = EncodedBatch(self._stepper, inputs)
        return requests_for(encoded, {row: [start] for row in range(len(encoded))}, params)

    def _transcription(
        self,
        inputs: dict[str, object],
        options: dict[str, object],
        default_most: int | None = DEFAULT_NEW_TOKENS,
    ) -> Transcription:
        """Checks a call with sound, and runs the encoder on its first window."""
        for name in _TEXT_ONLY:
            if (value := options.pop(name, None)) is not None and value is not False:
                raise UsageError(f"{name} does not apply to a transcription", "leave it out")
        return Transcription(self._stepper, inputs, self._config, options, self._start_token(), default_most)

    def _start_token(self) -> int:
        stated = self._config.stated
        token = stated.get("decoder_start_token_id", stated.get("bos_token_id"))
        if not is_integer(token) or token not in range(self.vocab_size):
            raise UsageError(
                f"{self._files.name} has no decoder_start_token_id within its vocabulary",
                "set it in generation_config.json",
            )
        return int(token)

    def _untimed(self, ids: Iterable[int]) -> Iterable[int]:
        if not self.takes_audio:
            return ids
        first = first_timestamp(self._config, self.vocab_size)
        return (token for token in ids if token < first)

    @cached_property
    def _config(self) -> GenerationConfig:
        config = GenerationConfig.read(self._files)
        # transformers' Whisper also looks for this one in config.json.
        forced = {"forced_decoder_ids": self._files.config.get("forced_decoder_ids")}
        return GenerationConfig({**forced, **config.stated}, config.source) if self.takes_audio else config

    @cached_property
    def _processor(self) -> AudioProcessor:
        return AudioProcessor(self._files)


async def _in_threads(start: Callable[[], Iterator[int]]) -> AsyncIterator[int]:
    """Waits for each token on another thread."""
    import asyncio

    tokens = await asyncio.to_thread(start)
    while (token := await asyncio.to_thread(next, tokens, None)) is not None:
        yield token
