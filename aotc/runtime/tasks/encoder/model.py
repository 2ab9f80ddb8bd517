"""The encoder that `aotc.load` returns."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from aotc.errors import Error, InputMismatch, UsageError
from aotc.ir.expr import evaluate
from aotc.ir.plan import Program, Weight
from aotc.ir.specs.programs import PaddedSpec
from aotc.ops.dispatch import find_dtype
from aotc.runtime.closing import Closable
from aotc.runtime.execute.executor import Executor
from aotc.runtime.execute.outputs import Output
from aotc.runtime.io.processors import ImageProcessor
from aotc.runtime.io.text import Encoded, Tokenizer
from aotc.runtime.rank import Rank
from aotc.runtime.tasks.batches import Rows, check_texts, image_batches, in_order, listed, text_batches
from aotc.runtime.tasks.encoder.answers import WINDOW, Answer, best_answer
from aotc.runtime.tasks.encoder.entities import find_entities, pick_strategy
from aotc.runtime.tasks.encoder.sentence_modules import BY_HAND
from aotc.runtime.tasks.encoder.sentences import Sentences, read_cross_encoder, read_embedder
from aotc.runtime.tasks.encoder.windows import Window, split_windows
from aotc.runtime.tasks.padded import PaddedProgram, by_name
from aotc.runtime.weights.checkpoint import Checkpoint
from aotc.runtime.weights.packed.finding import PackedWeight
from aotc.runtime.weights.reading import holds, load_weights


class Encoder(Closable):
    """A compiled model of text or images that runs in one pass. Threads may share it."""

    def __init__(self, rank: Rank) -> None:
        assert rank.files is not None
        self._rank, self._files = rank, rank.files
        self.stats, self.manifest, self.device = rank.stats, rank.manifest, rank.device
        program = rank.program("forward")
        spec = program.spec_as(PaddedSpec)
        # None stands for an output that the caller does not get.
        self._names: list[str | None] = list(spec.outputs)
        pooler = [weight for weight in program.weights.values() if weight.name in spec.pooler_weights]
        has_head = "head" in rank.manifest.programs
        # A checkpoint may lack these two. None stands for random weights, which lack nothing.
        checkpoint = rank.checkpoint() if pooler or has_head else None
        if checkpoint and not _holds(checkpoint, pooler):
            executor = _with_zeros(rank, program, pooler)
            self._names[self._names.index("pooler_output")] = None
        else:
            executor = rank.executor("forward", {}, replay=True)
        self._forward = PaddedProgram(program, executor, rank.device)
        self._positional = list(program.variants[0].inputs)[:2]
        self._has_head = has_head and (
            checkpoint is None or _holds(checkpoint, list(rank.program("head").weights.values()))
        )
        # The head is made on first use, from the files as they are now.
        self._read_head = rank.reader("head") if self._has_head else None
        self._classifies = rank.manifest.task == "classify"
        self.takes_images = self._forward.main == "pixel_values"
        self.finds_answers = "start_logits" in self._names
        built = rank.manifest.identity.saved["architectures"][0]
        self.finds_entities = self._classifies and built.endswith("ForTokenClassification")
        self.max_length, self.input_shape = self._forward.max_length, self._forward.shape
        self._sentences_or_refusal = self._read_sentences()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        """The eager model's outputs, for what its tokenizer or processor gives."""
        output = self._run(by_name(self._positional, args, kwargs))
        if self._has_head:
            with torch.no_grad():
                (logits,) = self._head.run(output.last_hidden_state)
            output = Output(logits=logits, **output)
        return tuple(output.values()) if kwargs.get("return_dict") is False else output

    def embed(
        self, inputs: object, *, prompt: str | None = None, prompt_name: str | None = None
    ) -> torch.Tensor:
        """A float32 vector for a text or an image, or a row for each of a list.

        `prompt` goes before each text. `prompt_name` picks one that the model lists, not its default.
        """
        sentences = self._embedder()
        prompt = sentences.prompt(prompt, prompt_name)
        if self.takes_images:
            if prompt:
                raise InputMismatch(f"{self._files.name} takes images, which have no prompt", "leave it out")
            return self._each(inputs, self._image_batches, lambda out, _: _image_vector(out, sentences))
        skipped = self._prompt_length(prompt) if prompt else 0

        def batches(texts: list[Any]) -> Iterator[Rows]:
            check_texts(texts, pairs=False)
            return self._text_batches([prompt + text for text in texts])

        return self._each(
            inputs, batches, lambda out, mask: sentences.pool(out.last_hidden_state, mask, skipped)
        )

    def embed_ids(self, rows: Sequence[list[int]]) -> torch.Tensor:
        """A float32 vector for each list of token ids, to which nothing is added."""
        sentences, encoded = self._embedder(), [Encoded(row, None) for row in rows]
        if self.max_length and (longest := max(map(len, rows))) > self.max_length:
            raise InputMismatch(
                f"an input has {longest} tokens, past the model's limit of {self.max_length}", "shorten it"
            )
        marks = set(self._tokenizer.encode(""))
        if not all(marks.issubset(row) for row in rows):
            raise InputMismatch(
                f"an input lacks the ids {sorted(marks)}, which this model's tokenizer gives every text",
                "send text, not another tokenizer's ids; LangChain needs check_embedding_ctx_length=False",
            )
        return in_order(
            text_batches(encoded, self._forward, self._files.config),
            lambda batch: sentences.pool(self._run(batch).last_hidden_state, batch["attention_mask"]),
        )

    def count_tokens(self, texts: list[Any]) -> int:
        """How many tokens `embed` or `classify` gives the model for these texts or pairs."""
        return sum(len(each.ids) for each in self._encode(self._after_default_prompt(texts)))

    def classify(self, inputs: object) -> torch.Tensor:
        """The float32 logits of a text, a tuple of two texts or an image, or a row for each of a list."""
        if "logits" not in self._names:
            raise UsageError(
                f"{self._files.name} has no head that classifies a whole input",
                f"use {'answer' if self.finds_answers else 'embed'}, or call the model",
            )

        def batches(texts: list[Any]) -> Iterator[Rows]:
            check_texts(texts, pairs=True)
            return self._text_batches(self._after_default_prompt(texts))

        return self._each(inputs, self._image_batches if self.takes_images else batches, _whole_logits)

    def rank_labels(self, logits: torch.Tensor) -> list[dict[str, Any]]:
        """The `label` and `score` of each class for one row of logits, the likeliest first."""
        config = self._files.config
        if activation := self._sentences.activation:
            scores = activation(logits)
        elif config.get("problem_type") == "regression":
            scores = logits
        elif config.get("problem_type") == "multi_label_classification" or len(logits) == 1:
            scores = logits.sigmoid()
        else:
            scores = logits.softmax(0)
        names = config.get("id2label") or {}
        ranked = sorted(enumerate(scores.tolist()), key=lambda pair: -pair[1])
        return [{"label": names.get(str(index), f"LABEL_{index}"), "score": score} for index, score in ranked]

    def entities(
        self,
        texts: str | Sequence[str],
        *,
        aggregation_strategy: str | None = None,
        ignore_labels: Collection[str] = ("O",),
    ) -> Any:
        """The entities that a token classifier finds in a text of any length, or in each of a list."""
        if not self.finds_entities:
            raise UsageError(f"{self._files.name} has no head that labels tokens", "use a token classifier")
        items, many = listed(texts)
        check_texts(items, pairs=False)
        strategy = pick_strategy(aggregation_strategy, self._tokenizer)
        ignored = [ignore_labels] if isinstance(ignore_labels, str) else ignore_labels
        windows = [self._windows(text) for text in items]
        outputs = iter(self._token_outputs([window for each in windows for window in each], ["logits"]))
        names = self._files.config.get("id2label") or {}
        found = [
            find_entities(text, [(window, next(outputs)[0]) for window in each], names, strategy, ignored)
            for text, each in zip(items, windows, strict=True)
        ]
        return found if many else found[0]

    def answer(
        self, question: str, context: str, *, max_answer_len: int = 15, handle_impossible_answer: bool = False
    ) -> Answer:
        """The span of `context`, which may have any length, that best answers `question`."""
        if not self.finds_answers:
            raise UsageError(
                f"{self._files.name} has no head that finds answers", "use a question-answering model"
            )
        check_texts([question, context], pairs=False)
        windows = self._windows(context, question, WINDOW)
        outputs = self._token_outputs(windows, ["start_logits", "end_logits"])
        scored = list(zip(windows, outputs, strict=True))
        return best_answer(context, scored, max_answer_len, handle_impossible_answer)

    def warmup(self) -> None:
        """Opens every artifact and runs each batch size. Another length's CUDA graph comes on first use."""
        self._rank.open_all()
        if not self.takes_images:
            with contextlib.suppress(Error):  # Ids need no tokenizer, and a call with text raises again.
                self._encode([""])
        rest = [
            size if isinstance(size, int) else min(16, self.max_length or 16)
            for size in self._forward.shape[1:]
        ]
        for size in self.manifest.recipe.batch_sizes:
            self(torch.zeros(size, *rest, dtype=torch.float32 if self.takes_images else torch.long))

    def _run(self, arguments: Mapping[str, object]) -> Output:
        results = self._forward(arguments)
        return Output({name: result for name, result in zip(self._names, results, strict=True) if name})

    def _each(
        self,
        inputs: object,
        batches: Callable[[list[Any]], Iterator[Rows]],
        result: Callable[[Output, torch.Tensor | None], torch.Tensor],
    ) -> torch.Tensor:
        # To a classifier, a tuple is one pair of texts.
        items, many = listed(inputs, list if self._classifies else (list, tuple))
        rows = in_order(batches(items), lambda batch: result(self._run(batch), batch.get("attention_mask")))
        return rows if many else rows[0]

    def _read_sentences(self) -> Sentences | UsageError:
        """A setting that is refused stops `embed` and `classify`, and not a call of the model itself."""
        try:
            if self._classifies:
                return read_cross_encoder(self._files, self.takes_images, self.manifest.recipe.dtype)
            return read_embedder(self._files, self.takes_images, self.device)
        except UsageError as refusal:
            return refusal

    def _embedder(self) -> Sentences:
        if "last_hidden_state" not in self._names:
            raise UsageError(f"{self._files.name} was built to classify", "build it with --task embed")
        return self._sentences

    def _after_default_prompt(self, texts: list[Any]) -> list[Any]:
        prompt = self._sentences.default_prompt
        return [prompt + text if isinstance(text, str) else (prompt + text[0], text[1]) for text in texts]

    def _encode(self, texts: list[Any]) -> list[Encoded]:
        limits = (self._sentences.max_length or self._tokenizer.max_length, self.max_length)
        return self._tokenizer.encode_truncated(texts, min(filter(None, limits), default=None))

    def _prompt_length(self, prompt: str) -> int:
        """How many of a text's first tokens count as its prompt: all of the prompt's but a closing one."""
        ids = self._encode([prompt])[0].ids
        return len(ids) - 1 if ids and ids[-1] in self._tokenizer.special_ids else len(ids)

    def _text_batches(self, texts: list[Any]) -> Iterator[Rows]:
        return text_batches(self._encode(texts), self._forward, self._files.config)

    def _image_batches(self, images: list[object]) -> Iterator[Rows]:
        return image_batches(images, self._processor)

    def _windows(self, text: str, question: str | None = None, most: int | None = None) -> list[Window]:
        limit = min(filter(None, (most, self._tokenizer.max_length, self.max_length)), default=None)
        return split_windows(self._tokenizer, text, question, limit)

    def _token_outputs(self, windows: Sequence[Window], names: Sequence[str]) -> list[torch.Tensor]:
        """For each window, these outputs for each of its tokens, stacked in float32 on the host."""
        found = {}
        for places, batch in text_batches(
            [each.encoded for each in windows], self._forward, self._files.config
        ):
            output = self._run(batch)
            rows = torch.stack([output[name] for name in names], 1).float().cpu()
            for place, row in zip(places, rows, strict=True):
                found[place] = row[:, : len(windows[place].encoded.ids)]
        return [found[place] for place in range(len(windows))]

    @cached_property
    def _head(self) -> Executor:
        assert self._read_head is not None
        weights = load_weights(self._rank.program("head"), self._read_head, self.device, {})
        return self._rank.bind("head", weights, {}, replay=False)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._files, lower_case=self._sentences.lower_case)

    @property
    def _sentences(self) -> Sentences:
        found = self._sentences_or_refusal
        if isinstance(found, UsageError):
            raise UsageError(found.message, found.hint)
        return found

    @cached_property
    def _processor(self) -> ImageProcessor:
        return ImageProcessor(self._files)


def _holds(checkpoint: Checkpoint, weights: Sequence[Weight]) -> bool:
    return all(weight.stored or holds(checkpoint, weight) for weight in weights)


def _with_zeros(rank: Rank, program: Program, absent: Sequence[Weight]) -> Executor:
    """`forward`, with zeros for the weights of an output that the caller will not get."""
    present = rank.reader("forward")

    def read(weight: Weight) -> torch.Tensor | PackedWeight:
        if weight in absent:
            shape = [evaluate(size, {}) for size in weight.type.shape]
            return torch.zeros(shape, dtype=find_dtype(weight.type.dtype))
        return present(weight)

    with torch.no_grad():
        return rank.bind("forward", load_weights(program, read, rank.device, {}), {}, replay=True)


def _image_vector(output: Output, sentences: Sentences) -> torch.Tensor:
    if sentences.pooling:
        if output.last_hidden_state.dim() != 3:
            raise UsageError("the Pooling module needs tokens, and this model gives feature maps", BY_HAND)
        return sentences.pool(output.last_hidden_state, None)
    if "pooler_output" in output:
        return output.pooler_output.flatten(1)
    hidden = output.last_hidden_state
    return hidden[:, 0] if hidden.dim() == 3 else hidden.flatten(2).mean(2)


def _whole_logits(output: Output, _: object) -> torch.Tensor:
    if output.logits.dim() != 2:
        raise UsageError(
            "this model classifies each token, not a whole text", "use entities, or call the model"
        )
    return output.logits
