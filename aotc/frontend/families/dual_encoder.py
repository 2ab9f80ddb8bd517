"""The dual-encoder family, such as CLIP: the programs `text` and `image` embed, and `score` compares."""

from collections.abc import Iterator, Sequence

import torch
from transformers import PreTrainedModel

from aotc.compiler.build import TracedProgram
from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name
from aotc.errors import BuildError
from aotc.frontend.families.encoder import results_of, token_inputs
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
from aotc.frontend.hf.tasks import class_name
from aotc.ir.expr import symbols
from aotc.ir.plan import Op, Ref, Return, reads, writes
from aotc.ir.specs.programs import PaddedSpec
from aotc.recipes.recipe import Recipe

_OUTPUTS = ("text_embeds", "image_embeds", "logits_per_text")


def _trace(source: ModelSource, recipe: Recipe) -> FamilyTrace:
    """Traces the whole `forward` once, and cuts it at the two embeddings."""
    model = make_model(class_name(source.config, source.task), source.config, recipe)
    text, vision = source.config.get_text_config(), getattr(source.config, "vision_config", None)
    side = getattr(vision, "image_size", None)
    if vision is None or not isinstance(side, int):
        raise BuildError("its config gives no one size for its images")
    tokens = token_inputs(model, text.vocab_size, text)
    pixels = Input(("number of images", getattr(vision, "num_channels", 3), side, side), model.dtype)
    forward = PaddedForward(model, {**tokens, "pixel_values": pixels}, _outputs)
    limits: dict[str, int | None] = dict.fromkeys(("batch size", "length", "number of images"))
    forward.rehearse(dict.fromkeys(limits, 2))
    limits["length"] = longest(forward, limits, "length", getattr(text, "max_position_embeddings", None))
    graph, _, code = trace(forward, limits)
    texts, images, logits = (ref.name for ref in results_of(graph) if isinstance(ref, Ref))
    text_graph, score = _part(graph, list(tokens), texts), _part(graph, [texts, images], logits)
    # It is one small product, which code for each batch size would not speed up.
    score.batch = ()
    text_spec = PaddedSpec(
        max_length=limits["length"],
        stops={name: each.stop for name, each in tokens.items() if name.endswith("_ids")},
        ignored=tuple(name for name in ("attention_mask", "token_type_ids") if name not in tokens),
        reads_padding=_reads_last_position(text_graph),
    )
    programs = {
        "text": TracedProgram([finish(text_graph)], text_spec),
        "image": TracedProgram([finish(_part(graph, ["pixel_values"], images))], PaddedSpec()),
        "score": TracedProgram([score], PaddedSpec()),
    }
    return FamilyTrace([programs], code, [])


def _outputs(model: PreTrainedModel, inputs: Tensors) -> Tensors:
    output = model(**inputs, return_dict=True)
    return {name: output[name] for name in _OUTPUTS}


def _part(graph: Graph, inputs: Sequence[str], result: str) -> Graph:
    """The steps that make the tensor `result` from the tensors `inputs`."""
    part = graph.copy()
    part.steps = [op for op in graph.ops() if set(inputs).isdisjoint(writes(op))]
    part.steps.append(Return((Ref(result),)))
    part.prune()
    part.arguments = {name: Ref(name) for name in inputs}
    part.inputs = {name: graph.types[name] for name in inputs}
    part.bases = {name: base for name, base in graph.bases.items() if name not in inputs}
    sizes = symbols(*[size for name in inputs for size in graph.shape(name)])
    known = {*inputs, *sizes, *part.weights, *[name for op in part.ops() for name in writes(op)]}
    if not all(known.issuperset(reads(op)) for op in part.ops()):
        raise BuildError("it does not embed texts and images apart from each other")
    part.guards = tuple(guard for guard in graph.guards if known.issuperset(symbols(guard)))
    part.batch = (sizes[0],)
    return part


def _reads_last_position(graph: Graph) -> bool:
    """Whether the model pools at the end of a row, as SigLIP does, even if padding lies there."""
    length = graph.shape("input_ids")[1]

    def reads_it(op: Op) -> bool:
        tensor, dim, index = op.args
        return isinstance(dim, int) and graph.shape(tensor)[dim] == length and index != 0

    return any(reads_it(op) for op in graph.ops() if base_name(op) == "select")


def _samples(pair: ModelPair) -> Iterator[Sample]:
    for batch in batch_sizes(pair):
        pixels = torch.randn(batch, *pair.loaded.input_shape[1:])
        yield SampleInputs({**padded_inputs(pair, batch), "pixel_values": pixels})
    if pair.tokenizer is not None:
        texts, length = [TEXT, "A cat"], pair.loaded.max_length
        tokens = pair.tokenizer(
            texts,
            padding="max_length" if length else True,
            truncation=True,
            max_length=length,
            return_tensors="pt",
        )
        output = pair.eager(**tokens.to(pair.eager.device), pixel_values=pixels.to(pair.eager.device))
        yield SampleResult(f"the result of embed({texts!r})", pair.loaded.embed(texts), output.text_embeds)


FRONTEND = FamilyFrontend(_trace, _samples)
