"""The encoder-decoder that `aotc.load` returns."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from aotc.bundle.errors import InputMismatch, UsageError
from aotc.bundle.source import ModelFiles
from aotc.runtime.decoder.inputs import check_token_ids, integers, is_empty, split_prompts
from aotc.runtime.decoder.model import DEFAULT_NEW_TOKENS
from aotc.runtime.decoder.sampling import Mode, Sampler, Sampling, check_sampling, is_integer, noise_key
from aotc.runtime.device import open_device
from aotc.runtime.outputs import Output
from aotc.runtime.padded import PaddedProgram, by_name, padded_ids
from aotc.runtime.processors import AudioProcessor
from aotc.runtime.rank import Rank
from aotc.runtime.seq2seq.rules import Rules, generation_config
from aotc.runtime.seq2seq.steps import Stepper
from aotc.runtime.seq2seq.whisper import transcript_start
from aotc.runtime.text import Tokenizer


class Seq2Seq:
    """A compiled encoder-decoder. Threads may share it."""

    def __init__(self, rank: Rank, files: ModelFiles) -> None:
        self._rank, self._files = rank, files
        self.stats, self.manifest, self.device = rank.stats, rank.manifest, rank.device
        executor = rank.executor("encoder", {}, replay=True)
        self._encoder = PaddedProgram(rank.program("encoder"), executor, rank.device)
        self._decoder = Stepper(rank)
        meta = rank.program("decoder").meta
        self.vocab_size: int = meta["vocab_size"]
        self._longest: int | None = meta["max_length"]
        self.takes_audio = self._encoder.main == "input_features"
        self.max_length, self.input_shape = self._encoder.max_length, self._encoder.shape

    def generate(self, prompts: Any = None, max_new_tokens: int = DEFAULT_NEW_TOKENS, **options: Any) -> Any:
        """The answer to one prompt, or to each of a list: text for text, and ids for ids or features.

        It takes `temperature`, `top_k`, `top_p`, `seed` and `ignore_eos`, and Whisper's `language` and
        `task`. In place of `prompts` it takes what the tokenizer or processor gives, as keywords.
        """
        inputs, texts, single = self._inputs(prompts, options)
        answers: list[list[int]] = []
        for tokens in self._generate(inputs, max_new_tokens, **options):
            answers = answers or [[] for _ in tokens]
            for answer, token in zip(answers, tokens, strict=True):
                answer += [] if token is None else [token]
        results = [self.decode(answer) if row in texts else answer for row, answer in enumerate(answers)]
        return results[0] if single else results

    def stream(
        self, prompt: Any = None, max_new_tokens: int = DEFAULT_NEW_TOKENS, **options: Any
    ) -> Iterator[Any]:
        """Yields the answer to one prompt as it is made. It takes what `generate` takes."""
        inputs, texts, _ = self._inputs(prompt, options)
        steps = self._generate(inputs, max_new_tokens, **options)
        if len(next(steps)) != 1:
            raise InputMismatch("stream takes one prompt", "use generate for several")
        ids: Any = (token for (token,) in steps)
        return self.text_stream(ids) if texts else ids

    def transcribe(self, path: str | os.PathLike[str], *, ids: bool = False, **options: Any) -> Any:
        """The text of a sound file or, with `ids`, an iterator of its tokens. It takes `generate`'s options.

        A long recording is taken one window at a time, and `max_new_tokens` holds for each.
        """
        if not self.takes_audio:
            raise UsageError(f"{self._files.name} takes text, not sound", "use generate")
        from aotc.runtime.seq2seq.sound import read_sound

        samples, window = read_sound(path, self._processor.rate), self._processor.window
        options.setdefault("max_new_tokens", None)
        features = (
            self._processor(samples[start : start + window]) for start in range(0, len(samples), window)
        )
        tokens = (token for each in features for token in self.stream(each, **options))
        return tokens if ids else self.decode(list(tokens))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The eager model's `logits` and `encoder_last_hidden_state`."""
        inputs = by_name((self._encoder.main, "attention_mask", "decoder_input_ids"), args, kwargs)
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
        hidden, encoded = self._encode(inputs)
        if len(ids) != len(hidden) or ids.shape[1] > (self._longest or ids.shape[1]):
            most = f", of up to {self._longest} tokens" if self._longest else ""
            raise InputMismatch(
                f"decoder_input_ids has shape {list(ids.shape)}", f"pass {len(hidden)} rows{most}"
            )
        tokens, history = torch.from_numpy(ids).to(self.device), dict[int, torch.Tensor]()
        logits = [self._decoder.step(tokens[:, : at + 1], encoded, history) for at in range(ids.shape[1])]
        output = Output(logits=torch.stack(logits, 1), encoder_last_hidden_state=hidden)
        return tuple(output.values()) if kwargs.get("return_dict") is False else output

    def warmup(self) -> None:
        """Opens every artifact and runs both programs once."""
        self._rank.open_all()
        shape = [size if isinstance(size, int) else 1 for size in self._encoder.shape]
        self(
            torch.zeros(shape, dtype=torch.float32 if self.takes_audio else torch.long),
            decoder_input_ids=[[0]],
        )

    def encode(self, text: str, chat: bool = False) -> list[int]:
        """The token ids of a string. With `chat`, it is one message from the user."""
        if not isinstance(text, str) or not text:
            raise InputMismatch("the prompt is empty or not a string", "pass some text")
        messages = [{"role": "user", "content": text}]
        return self._tokenizer.encode_chat(messages) if chat else self._tokenizer.encode(text)

    def decode(self, ids: Any) -> str:
        """The text of `ids`, without special tokens."""
        array = np.zeros(0, np.int64) if is_empty(ids) else integers(ids, "ids", 1)
        check_token_ids(array, "ids", self.vocab_size)
        return self._tokenizer.decode(array.tolist())

    def text_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Yields the text of `ids` as they come, never splitting a character."""
        return self._tokenizer.decode_stream(ids)

    def _inputs(self, prompts: Any, options: dict[str, Any]) -> tuple[dict[str, Any], set[int], bool]:
        """The encoder's arguments, the rows that came as text, and whether there was a single prompt."""
        main = self._encoder.main
        inputs = {name: options.pop(name) for name in (main, "attention_mask") if name in options}
        if prompts is None or isinstance(prompts, Mapping):
            return {**(prompts or {}), **inputs}, set(), False
        if self.takes_audio and isinstance(prompts, str | os.PathLike):
            raise InputMismatch(
                f"{self._files.name} takes sound, not text", "pass a sound file to transcribe"
            )
        if self.takes_audio or inputs:
            single = self.takes_audio and getattr(prompts, "ndim", 0) == 2
            return by_name((main,), [prompts[None] if single else prompts], inputs), set(), single
        prompts, single = split_prompts(prompts)
        texts = {row for row, prompt in enumerate(prompts) if isinstance(prompt, str)}
        rows = [integers(self.encode(p) if isinstance(p, str) else p, "a prompt", 1) for p in prompts]
        return padded_ids(rows, max(map(len, rows), default=0), self._files.config), texts, single

    def _encode(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        if self.takes_audio:
            # Whisper's encoder takes a mask, and does not use it.
            inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        self.stats.count("encoder_runs")
        return self._encoder(inputs)

    def _generate(
        self,
        inputs: dict[str, Any],
        max_new_tokens: int | None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
        language: str | None = None,
        task: str | None = None,
        **others: Any,
    ) -> Iterator[list[int | None]]:
        """Yields each step's token for each row, or None once it has ended. The first step has none."""
        if others:
            raise UsageError(
                f"there is no option {next(iter(others))!r} of generation",
                "use temperature, top_k, top_p, seed, ignore_eos, language or task",
            )
        sampling = check_sampling(temperature, top_k, top_p, seed)
        max_new_tokens, asked = (self._longest, None) if max_new_tokens is None else (max_new_tokens,) * 2
        if not is_integer(max_new_tokens) or max_new_tokens is None or max_new_tokens < 0:
            raise UsageError(
                f"max_new_tokens must be a whole number from 0 up, not {max_new_tokens!r}",
                "correct max_new_tokens, or leave it out",
            )
        config = self._config
        start = transcript_start(config, language, task) if self.takes_audio or language or task else []
        hidden, encoded = self._encode(inputs)
        rows, history = [[config["decoder_start_token_id"]] for _ in hidden], dict[int, torch.Tensor]()
        yield [None] * len(rows)

        def step() -> torch.Tensor:
            return self._decoder.step(torch.tensor(rows, device=self.device), encoded, history)

        for given in start:
            logits = step()
            choices = [given] if given is not None else list(config["lang_to_id"].values())
            check_token_ids(np.array(choices), "generation_config.json", self.vocab_size)
            for row, best in zip(rows, logits[:, choices].argmax(1).tolist(), strict=True):
                row.append(choices[best])
        prefix = len(rows[0])
        length = min(prefix + max_new_tokens, self._longest or prefix + max_new_tokens)
        rules, choose = Rules(config, prefix, length, ignore_eos), self._chooser(sampling, seed, len(rows))
        going = [True] * len(rows)
        while any(going) and len(rows[0]) < length:
            tokens = choose(rules.apply(step(), rows), len(rows[0])).tolist()
            yield [token if live else None for token, live in zip(tokens, going, strict=True)]
            for index, token in enumerate(tokens):
                rows[index].append(token)
                going[index] &= token not in rules.ends
        if any(going) and asked and length < prefix + asked:
            message = f"generation stopped after {length - prefix} new tokens: {length} is the context length"
            warnings.warn(message, stacklevel=3)

    def _chooser(self, sampling: Sampling, seed: int | None, count: int) -> Any:
        if sampling.mode is Mode.GREEDY:
            return lambda scores, position: scores.argmax(1)
        sampler = Sampler(open_device(self.device), count, self.vocab_size)
        seed = int(torch.randint(1 << 62, (), device="cpu")) if seed is None else int(seed)
        for seat in range(count):
            sampler.assign(seat, sampling, noise_key(seed, np.array([seat])))
        seats = torch.arange(count, device=self.device)
        return lambda scores, position: sampler.choose(
            scores, seats, torch.full_like(seats, position), sampling.mode
        )

    @cached_property
    def _config(self) -> dict[str, Any]:
        return generation_config(self._files, self.vocab_size)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._files)

    @cached_property
    def _processor(self) -> AudioProcessor:
        return AudioProcessor(self._files)
