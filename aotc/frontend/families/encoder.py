"""The encoder family: one program, `forward`, from a padded batch of tokens or images to the outputs."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from aotc.compiler.build import TracedProgram
from aotc.compiler.graph import Graph
from aotc.errors import BuildError
from aotc.frontend.families.family import FamilyFrontend, FamilyTrace, ModelSource
from aotc.frontend.families.padded import Input, PaddedForward, Tensors, finish, longest, make_model, trace
from aotc.frontend.families.samples import (
    TEXT,
    ModelPair,
    Sample,
    SampleInputs,
    SampleResult,
    batch_sizes,
    padded_inputs,
)
from aotc.frontend.hf.tasks import class_name, masked_lm_name
from aotc.hf.auto_tokenizer import describe
from aotc.hf.files import ModelFiles
from aotc.hf.image_size import image_size
from aotc.ir.plan import Arg, Return
from aotc.ir.specs.programs import PaddedSpec
from aotc.recipes.recipe import Recipe

_STORY = "Ana Müller left Siemens for Paris in May."


def _trace(source: ModelSource, recipe: Recipe) -> FamilyTrace:
    """The program `forward`. A model that predicts masked tokens has `head` too, which `embed` can skip."""
    config = source.config
    model = make_model(class_name(config, source.task), config, recipe)
    model.config.use_cache = False
    limits: dict[str, int | None] = {"batch size": None}
    inputs = _inputs(model, source.files)
    forward = PaddedForward(model, inputs, tensor_outputs)
    if "input_ids" in inputs:
        limits["length"] = None
        forward.rehearse(dict.fromkeys(limits, 2))
        limits["length"] = longest(
            forward, limits, "length", getattr(config, "max_position_embeddings", None)
        )
    graph, outputs, code = trace(forward, limits)
    spec = PaddedSpec(
        max_length=limits.get("length"),
        stops={name: each.stop for name, each in inputs.items() if name.endswith("_ids")},
        ignored=tuple(_ignored(model, inputs)),
        outputs=tuple(outputs),
        pooler_weights=tuple(_pooler_weights(graph, outputs)),
    )
    programs = {"forward": TracedProgram([finish(graph)], spec)}
    if source.task == "embed" and (name := masked_lm_name(config)):
        programs["head"] = _trace_head(
            make_model(name, config, recipe), graph.shape(results_of(graph)[0])[-1]
        )
    return FamilyTrace([programs], code, [])


def _inputs(model: PreTrainedModel, files: ModelFiles) -> dict[str, Input]:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    if model.main_input_name == "pixel_values":
        shape = ("batch size", getattr(config, "num_channels", 3), *image_size(files))
        return {"pixel_values": Input(shape, model.dtype)}
    if model.main_input_name != "input_ids" or "pixel_values" in parameters:
        raise BuildError(f"{type(model).__name__} takes more than token ids, or than images, alone")
    return token_inputs(model, model.get_input_embeddings().weight.shape[0], config)


def token_inputs(model: PreTrainedModel, vocabulary: int, config: PreTrainedConfig) -> dict[str, Input]:
    """Those of a tokenizer's tensors that `model` takes. `config` is that of its part for text."""
    parameters, tokens = inspect.signature(model.forward).parameters, Input(("batch size", "length"))
    inputs = {"input_ids": replace(tokens, stop=vocabulary)}
    if "attention_mask" in parameters:
        inputs["attention_mask"] = tokens
    types = getattr(config, "type_vocab_size", 0)
    if "token_type_ids" in parameters and types:
        inputs["token_type_ids"] = replace(tokens, stop=types)
    return inputs


def _ignored(model: PreTrainedModel, inputs: Mapping[str, Input]) -> list[str]:
    """What a tokenizer may give that this model takes no notice of."""
    if "input_ids" not in inputs:
        return []
    parameters = inspect.signature(model.forward).parameters
    unused = [name for name in ("attention_mask", "token_type_ids") if name not in parameters]
    if getattr(model.config, "type_vocab_size", None) == 0:
        unused.append("token_type_ids")
    return unused


def tensor_outputs(model: PreTrainedModel, inputs: Tensors) -> Tensors:
    """The outputs of `model` that are tensors."""
    output = model(**inputs, return_dict=True)
    return {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}


def results_of(graph: Graph) -> tuple[Arg, ...]:
    """What a graph from `trace` returns."""
    end = graph.steps[-1]
    assert isinstance(end, Return) and isinstance(end.value, tuple)
    return end.value


def _pooler_weights(graph: Graph, outputs: list[str]) -> list[str]:
    """The weights that only `pooler_output` needs. Many checkpoints leave them out."""
    rest = graph.copy()
    rest.steps[-1] = Return(
        tuple(r for r, n in zip(results_of(graph), outputs, strict=True) if n != "pooler_output")
    )
    rest.prune()
    return [weight.name for name, weight in graph.weights.items() if name not in rest.weights]


class _SkippedEncoder(torch.nn.Module):
    """Stands in for the encoder under a head: its input is its result."""

    def forward(
        self, *args: object, inputs_embeds: torch.Tensor, **options: object
    ) -> BaseModelOutputWithPoolingAndCrossAttentions:
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=inputs_embeds)


def _trace_head(model: PreTrainedModel, width: int) -> TracedProgram:
    model.base_model.forward = _SkippedEncoder().forward
    forward = PaddedForward(
        model, {"inputs_embeds": Input(("batch size", "length", width), model.dtype)}, tensor_outputs
    )
    graph, outputs, _ = trace(forward, {"batch size": None, "length": None})
    # It is one large product, which code for each batch size would not speed up.
    graph.batch = ()
    return TracedProgram([finish(graph)], PaddedSpec(outputs=tuple(outputs)))


def _samples(pair: ModelPair) -> Iterator[Sample]:
    for batch in batch_sizes(pair):
        yield SampleInputs(padded_inputs(pair, batch))
    if pair.tokenizer is None:
        return
    name = type(pair.eager).__name__
    if name.endswith("ForSequenceClassification"):
        for texts in ((TEXT,), (TEXT, "The Nile.")):
            tensors = pair.tokenizer(*texts, return_tensors="pt").to(pair.eager.device)
            given = texts if len(texts) > 1 else texts[0]
            actual, expected = pair.loaded.classify(given), pair.eager(**tensors).logits[0]
            yield SampleResult(f"the result of classify({given!r})", actual, expected)
    # A tokenizer that is all Python gives no offsets, so its model takes only ids.
    elif name.endswith("ForTokenClassification") and not describe(pair.tokenizer).python_encode:
        yield _entity_scores(pair)
    elif name.endswith("ForQuestionAnswering") and not describe(pair.tokenizer).python_encode:
        yield _answer_score(pair)


def _entity_scores(pair: ModelPair) -> SampleResult:
    """Rounding may choose the other of two labels that are nearly tied, so eager scores aotc's groups."""
    assert pair.tokenizer is not None
    tensors = pair.tokenizer(_STORY, return_offsets_mapping=True, return_tensors="pt").to(pair.eager.device)
    starts, ends = tensors.pop("offset_mapping")[0].T
    best = pair.eager(**tensors).logits[0].softmax(1).amax(1)
    entities = pair.loaded.entities(_STORY, aggregation_strategy="simple", ignore_labels=())
    expected = [best[(starts >= each["start"]) & (ends <= each["end"]) & (ends > 0)] for each in entities]
    return SampleResult(
        f"the result of entities({_STORY!r})",
        torch.tensor([each["score"] for each in entities]),
        torch.stack([scores.mean() for scores in expected]),
    )


def _answer_score(pair: ModelPair) -> SampleResult:
    """The score of the best span, which moves little even if rounding chooses another."""
    assert pair.tokenizer is not None
    tensors = pair.tokenizer("Who?", _STORY, return_tensors="pt").to(pair.eager.device)
    output, parts = pair.eager(**tensors), tensors.sequence_ids()
    inside = [place for place, part in enumerate(parts) if part == 1]
    lead = [0] if parts[0] is None else []
    starts, ends = (
        logits[0, lead + inside].softmax(0)[len(lead) :]
        for logits in (output.start_logits, output.end_logits)
    )
    actual = pair.loaded.answer("Who?", _STORY, max_answer_len=len(inside))["score"]
    return SampleResult("the score of an answer", torch.tensor(actual), starts.outer(ends).triu().max())


FRONTEND = FamilyFrontend(_trace, _samples)
