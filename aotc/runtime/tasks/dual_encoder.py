"""The runtime's half of the dual-encoder family: models that embed texts and images in one space."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from aotc.errors import InputMismatch, UsageError
from aotc.hf.file_groups import PROCESSOR
from aotc.hf.files import ModelFiles
from aotc.hf.tokenizer_record import hold_tokenizer
from aotc.ir.specs.programs import PaddedSpec
from aotc.runtime.closing import Closable
from aotc.runtime.execute.outputs import Output
from aotc.runtime.io.processors import ImageProcessor
from aotc.runtime.io.text import Encoded, Tokenizer
from aotc.runtime.rank import Rank
from aotc.runtime.tasks.batches import (
    BATCH,
    Rows,
    check_texts,
    embedding_results,
    image_batches,
    in_order,
    listed,
    text_batches,
)
from aotc.runtime.tasks.family import FamilyRuntime, Flags, RunResult, check_flags
from aotc.runtime.tasks.padded import PaddedProgram, by_name, padded_ids


class DualEncoder(Closable):
    """A compiled model such as CLIP. Threads may share it."""

    def __init__(self, rank: Rank) -> None:
        assert rank.files is not None
        self._rank, self._files = rank, rank.files
        self.stats, self.manifest, self.device = rank.stats, rank.manifest, rank.device
        self._text, self._image = (
            PaddedProgram(rank.program(name), rank.executor(name, {}, replay=True), rank.device)
            for name in ("text", "image")
        )
        self._score = rank.executor("score", {})
        self._reads_padding = rank.program("text").spec_as(PaddedSpec).reads_padding
        self.max_length, self.input_shape = self._text.max_length, self._image.shape

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """The eager model's embeddings and logits. Tokens or images alone give only their embeddings."""
        tokens = by_name(("input_ids", "pixel_values", "attention_mask"), args, kwargs)
        pixels, output = tokens.pop("pixel_values", None), Output()
        if pixels is None or tokens.get("input_ids") is not None:
            (output["text_embeds"],) = self._text(tokens)
            tokens = {}
        if pixels is not None:
            (output["image_embeds"],) = self._image({**tokens, "pixel_values": pixels})
        if len(output) > 1:
            (logits,) = self._score.run(output.text_embeds, output.image_embeds)
            output = Output(logits_per_image=logits.T, logits_per_text=logits, **output)
        return tuple(output.values()) if kwargs.get("return_dict") is False else output

    def embed(self, texts: object = None, *, images: object = None) -> torch.Tensor:
        """A float32 vector of length 1 for a text or an image, or a row for each of a list."""
        if (texts is None) == (images is None):
            raise InputMismatch("embed takes either texts or images", "call it once for each")
        items, many = listed(texts if images is None else images)
        if images is None:
            check_texts(items, pairs=False, hint="pass an image as images=")
            rows = in_order(self._text_batches(items), lambda batch: self._text(batch)[0])
        else:
            rows = in_order(image_batches(items, self._processor), lambda batch: self._image(batch)[0])
        return rows if many else rows[0]

    def count_tokens(self, texts: list[str]) -> int:
        """How many tokens `embed` gives the model for these texts, without padding."""
        return sum(len(each.ids) for each in self._encode(texts))

    def warmup(self) -> None:
        """Opens every artifact and runs each batch size. Another length's CUDA graph comes on first use."""
        self._rank.open_all()
        length = self.max_length if self._reads_padding else min(16, self.max_length or 16)
        sides = [size for size in self.input_shape if isinstance(size, int)]
        for size in self.manifest.recipe.batch_sizes:
            self(torch.zeros(size, length or 16, dtype=torch.long), torch.zeros(size, *sides))

    def _encode(self, texts: list[str]) -> list[Encoded]:
        return self._tokenizer.encode_truncated(texts, self.max_length or self._tokenizer.max_length)

    def _text_batches(self, texts: list[str]) -> Iterator[Rows]:
        if not all(text.strip() for text in texts):
            raise InputMismatch("a text is empty", "pass some text")
        encoded = self._encode(texts)
        config = {"pad_token_id": self._tokenizer.special_id("pad_token")}
        if self._reads_padding or not self._tokenizer.gives_mask:
            return self._full_batches(encoded, config)
        return text_batches(encoded, self._text, config)

    def _full_batches(self, encoded: list[Encoded], config: dict[str, int | None]) -> Iterator[Rows]:
        """Padding changes this model's result, so each text is padded to the length used in training."""
        tokenizer, length = self._tokenizer, self.max_length or self._tokenizer.max_length
        if length is None or config["pad_token_id"] is None or tokenizer.padding_side != "right":
            raise UsageError(
                f"{self._files.name} needs texts padded on the right to one length, "
                "and its tokenizer does not pad in that way",
                "call the model on its processor's output",
            )
        for start in range(0, len(encoded), BATCH):
            rows = [each.ids for each in encoded[start : start + BATCH]]
            batch = padded_ids(rows, length, config)
            if not tokenizer.gives_mask:
                del batch["attention_mask"]
            yield Rows(list(range(start, start + len(rows))), batch)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._files)

    @cached_property
    def _processor(self) -> ImageProcessor:
        return ImageProcessor(self._files)


def _hold_files(rank: Rank, files: ModelFiles) -> None:
    files.hold(PROCESSOR)
    hold_tokenizer(files)


def _run(model: DualEncoder, flags: Flags) -> list[RunResult]:
    if "images" not in flags:
        check_flags(flags, "prompt")
        return embedding_results([flags["prompt"]], model.embed([flags["prompt"]]))
    check_flags(flags, "images", ("prompt",))
    vectors = model.embed(images=flags["images"])
    if "prompt" not in flags:
        return embedding_results(flags["images"], vectors)
    similarities = (vectors @ model.embed(flags["prompt"])).tolist()
    return [
        RunResult(image, {"similarity": value}, [f"{value:.4f}"])
        for image, value in zip(flags["images"], similarities, strict=True)
    ]


RUNTIME = FamilyRuntime(DualEncoder, _hold_files, _run)
