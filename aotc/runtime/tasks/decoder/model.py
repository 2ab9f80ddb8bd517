"""The decoder that `aotc.load` returns."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

from aotc.errors import Error, InputMismatch, UsageError
from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.attention.spec import sites_among
from aotc.layers.attention.user_backend import UserAttention
from aotc.platform.paths import PathLike
from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.engine.capacity import Limit, StoreOptions, context_limit
from aotc.runtime.engine.client import Client
from aotc.runtime.engine.image_embeddings import PromptImages, two_way_runs
from aotc.runtime.engine.usage import Usage
from aotc.runtime.execute.inference import refuse_autocast
from aotc.runtime.execute.outputs import Output
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.locks import FairLock
from aotc.runtime.sampling.config import GenerationConfig
from aotc.runtime.sampling.params import SamplingParams, is_integer
from aotc.runtime.tasks.decoder import inputs
from aotc.runtime.tasks.decoder.generation import DecoderRequest, Generation
from aotc.runtime.tasks.decoder.media import names_in, refuse_media
from aotc.runtime.tasks.generative import Generative, Prompted

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank

# The images of each sequence of a batch. It is empty if no sequence has any.
_Images: TypeAlias = Sequence[PromptImages | None]


class Decoder(Generative[PromptImages | None]):
    """A compiled language model. Threads may share it; ranks must all make the same calls in order."""

    def __init__(
        self,
        rank: "Rank",
        *,
        max_model_len: int | None = None,
        kv_cache_bytes: int | None = None,
        kv_cache_fraction: float | None = None,
        prefix_caching: bool = True,
        attention: str | UserAttention | None = None,
    ) -> None:
        store = StoreOptions(kv_cache_bytes, kv_cache_fraction, prefix_caching)
        self._spec = rank.program("backbone").spec_as(BackboneSpec)
        self._limit = context_limit(self._spec, max_model_len)
        if attention is None:
            attention = rank.manifest.recipe.attention or "paged"
        self._rank = rank
        self._config = GenerationConfig.read(rank.files)
        self._backbone = Backbone(rank, attention)
        self._lock = FairLock()
        self._generation = Generation(rank, self._backbone, self._lock, self._limit, store)
        self.stats = rank.stats
        self.manifest = rank.manifest
        self.device = rank.device
        self.sites = sites_among(self._backbone.specs)
        self.vocab_size = self._backbone.vocab_size
        self.max_model_len = self._limit.tokens

    def client(self) -> Client[PromptImages | None]:
        """What every call of this model runs its requests through."""
        return self._generation.client()

    def usage(self) -> Usage:
        """How full the KV cache and the queue are. Any thread may call it, and it waits for no step."""
        return self._generation.usage()

    def weight_types(self) -> dict[str, torch.Tensor]:
        """A tensor with no data for each weight as this rank holds it, by its name in the program."""
        return {name: tensor.to("meta") for name, tensor in self._backbone.executor.weights.items()}

    def __call__(
        self,
        input_ids: object = None,
        attention_mask: object = None,
        position_ids: object = None,
        *,
        logits_to_keep: int = 0,
        **others: object,
    ) -> Any:
        """The eager model's `logits`, `[batch, length, vocabulary]`, with zeros where the mask is 0."""
        refuse_media(others, self._spec.omits_towers)
        inputs.check_other_arguments(others)
        flat = self._flatten(input_ids, attention_mask, position_ids)
        return self._output(flat, logits_to_keep, others.get("return_dict"))

    def step(self, token_ids: object, positions: object, logits_at: object) -> torch.Tensor:
        """One forward pass on a flat batch: the logits of the rows `logits_at`.

        Nothing is kept between calls, so a sequence can only be continued by an attention backend that has a
        KV cache of its own.
        """
        ids = inputs.integers(token_ids, "token_ids", 1)
        where = inputs.integers(positions, "positions", 1)
        rows = (
            np.zeros(0, dtype=np.int64)
            if inputs.is_empty(logits_at)
            else inputs.integers(logits_at, "logits_at", 1)
        )
        if len(where) != len(ids):
            raise InputMismatch(
                f"there are {len(ids)} token_ids but {len(where)} positions",
                "pass one position for each token",
            )
        inputs.check_token_ids(ids, "token_ids", self.vocab_size)
        inputs.check_positions(where, "positions", self._limit)
        inputs.check_below(
            rows, len(ids), "logits_at", "the rows of the batch", "pass indices into token_ids"
        )
        lengths = inputs.whole_lengths(where)
        if lengths is None and self._backbone.has_states:
            raise InputMismatch(
                "positions must count up from 0 for each sequence, as step keeps no state for the mixers",
                "use generate",
            )
        if lengths is None and self._backbone.needs_memory:
            raise InputMismatch(
                "positions must count up from 0 for each sequence, because step keeps no keys or values",
                "use generate, or load with attention= a backend that has its own KV cache",
            )
        start = self._spec.long_rope_from
        last = inputs.last_positions(where, lengths, start) if start else None
        return self._forward(ids, where, rows, lengths, last)

    def warmup(self) -> None:
        """Does what the first calls would: opens artifacts, settles weights, and captures every graph."""
        self._rank.open_all()
        self._lock.run(lambda: self._backbone.huge_pages.move(everything=True))
        self._generation.capture_graphs()
        # Token ids need no tokenizer, and a call with text reports what is wrong with it.
        with suppress(Error):
            _ = self._tokenizer
        if self._generation.limit().tokens >= 4:
            requests = self._prepare([[0, 0]], SamplingParams(max_new_tokens=2), ChatOptions())
            self._generation.client().complete(requests)

    def load_lora(self, folder: PathLike) -> None:
        """Applies the adapter that peft saved in `folder`, in place of any other, to every later step."""
        from aotc.runtime.weights.lora import load_adapter

        with self._backbone.device.in_order():
            self._generation.change_weights(lambda: load_adapter(self._rank, self._backbone.executor, folder))

    def unload_lora(self) -> None:
        """Goes back to the base model's weights."""
        from aotc.runtime.weights.lora import unload_adapter

        with self._backbone.device.in_order():
            self._generation.change_weights(lambda: unload_adapter(self._rank, self._backbone.executor))

    def decode(self, ids: object) -> str:
        """The text of `ids`, without special tokens."""
        if inputs.is_empty(ids):
            return ""
        array = inputs.integers(ids, "ids", 1)
        inputs.check_token_ids(array, "ids", self.vocab_size)
        return self._tokenizer.decode(array.tolist())

    def text_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Yields the text of `ids` as they come, never splitting a character."""
        return self._tokenizer.decode_stream(ids)

    def _encode(self, text: object, chat: ChatOptions) -> list[int]:
        if inputs.is_chat(text) and self._backbone.image_embedder is None:
            refuse_media(names_in(text), self._spec.omits_towers)
        return super()._encode(text, chat)

    def _stop(self) -> None:
        self._generation.close()

    def _flatten(self, input_ids: object, attention_mask: object, position_ids: object) -> inputs.Flattened:
        flat = inputs.flatten(input_ids, attention_mask, position_ids, self._backbone.gap_objection)
        inputs.check_token_ids(flat.token_ids, "input_ids", self.vocab_size)
        inputs.check_length(max(flat.lengths), "input_ids", self._limit)
        inputs.check_positions(flat.positions, "position_ids", self._limit)
        if self._spec.counts_tokens:
            inputs.check_counted(flat)
        return flat

    def _output(
        self, flat: inputs.Flattened, logits_to_keep: int, return_dict: object, images: _Images = ()
    ) -> Output | tuple[torch.Tensor]:
        if not is_integer(logits_to_keep) or logits_to_keep < 0:
            raise InputMismatch(
                f"logits_to_keep must be a whole number from 0 up, not {logits_to_keep!r}",
                "pass how many of the last positions you want, or use step to pick rows",
            )
        wanted = flat.kept[:, -logits_to_keep:]
        rows = (flat.kept.cumsum().reshape(flat.kept.shape) - 1)[:, -logits_to_keep:][wanted]
        # Eager picks one form of RoPE for a whole call.
        last = np.full_like(flat.positions, flat.last_position) if self._spec.long_rope_from else None
        logits = self._forward(flat.token_ids, flat.positions, rows, flat.lengths, last, images)
        if not wanted.all():
            padded = logits.new_zeros(wanted.size, logits.shape[1])
            logits = padded.index_copy_(0, self._backbone.device.upload(np.flatnonzero(wanted)), logits)
        logits = logits.view(*wanted.shape, -1)
        return (logits,) if return_dict is False else Output(logits=logits)

    def _requests_of(
        self, prompts: object, options: dict[str, Any], chat: ChatOptions
    ) -> tuple[list[Prompted[PromptImages | None]], bool]:
        refuse_media(options, self._spec.omits_towers)
        params = self._config.params(options)
        listed, single = inputs.split_prompts(prompts)
        return with_prompts(self._prepare(listed, params, chat), listed, chat), single

    def _prepare(
        self, prompts: list[object], params: SamplingParams, chat: ChatOptions
    ) -> list[DecoderRequest]:
        """Checks every prompt before any of them runs."""
        refuse_autocast(self.device)
        limit = self._generation.limit()
        ids = [
            self._prompt_ids(prompt, "the prompt" if len(prompts) == 1 else f"prompt {index}", limit, chat)
            for index, prompt in enumerate(prompts)
        ]
        return self._generation.requests(ids, params)

    def _prompt_ids(self, prompt: object, name: str, limit: Limit, chat: ChatOptions) -> np.ndarray:
        if isinstance(prompt, str) and not prompt:
            raise InputMismatch(f"{name} is empty", "pass some text")
        ids = inputs.integers(self._encode(prompt, chat) if inputs.is_text(prompt) else prompt, name, 1)
        if chat.wraps_text and not inputs.is_text(prompt):
            raise UsageError("chat=True needs text, but the prompt is token ids", "pass a string or messages")
        inputs.check_length(len(ids), name, limit)
        inputs.check_token_ids(ids, name, self.vocab_size)
        return ids

    def _forward(
        self,
        token_ids: np.ndarray,
        positions: np.ndarray,
        rows: np.ndarray,
        lengths: list[int] | None,
        last_positions: np.ndarray | None,
        images: _Images = (),
    ) -> torch.Tensor:
        """One pass on the caller's stream, apart from any generation."""
        refuse_autocast(self.device)
        backbone = self._backbone
        upload = backbone.device.upload

        def run() -> torch.Tensor:
            where = upload(positions)
            memory, spans = (None, []) if lengths is None else backbone.lay_out_whole(lengths)
            # The program needs at least one row of logits.
            at = upload(rows if len(rows) else np.zeros(1, dtype=np.int64))
            embeddings = None
            prompts = [(each, span) for each, span in zip(images, spans, strict=False) if each]
            if embedder := backbone.image_embedder:
                embeddings = embedder.blank(len(token_ids))
                embedder.place(embeddings, prompts)
            cuts = backbone.bind(memory, where, spans, two_way=two_way_runs(prompts))
            last = None if last_positions is None else upload(last_positions)
            return backbone.run(upload(token_ids), where, at, cuts, embeddings, last)[: len(rows)]

        # Not inference mode, whose results the caller could not change in place.
        with torch.no_grad(), backbone.device.selected():
            return self._lock.run(run)


def with_prompts(
    requests: Sequence[DecoderRequest], prompts: Sequence[object], chat: ChatOptions
) -> list[Prompted[PromptImages | None]]:
    """Each request with what its answer's form depends on."""
    pairs = zip(requests, prompts, strict=True)
    return [
        Prompted(
            request, len(request.prompt), inputs.is_text(prompt), chat.wraps_text or inputs.is_chat(prompt)
        )
        for request, prompt in pairs
    ]
