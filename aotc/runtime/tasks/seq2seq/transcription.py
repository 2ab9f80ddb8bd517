"""Transcribes recordings a window at a time. Each window starts where the last finished segment ended."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from aotc.errors import InputMismatch
from aotc.runtime.engine.client import Reply
from aotc.runtime.sampling.config import GenerationConfig
from aotc.runtime.sampling.scores import check_scores
from aotc.runtime.tasks.padded import as_tensor
from aotc.runtime.tasks.seq2seq.batcher import new_client, requests_for
from aotc.runtime.tasks.seq2seq.search import mean_logprob
from aotc.runtime.tasks.seq2seq.steps import Decoding, EncodedBatch, Stepper
from aotc.runtime.tasks.seq2seq.whisper import whisper_settings


@dataclass
class _Recording:
    """Row `row` of a batch, of which `heard` frames are transcribed as `segments`."""

    row: int
    features: torch.Tensor
    start: list[int]
    heard: int = 0
    segments: list[list[int]] = field(default_factory=list)


class _Gain(NamedTuple):
    """Tokens that have become certain for one row of the batch."""

    row: int
    tokens: list[int]


class Transcription:
    """One call of Whisper. Each window of each recording is a request to the engine.

    A window's answer has `default_most` tokens at most, unless a setting says otherwise.
    """

    def __init__(
        self,
        stepper: Stepper,
        inputs: Mapping[str, object],
        config: GenerationConfig,
        options: Mapping[str, object],
        start_token: int,
        default_most: int | None,
    ) -> None:
        self._stepper, self._default_most = stepper, default_most
        self._client = new_client(stepper)
        window = stepper.input_shape[2]
        assert isinstance(window, int) and stepper.context_length
        self._window, self._context_length = window, stepper.context_length
        inputs = dict(inputs)
        mask = inputs.pop("attention_mask", None)
        given = inputs.get("input_features")
        features = (
            None if given is None else as_tensor(given, "input_features", torch.float32, stepper.device)
        )
        is_long = features is not None and features.ndim == 3 and features.shape[2] > window
        self._settings = whisper_settings(config, options, stepper.vocab_size, is_long)
        self._max_length = self._settings.params.max_length
        if features is not None and is_long:
            inputs["input_features"] = features[..., :window]
        # The encoder refuses features that are missing or of another shape.
        self._first = EncodedBatch(stepper, inputs)
        assert features is not None
        lengths = _lengths(features, mask, stepper.device) if is_long else [window] * len(features)
        self._recordings = [
            _Recording(row, features[row, :, :frames], start)
            for row, (frames, start) in enumerate(zip(lengths, self._starts(start_token), strict=True))
        ]

    def __len__(self) -> int:
        return len(self._recordings)

    def complete(self) -> list[list[int]]:
        """The tokens of each recording. Only answers with no timestamps include the end token."""
        answers: list[list[int]] = [[] for _ in self._recordings]
        for row, tokens in self._run():
            answers[row] += tokens
        return answers

    def follow(self) -> Iterator[int]:
        """Yields the tokens of a lone recording as they become certain."""
        for gain in self._run():
            yield from gain.tokens

    def _run(self) -> Iterator[_Gain]:
        while going := [each for each in self._recordings if each.heard < each.features.shape[1]]:
            encoded = self._encode(going)
            prompts = [self._prompt(each) for each in going]
            if self._max_length:
                # transformers raises max_length by the prompt's length anew in each window.
                grown = min(max(map(len, prompts)), self._context_length // 2 - 1)
                self._max_length = min(self._max_length + grown, self._context_length)
            by_length: dict[int, dict[int, list[int]]] = defaultdict(dict)
            for source, prompt in enumerate(prompts):
                by_length[len(prompt)][source] = prompt
            for length, alike in by_length.items():
                yield from self._hear(encoded, going, alike, self._most(length))

    def _hear(
        self, encoded: EncodedBatch, going: list[_Recording], prompts: dict[int, list[int]], most: int
    ) -> Iterator[_Gain]:
        """Transcribes the present window of each recording that `prompts` names."""
        settings, timestamps = self._settings, self._settings.timestamps
        params = replace(settings.params, max_new_tokens=most)
        requests = requests_for(encoded, prompts, params, timestamps.constrain if settings.timed else None)
        doubted = [
            source for source in prompts if self._seems_silent(encoded, source, prompts[source], going)
        ]
        given = 0  # tokens of the window that have been yielded
        # Only a lone recording is ever streamed, and nothing is certain in a window that may be skipped.
        if len(self) == 1 and not doubted:
            answers: list[list[int]] = [[]]
            for token in self._client.follow(requests[0], Reply()):
                answers[0].append(token)
                certain = timestamps.certain(self._text(answers[0]))
                yield _Gain(0, certain[given:])
                given = len(certain)
        else:
            answers = [reply.tokens for reply in self._client.complete(requests)]
        for source, request, answer in zip(prompts, requests, answers, strict=True):
            recording = going[source]
            frames = min(self._window, recording.features.shape[1] - recording.heard)
            if (
                source in doubted
                and settings.silence
                and mean_logprob(request, answer) < settings.silence.below
            ):
                recording.heard += frames
            else:
                yield _Gain(recording.row, self._keep(recording, answer, frames)[given:])

    def _keep(self, recording: _Recording, answer: list[int], frames: int) -> list[int]:
        """Adds the finished segments of a window's answer to `recording`, and returns their tokens."""
        text = self._text(answer)
        segments, covered = self._settings.timestamps.finished(text, frames)
        recording.heard += covered
        recording.segments += segments
        kept = [token for segment in segments for token in segment]
        is_last = recording.heard >= recording.features.shape[1]
        return kept + answer[len(text) :] if is_last and not self._settings.timed else kept

    def _starts(self, start_token: int) -> list[list[int]]:
        """The decoder's first tokens for each recording. The first window decides its language."""
        start, languages, rows = self._settings.start, self._settings.languages, range(len(self._first))
        detected = [0 for _ in rows]
        if None in start:
            logits = Decoding(self._first, rows, [[start_token] for _ in rows]).logits()[:, languages]
            check_scores(logits)
            detected = [languages[best] for best in logits.argmax(1).tolist()]
        return [[start_token, *(found if token is None else token for token in start)] for found in detected]

    def _encode(self, going: list[_Recording]) -> EncodedBatch:
        windows = [each.features[:, each.heard : each.heard + self._window] for each in going]
        is_first = len(going) == len(self._first) and not any(each.heard for each in going)
        if is_first and all(each.shape[1] == self._window for each in windows):
            return self._first
        padded = [torch.nn.functional.pad(each, (0, self._window - each.shape[1])) for each in windows]
        return EncodedBatch(self._stepper, {"input_features": torch.stack(padded)})

    def _prompt(self, recording: _Recording) -> list[int]:
        before, timestamps = self._settings.before_context, self._settings.timestamps
        if before is None or not recording.segments:
            return recording.start
        context = [token for segment in recording.segments for token in timestamps.as_context(segment)]
        return [*before, *context[1 - self._context_length // 2 :], *recording.start]

    def _most(self, prefix: int) -> int:
        if (asked := self._settings.params.max_new_tokens) is not None:
            return asked
        if self._max_length:
            return max(self._max_length - prefix, 1)
        return self._default_most or self._context_length - prefix

    def _text(self, answer: list[int]) -> list[int]:
        return answer[:-1] if answer and answer[-1] in self._settings.params.eos_token_id else answer

    def _seems_silent(
        self, encoded: EncodedBatch, source: int, prompt: list[int], going: list[_Recording]
    ) -> bool:
        """Whether the model expects <|nospeech|> after its start token."""
        if (silence := self._settings.silence) is None:
            return False
        through_start = prompt[: len(prompt) - len(going[source].start) + 1]
        logits = Decoding(encoded, [source], [through_start]).logits()
        return logits.float().softmax(1)[0, silence.token].item() > silence.above


def _lengths(features: torch.Tensor, mask: object, device: torch.device) -> list[int]:
    """The frames of each long recording. As in transformers, only a batch's mask is read."""
    count, _, frames = features.shape
    if count == 1:
        return [frames]
    marks = None if mask is None else as_tensor(mask, "attention_mask", torch.long, device)
    if marks is None or marks.shape != (count, frames):
        raise InputMismatch(
            f"a batch of long recordings needs an attention_mask of shape [{count}, {frames}]",
            "pass what the model's processor gives with return_attention_mask=True",
        )
    return marks.count_nonzero(1).tolist()
