"""The runtime's half of the CTC family: speech models that give a letter or a blank for each frame."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from aotc.errors import InputMismatch, UsageError
from aotc.hf.auto_tokenizer import make_tokenizer
from aotc.hf.file_groups import PROCESSOR
from aotc.hf.files import ModelFiles
from aotc.hf.tokenizer_record import has_tokenizer, hold_tokenizer
from aotc.ir.specs.programs import PaddedSpec
from aotc.runtime.closing import Closable
from aotc.runtime.execute.outputs import Output
from aotc.runtime.io.processors import AudioProcessor
from aotc.runtime.rank import Rank
from aotc.runtime.tasks.batches import listed
from aotc.runtime.tasks.family import FamilyRuntime, Flags, RunResult, check_flags
from aotc.runtime.tasks.padded import PaddedProgram, as_tensor, by_name

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A chunk's first and last sixth are context for the rest, as in transformers' pipeline.
_MARGINS_IN_CHUNK = 6


class CtcModel(Closable):
    """A compiled CTC speech model. Threads may share it."""

    def __init__(self, rank: Rank) -> None:
        assert rank.files is not None
        self._rank, self._files = rank, rank.files
        self.stats, self.manifest, self.device = rank.stats, rank.manifest, rank.device
        program = rank.program("forward")
        self._spec = program.spec_as(PaddedSpec)
        # Recordings seldom have the same length, so a CUDA graph would seldom be used again.
        self._forward = PaddedProgram(program, rank.executor("forward", {}), rank.device)
        self.min_length = self._spec.min_length

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """The eager model's `logits`, for `input_values` with no padding."""
        inputs = by_name(("input_values", "attention_mask"), args, kwargs)
        mask = inputs.pop("attention_mask", None)
        if mask is not None and not as_tensor(mask, "attention_mask", torch.long, self.device).all():
            raise InputMismatch(
                "a compiled CTC model cannot honour padding in attention_mask",
                "pass each recording alone, or use transcribe",
            )
        output = Output(zip(self._spec.outputs, self._forward(inputs), strict=True))
        return tuple(output.values()) if kwargs.get("return_dict") is False else output

    def transcribe(
        self, path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], *, chunk_length_s: float = 30
    ) -> Any:
        """The text of a sound file, or of each of a list. Each runs alone, as padding would change its text.

        A longer recording than `chunk_length_s` seconds is taken in overlapping chunks, unless that is 0.
        """
        paths, many = listed(path)
        if type(chunk_length_s) not in (int, float) or not (
            chunk_length_s == 0 or 1 <= chunk_length_s < math.inf
        ):
            raise UsageError(
                f"chunk_length_s cannot be {chunk_length_s!r:.80}",
                "give 1 second or more, or 0 for no chunks",
            )
        texts = [self._text(each, chunk_length_s) for each in paths]
        return texts if many else texts[0]

    def warmup(self) -> None:
        """Opens every artifact and runs each batch size."""
        self._rank.open_all()
        for size in self.manifest.recipe.batch_sizes:
            self(torch.zeros(size, self.min_length))

    def _text(self, path: str | os.PathLike[str], seconds: float) -> str:
        from aotc.runtime.io.sound import read_sound

        tokenizer, rate = self._tokenizer, self._processor.rate
        samples = read_sound(path, rate)
        if len(samples) < self.min_length:
            lasts, least = len(samples) / rate, self.min_length / rate
            raise InputMismatch(
                f"{path} lasts {lasts:.3g} s, and the model needs {least:.3g} s", "pass a longer recording"
            )
        frames = seconds * rate / self._spec.stride
        ids = [each for part in self._chunk_ids(samples, frames) for each in part]
        # The blank is a special token, and must stay until repeats have been merged.
        return str(tokenizer.decode(ids, skip_special_tokens=False))

    def _chunk_ids(self, samples: np.ndarray, frames: float) -> Iterator[list[int]]:
        """The likeliest id of each frame, from chunks of this many frames without their margins."""
        stride = self._spec.stride
        size, margin = round(frames) * stride or len(samples), round(frames / _MARGINS_IN_CHUNK)
        for start in range(0, len(samples), size - 2 * margin * stride):
            chunk, is_last = samples[start : start + size], start + size >= len(samples)
            ids = self(self._processor(chunk)).logits[0].argmax(1).tolist()
            stop = round(len(chunk) / stride) - (0 if is_last else margin)
            yield ids[margin if start else 0 : stop]
            if is_last:
                return

    @cached_property
    def _processor(self) -> AudioProcessor:
        return AudioProcessor(self._files, "input_values")

    @cached_property
    def _tokenizer(self) -> "PreTrainedTokenizerBase":
        if not has_tokenizer(self._files):
            raise UsageError(
                f"{self._files.name} has no vocab.json or other tokenizer, so it cannot give text",
                "save its processor beside config.json with save_pretrained, or call the model for logits",
            )
        return make_tokenizer(self._files)


def _hold_files(rank: Rank, files: ModelFiles) -> None:
    files.hold(PROCESSOR)
    hold_tokenizer(files)


def _run(model: CtcModel, flags: Flags) -> list[RunResult]:
    check_flags(flags, "audio")
    text = model.transcribe(flags["audio"])
    return [RunResult(flags["audio"], {"text": text}, [text])]


RUNTIME = FamilyRuntime(CtcModel, _hold_files, _run)
