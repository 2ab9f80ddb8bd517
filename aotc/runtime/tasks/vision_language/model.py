"""The vision-language model that `aotc.load` returns: a decoder whose prompts may hold images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from aotc.errors import InputMismatch, UsageError
from aotc.hf.processor_files import processor_template
from aotc.ir.specs.programs import VisionSpec
from aotc.recipes.options import ATTENTION_BACKENDS
from aotc.runtime.engine.image_embeddings import PromptImages
from aotc.runtime.engine.reader import Prepared
from aotc.runtime.execute.inference import refuse_autocast
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.io.processors import bare_image_processor, open_image
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.tasks.decoder import inputs
from aotc.runtime.tasks.decoder.generation import DecoderRequest
from aotc.runtime.tasks.decoder.model import Decoder, with_prompts
from aotc.runtime.tasks.generative import Prompted
from aotc.runtime.tasks.vision_language import prompts as marks
from aotc.runtime.tasks.vision_language.tower import Tower, token_digests
from aotc.vision.architecture import AS_GIVEN, Picture, ProcessedImage, Token, TwoWay
from aotc.vision.table import read_architecture

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

    from aotc.runtime.rank import Rank


class VisionLanguage(Decoder):
    """A compiled model of images and text. Without images it is used as any decoder is.

    Generation also takes `images` (files or PIL images), or the processor's tensors.
    """

    def __init__(self, rank: "Rank", **options: Any) -> None:
        # First, so that a KV store is sized by the memory that the tower leaves.
        self._tower = Tower(rank)
        super().__init__(rank, **options)
        vision = rank.program("vision").spec_as(VisionSpec)
        self._architecture = read_architecture(vision.architecture)
        self._image_token = vision.image_token_id
        attention = options.get("attention") or rank.manifest.recipe.attention
        self._has_user_attention = attention is not None and attention not in ATTENTION_BACKENDS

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
        pictures = self._take_pictures(others)
        flat = self._flatten(input_ids, attention_mask, position_ids)
        marked = self._take_types(others, input_ids, pictures)
        inputs.check_other_arguments(others)
        sequences = np.split(flat.token_ids, np.cumsum(flat.lengths)[:-1])
        images = self._place(sequences, pictures, marked, on_grid=marked and position_ids is None)
        return self._output(flat, logits_to_keep, others.get("return_dict"), images)

    def image_features(self, pixel_values: Any, **others: Any) -> torch.Tensor:
        """The vision tower alone: `[image tokens, hidden]`, for the image processor's tensors."""
        others["pixel_values"] = pixel_values
        pictures = self._take_pictures(others)
        inputs.check_other_arguments(others)
        if not pictures:
            raise InputMismatch("pixel_values holds no image", "pass what the model's processor gives")
        return self._run_tower(pictures)[:, : self._spec.hidden_size]

    def prepare(self, prompt: Any, images: Any, chat: bool = False) -> dict[str, torch.Tensor]:
        """What the model's processor gives for one prompt and its images, which are files or PIL images."""
        (listed,) = marks.images_by_prompt(images, 1)
        ids, processed = self._illustrate(prompt, listed, ChatOptions(wraps_text=chat))
        input_ids = torch.from_numpy(ids)[None]
        tensors = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        return tensors | self._architecture.call_tensors(input_ids == self._image_token, processed)

    def prepare_request(
        self, prompt: object, max_new_tokens: int | None = None, **options: Any
    ) -> Prepared[PromptImages | None]:
        """Keeps the images' features on the host, as a GPU has no room for those of a long queue."""
        prepared = super().prepare_request(prompt, max_new_tokens, **options)
        if (images := prepared.request.inputs) is None:
            return prepared
        on_host = replace(images, features=images.features.cpu())
        return replace(prepared, request=replace(prepared.request, inputs=on_host))

    def _encode(self, text: Any, chat: ChatOptions) -> list[int]:
        """Gives one image token for each image."""
        if chat.wraps_text and isinstance(text, str):
            text, chat = marks.with_images(text, 0), replace(chat, marks_images=True)
        return super()._encode(marks.in_parts(text) if inputs.is_chat(text) else text, chat)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        files = self._rank.files
        return Tokenizer(files, processor_template(files) if files else None)

    @cached_property
    def _processor(self) -> "BaseImageProcessor":
        files = self._rank.files
        assert files is not None
        return bare_image_processor(files, self._architecture.processors[files.config["model_type"]])

    def _requests_of(
        self, prompts: object, options: dict[str, Any], chat: ChatOptions
    ) -> tuple[list[Prompted[PromptImages | None]], bool]:
        given, single, padded = _prompts(prompts, options)
        as_ids = options.pop("ids", False)
        prompted = with_prompts(self._requests(given, padded, options, chat), given, chat)
        return [each._replace(is_text=False) for each in prompted] if as_ids else prompted, single

    def _requests(
        self, prompts: list[Any], padded: object, options: dict[str, Any], chat: ChatOptions
    ) -> list[DecoderRequest]:
        """Checks every prompt, and then runs the tower on the images of all."""
        images = options.pop("images", None)
        pictures = self._take_pictures(options)
        marked = self._take_types(options, padded, pictures)
        params = self._config.params(options)
        if images is not None:
            if pictures is not None:
                raise UsageError("both images and pixel_values are given", "pass one of them")
            pairs = zip(prompts, marks.images_by_prompt(images, len(prompts)), strict=True)
            made = [self._illustrate(prompt, shown, chat) for prompt, shown in pairs]
            prompts, chat, marked = [ids for ids, _ in made], ChatOptions(), True
            pictures = [
                p for _, shown in made for tensors in shown for p in self._take_pictures(tensors) or ()
            ]
        requests = self._prepare(prompts, params, chat)
        placed = self._place([request.prompt for request in requests], pictures, marked, on_grid=marked)
        if not placed:
            return requests
        digests = iter(token_digests(pictures) if pictures and self._generation.shares_prefixes() else ())
        placed = [each and replace(each, digests=[*islice(digests, len(each.indices))]) for each in placed]
        for each in filter(None, placed):
            self._generation.check_images(each)
        # The engine reads the embeddings on whichever stream it likes.
        self._backbone.device.finish()
        return [replace(request, inputs=each) for request, each in zip(requests, placed, strict=True)]

    def _illustrate(
        self, prompt: Any, images: Sequence[object], chat: ChatOptions
    ) -> tuple[np.ndarray, list[dict[str, torch.Tensor]]]:
        """The ids of `prompt` with its images' tokens in their places, and the tensors of each image."""
        if images and inputs.is_text(prompt):
            prompt, chat = self._encode_for_images(prompt, len(images), chat), ChatOptions()
        ids = self._prompt_ids(prompt, "the prompt", self._limit, chat)
        placeholders, tensors = [], []
        for image in images:
            processed = self._process(image)
            placeholders.append([token for part in processed.placeholder for token in self._part_ids(part)])
            tensors.append(processed.tensors)
            # An image's tensors may take thousands of times the memory of its file.
            inputs.check_length(sum(map(len, placeholders)), "the prompt, in its images alone,", self._limit)
        return marks.expand(ids, self._image_token, placeholders), tensors

    def _encode_for_images(self, prompt: Any, count: int, chat: ChatOptions) -> list[int]:
        """The ids of a string or of messages. A string that marks no image gets all `count` before it."""
        tokenizer, spell_out = self._tokenizer, self._architecture.spell_out
        if not isinstance(prompt, str):
            return tokenizer.encode_chat(marks.in_parts(prompt), spell_out, chat)
        ids = tokenizer.encode(spell_out(prompt))
        if self._image_token in ids:
            if not chat.wraps_text:
                return ids
            return tokenizer.encode_chat(
                marks.with_images(prompt, 0), spell_out, replace(chat, marks_images=True)
            )
        try:
            return tokenizer.encode_chat(marks.with_images(prompt, count), spell_out, chat)
        except UsageError as error:
            raise UsageError(error.message, "put an image token in the text for each image") from None

    def _process(self, image: object) -> ProcessedImage:
        processor, opened = self._processor, open_image(image)
        try:
            return self._architecture.process(processor, opened)
        except ValueError as error:
            raise InputMismatch(
                f"the image processor refused an image of {opened.width} by {opened.height} pixels: {error}",
                "crop or resize it",
            ) from None

    def _part_ids(self, part: str | Token | int) -> list[int]:
        if isinstance(part, Token):
            return [part.id]
        if isinstance(part, int):
            return [self._image_token] * part
        return self._tokenizer.encode(part, add_special_tokens=False)

    def _take_pictures(self, arguments: dict[str, Any]) -> list[Picture] | None:
        """Takes the image tensors out of `arguments`."""
        marks.refuse_other_media(name for name, value in arguments.items() if value is not None)
        names = ("pixel_values", *self._architecture.companions)
        tensors = {name: value for name in names if (value := arguments.pop(name, None)) is not None}
        if tensors and "pixel_values" not in tensors:
            raise InputMismatch(
                f"{next(iter(tensors))} is given without pixel_values", "pass all that the processor gives"
            )
        return self._architecture.cut(tensors) if tensors else None

    def _take_types(
        self, arguments: dict[str, Any], input_ids: object, pictures: list[Picture] | None
    ) -> bool:
        """Takes the token types out of `arguments`, and says whether they mark the image tokens."""
        name = self._architecture.token_types
        types = arguments.pop(name, None) if name else None
        # Any processor gives this one if it is asked to, and a model that has no use for it ignores it.
        arguments.pop("mm_token_type_ids", None)
        if name is None or types is None:
            return False
        if self._architecture.two_way() is TwoWay.NO_LAYER:
            return True
        is_image = inputs.integers(input_ids, "input_ids", 2) == self._image_token
        if not np.array_equal(inputs.integers(types, name, 2), is_image):
            raise InputMismatch(f"{name} is not 1 at each image token and 0 elsewhere", AS_GIVEN)
        if is_image.any() and pictures is None:
            raise InputMismatch(f"{name} marks image tokens, but is given without pixel_values", AS_GIVEN)
        return True

    def _place(
        self, sequences: Sequence[np.ndarray], pictures: list[Picture] | None, marked: bool, on_grid: bool
    ) -> list[PromptImages | None]:
        """Each sequence's images. Only if `marked` do they attend both ways, or lie `on_grid` for RoPE."""
        if pictures is None:
            return []
        indices = [np.flatnonzero(ids == self._image_token) for ids in sequences]
        counts = [len(at) for at in indices]
        by_prompt = marks.pictures_by_prompt(pictures, counts)
        offsets = [
            self._architecture.position_offsets(len(ids), at, shown if on_grid else ())
            for ids, at, shown in zip(sequences, indices, by_prompt, strict=True)
        ]
        if not pictures:
            return []
        two_way = self._architecture.two_way() if marked else TwoWay.NO_LAYER
        if two_way is not TwoWay.NO_LAYER and self._has_user_attention:
            raise UsageError(
                "this model's image tokens attend in both directions, and an attention backend is causal",
                "load it with attention='paged' or 'sdpa' to use images",
            )
        runs = [marks.two_way_runs_at(at, two_way) for at in indices]
        parts = zip(self._run_tower(pictures).split(counts), indices, offsets, runs, strict=True)
        return [PromptImages(*part) if len(part[1]) else None for part in parts]

    def _run_tower(self, pictures: list[Picture]) -> torch.Tensor:
        refuse_autocast(self.device)
        with torch.no_grad(), self._backbone.device.selected():
            return self._lock.run(lambda: self._tower.run(pictures))


def _prompts(prompts: Any, options: dict[str, Any]) -> tuple[list[Any], bool, object]:
    """The prompts of a call without their padding, whether there was just one, and the prompts as given."""
    input_ids, mask = options.pop("input_ids", None), options.pop("attention_mask", None)
    if (prompts is None) == (input_ids is None):
        raise UsageError("generation needs either prompts or input_ids", "pass one of them")
    prompts = input_ids if prompts is None else prompts
    if mask is None:
        listed, single = inputs.split_prompts(prompts)
        return listed, single, prompts
    flat = inputs.flatten(prompts, mask, None, None)
    return np.split(flat.token_ids, flat.kept.sum(1).cumsum()[:-1]), False, prompts
