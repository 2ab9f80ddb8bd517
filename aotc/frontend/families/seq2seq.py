"""The encoder-decoder family: `encoder` runs once, and `decoder` once for each token.

Both come from one trace of the model's forward, split by what depends on the decoder's tokens. So the
keys and values of cross-attention are among the encoder's results, whatever the architecture.
"""

import inspect
from collections.abc import Iterator

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from aotc.compiler.build import TracedProgram
from aotc.compiler.passes.hoist import hoist
from aotc.errors import BuildError
from aotc.frontend.families.family import FamilyFrontend, FamilyTrace, ModelSource
from aotc.frontend.families.padded import Input, PaddedForward, Tensors, finish, longest, make_model, trace
from aotc.frontend.families.samples import (
    ModelPair,
    Sample,
    SampleInputs,
    batch_sizes,
    padded_inputs,
    random_tokens,
    text_prompts,
)
from aotc.frontend.hf.tasks import class_name
from aotc.ir.specs.programs import PaddedSpec, Seq2SeqSpec
from aotc.ops.history import HISTORY, define_history
from aotc.recipes.recipe import Recipe

_LAYER_COUNTS = ("decoder_layers", "num_decoder_layers", "num_hidden_layers")


def _trace(source: ModelSource, recipe: Recipe) -> FamilyTrace:
    """The programs `encoder` and `decoder`. The decoder takes every token so far, and reads the last."""
    define_history()
    config = source.config
    model = make_model(class_name(config, source.task), config, recipe)
    vocab_size = model.get_output_embeddings().weight.shape[0]
    inputs = _encoder_inputs(model)
    stops = {name: each.stop for name, each in inputs.items() if name.endswith("_ids")}
    inputs["decoder_input_ids"] = Input(("batch size", "decoder's length"), stop=vocab_size)
    forward = PaddedForward(model, inputs, _LastToken(model))
    limits: dict[str, int | None] = {
        size: None for each in inputs.values() for size in each.shape if isinstance(size, str)
    }
    forward.rehearse(dict.fromkeys(limits, 2))
    positions = getattr(config, "max_position_embeddings", None)
    if "length" in limits:
        limits["length"] = longest(forward, limits, "length", positions)
    positions = getattr(config, "max_target_positions", positions)
    limits["decoder's length"] = longest(forward, limits, "decoder's length", positions)

    graph, _, code = trace(forward, limits)
    if not any(op.op == HISTORY for op in graph.ops()):
        raise BuildError("its decoder does not keep keys and values in transformers' cache")
    encoder, decoder = hoist(graph, "decoder_input_ids")
    programs = {
        "encoder": TracedProgram([finish(encoder)], PaddedSpec(limits.get("length"), stops)),
        "decoder": TracedProgram([finish(decoder)], Seq2SeqSpec(vocab_size, limits["decoder's length"])),
    }
    return FamilyTrace([programs], code, [])


def _encoder_inputs(model: PreTrainedModel) -> dict[str, Input]:
    config = model.config
    if model.main_input_name == "input_ids":
        shape, vocab_size = ("batch size", "length"), model.get_input_embeddings().weight.shape[0]
        return {"input_ids": Input(shape, stop=vocab_size), "attention_mask": Input(shape)}
    if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        # Whisper's convolutions make one position of two frames.
        frames = 2 * config.max_source_positions
        return {"input_features": Input(("batch size", config.num_mel_bins, frames), model.dtype)}
    raise BuildError(f"its encoder takes {model.main_input_name}, not token ids or Whisper's features")


class _LastToken:
    """The model's forward on the decoder's last token, with a cache that stands for the earlier ones."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.keyword = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        self.layers = max(getattr(model.config, name, None) or 0 for name in _LAYER_COUNTS)

    def __call__(self, model: PreTrainedModel, inputs: Tensors) -> Tensors:
        tokens = inputs["decoder_input_ids"]
        history = Cache(layers=[_History(tokens.shape[1], layer) for layer in range(self.layers)])
        cross = Cache(layers=[_NoHistory() for _ in range(self.layers)])
        last = {"decoder_input_ids": tokens[:, -1, None], self.keyword: EncoderDecoderCache(history, cross)}
        output = model(**(inputs | last), use_cache=True, return_dict=True)
        return {"encoder_last_hidden_state": output.encoder_last_hidden_state, "logits": output.logits[:, 0]}


class _History(DynamicLayer):
    """A layer's self-attention keys and values, which the runtime holds."""

    def __init__(self, length: int, layer: int) -> None:
        super().__init__()
        self.length, self.layer = length, layer

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: object, **options: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        history = torch.ops.aotc.history
        return history(keys, self.length, 2 * self.layer), history(values, self.length, 2 * self.layer + 1)

    def get_seq_length(self) -> int:
        return self.length - 1


class _NoHistory(DynamicLayer):
    """Stays empty, so that cross-attention's keys and values are worked out in the trace."""

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: object, **options: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return keys, values


def _samples(pair: ModelPair) -> Iterator[Sample]:
    for batch in batch_sizes(pair):
        yield SampleInputs(padded_inputs(pair, batch) | {"decoder_input_ids": random_tokens(pair, batch, 3)})
    yield from text_prompts(pair)


FRONTEND = FamilyFrontend(_trace, _samples)
