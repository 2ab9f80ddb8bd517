"""The vision-language model that `aotc.load` returns: a decoder whose prompts may hold images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from aotc.errors import InputMismatch, UsageError
from aotc.ir import codec
from aotc.ir.specs.programs import BackboneSpec, VisionSpec
from aotc.ir.specs.vision import TilesSpec, WindowsSpec
from aotc.runtime.engine.image_embeddings import PromptImages
from aotc.runtime.execute.inference import refuse_autocast
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.tasks.decoder import inputs
from aotc.runtime.tasks.decoder.generation import DecoderRequest
from aotc.runtime.tasks.decoder.model import Decoder
from aotc.runtime.tasks.vision_language import prompts as marks
from aotc.runtime.tasks.vision_language.tower import Tower
from aotc.runtime.vision.files import ImageProcessor, by_prompt, processor_template
from aotc.runtime.vision.pictures import Picture, cut_tiles, cut_windows

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank

# For each layout: its spec, what cuts its images up, and the tensor that comes with `pixel_values`.
_LAYOUTS: dict[str, Any] = {
    "tiles": (TilesSpec, cut_tiles, "pixel_attention_mask"),
    "windows": (WindowsSpec, cut_windows, "image_grid_thw"),
}


class VisionLanguage(Decoder):
    """A compiled model of images and text. Without images it is used as any decoder is."""

    def __init__(self, rank: "Rank", **options: Any) -> None:
        # First, so that a KV store is sized by the memory that the tower leaves.
        self._tower = Tower(rank)
        super().__init__(rank, **options)
        vision = rank.program("vision").spec_as(VisionSpec)
        self._layout, self._image_token = vision.architecture.kind, vision.image_token_id
        self._spec = codec.read_spec(vision.architecture, _LAYOUTS[self._layout][0])

    def generate(
        self,
        prompts: Any = None,
        max_new_tokens: int | None = None,
        *,
        images: Any = None,
        **options: Any,
    ) -> Any:
        """As a decoder's, with `images` (files or PIL images) or with the processor's tensors."""
        given, single = _prompts(prompts, options)
        requests = self._requests(given, max_new_tokens, images, options)
        return self._results(given, self._generation.client().complete(requests), single)

    def stream(
        self,
        prompt: Any = None,
        max_new_tokens: int | None = None,
        *,
        images: Any = None,
        ids: bool = False,
        **options: Any,
    ) -> Iterator[Any]:
        """Yields what follows one prompt as it is made. With `ids`, it yields ids for text too."""
        given, _ = _prompts(prompt, options)
        if len(given) != 1:
            raise InputMismatch(f"stream takes one prompt, not {len(given)}", "use generate for several")
        (request,) = self._requests(given, max_new_tokens, images, options)
        made = self._generation.client().follow(request)
        return self.text_stream(made) if inputs.is_text(given[0]) and not ids else made

    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        *,
        logits_to_keep: int = 0,
        **others: Any,
    ) -> Any:
        """The eager model's `logits` for what its processor gives, with zeros where the mask is 0."""
        pictures, types = self._take_pictures(others), others.pop("mm_token_type_ids", None)
        inputs.check_other_arguments(others)
        flat = self._flatten(input_ids, attention_mask, position_ids)
        sequences = np.split(flat.token_ids, np.cumsum(flat.lengths)[:-1])
        images = self._place(sequences, pictures, types is not None and position_ids is None)
        return self._output(flat, logits_to_keep, others.get("return_dict"), images)

    def image_features(self, pixel_values: Any, **others: Any) -> torch.Tensor:
        """The vision tower alone: `[image tokens, hidden]`, for the image processor's tensors."""
        others["pixel_values"] = pixel_values
        pictures = self._take_pictures(others)
        inputs.check_other_arguments(others)
        if not pictures:
            raise InputMismatch("pixel_values holds no image", "pass what the model's processor gives")
        return self._see(pictures)

    def prepare(self, prompt: Any, images: Any, chat: bool = False) -> dict[str, torch.Tensor]:
        """What the model's processor gives for one prompt and its images, which are files or PIL images."""
        (own,) = by_prompt(images, 1)
        ids, processed = self._illustrate(prompt, own, chat)
        tensors = {"input_ids": torch.from_numpy(ids)[None]}
        tensors["attention_mask"] = torch.ones_like(tensors["input_ids"])
        is_tiled = self._layout == "tiles"
        for name in processed[0] if processed else ():
            tensors[name] = torch.cat([each[name] for each in processed], int(is_tiled))
        if not is_tiled:
            tensors["mm_token_type_ids"] = (tensors["input_ids"] == self._image_token).int()
        return tensors

    def encode(self, text: Any, chat: bool = False) -> list[int]:
        """The token ids of a string or of messages, with one image token for each image."""
        if chat and isinstance(text, str):
            text = marks.with_images(text, 0)
        return super().encode(marks.in_parts(text) if inputs.is_chat(text) else text)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        files = self._rank.files
        return Tokenizer(files, processor_template(files) if files else None)

    @cached_property
    def _processor(self) -> ImageProcessor:
        return ImageProcessor(self._rank.files, self._spec)

    def _requests(
        self, prompts: list[Any], max_new_tokens: int | None, images: Any, options: dict[str, Any]
    ) -> list[DecoderRequest]:
        """Checks every prompt, and then runs the tower on the images of all."""
        chat = options.pop("chat", False)
        pictures, on_grid = self._take_pictures(options), options.pop("mm_token_type_ids", None) is not None
        params = self._config.params({"max_new_tokens": max_new_tokens, **options})
        if images is not None:
            if pictures is not None:
                raise UsageError("both images and pixel_values are given", "pass one of them")
            pairs = zip(prompts, by_prompt(images, len(prompts)), strict=True)
            made = [self._illustrate(prompt, own, chat) for prompt, own in pairs]
            prompts, chat, on_grid = [ids for ids, _ in made], False, True
            pictures = [p for _, own in made for tensors in own for p in self._take_pictures(tensors) or ()]
        requests = self._prepare(prompts, params, chat)
        placed = self._place([request.prompt for request in requests], pictures, on_grid)
        if not placed:
            return requests
        # The engine reads the features on whichever stream it likes.
        self._backbone.device.finish()
        return [replace(request, inputs=each) for request, each in zip(requests, placed, strict=True)]

    def _illustrate(
        self, prompt: Any, images: Sequence[Any], chat: bool
    ) -> tuple[np.ndarray, list[dict[str, Any]]]:
        """The ids of `prompt` with its images' tokens in their places, and the tensors of each image."""
        if images and isinstance(prompt, str) and self._image_token not in self.encode(prompt):
            try:
                prompt, chat = self.encode(marks.with_images(prompt, len(images))), False
            except UsageError as error:
                raise UsageError(error.message, "put an image token in the text for each image") from None
        ids = self._prompt_ids(prompt, "the prompt", self._limit, chat)
        processed = [self._processor.process(image) for image in images]
        stand_ins = [[token for part in parts for token in self._part_ids(part)] for _, parts in processed]
        return marks.expand(ids, self._image_token, stand_ins), [tensors for tensors, _ in processed]

    def _part_ids(self, part: str | int) -> list[int]:
        if isinstance(part, int):
            return [self._image_token] * part
        return self._tokenizer.encode(part, add_special_tokens=False)

    def _take_pictures(self, arguments: dict[str, Any]) -> list[Picture] | None:
        """Takes the image tensors out of `arguments`."""
        _, cut, companion = _LAYOUTS[self._layout]
        pixel_values, other = arguments.pop("pixel_values", None), arguments.pop(companion, None)
        if pixel_values is None and other is not None:
            raise InputMismatch(
                f"{companion} is given without pixel_values", "pass all that the processor gives"
            )
        return None if pixel_values is None else cut(self._spec, pixel_values, other)

    def _place(
        self, sequences: Sequence[np.ndarray], pictures: list[Picture] | None, on_grid: bool
    ) -> list[PromptImages | None]:
        """Each sequence's images. As in transformers, their positions follow their grids only if asked."""
        if pictures is None:
            return []
        indices = [np.flatnonzero(ids == self._image_token) for ids in sequences]
        counts = [len(own) for own in indices]
        axes = self._rank.program("backbone").spec_as(BackboneSpec).rope_axes
        offsets = [
            marks.grid_offsets(len(ids), at, own)
            if on_grid and axes > 1
            else np.zeros((len(ids) + 1, axes), np.int64)
            for ids, at, own in zip(sequences, indices, marks.deal(pictures, counts), strict=True)
        ]
        if not pictures:
            return []
        parts = zip(self._see(pictures).split(counts), indices, offsets, strict=True)
        return [PromptImages(*part) if len(part[1]) else None for part in parts]

    def _see(self, pictures: list[Picture]) -> torch.Tensor:
        refuse_autocast(self.device)
        with torch.no_grad(), self._backbone.device.selected():
            return self._lock.run(lambda: self._tower.run(pictures))


def _prompts(prompts: Any, options: dict[str, Any]) -> tuple[list[Any], bool]:
    """The prompts of a call, without their padding, and whether there was a single one."""
    input_ids, mask = options.pop("input_ids", None), options.pop("attention_mask", None)
    if (prompts is None) == (input_ids is None):
        raise UsageError("generation needs either prompts or input_ids", "pass one of them")
    prompts = input_ids if prompts is None else prompts
    if mask is None:
        return inputs.split_prompts(prompts)
    flat = inputs.flatten(prompts, mask, None, None)
    return np.split(flat.token_ids, flat.kept.sum(1).cumsum()[:-1]), False
