"""The decoder family: one program, `backbone`, from a flat batch of tokens to logits."""

import itertools
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from aotc.compiler.analysis.rows import mixing_op
from aotc.compiler.build import TracedProgram
from aotc.compiler.graph import Graph
from aotc.compiler.passes.normalize.idle import drop_idle
from aotc.compiler.passes.normalize.normal_form import normalise
from aotc.compiler.passes.padding import route_padding
from aotc.compiler.passes.positions import add_last_positions, index_by_positions
from aotc.compiler.passes.stateful import match_surveys
from aotc.compiler.passes.transform import RankGraph, transform
from aotc.compiler.trace.compat.fake_results import FakeResults
from aotc.compiler.trace.dynamo import quietly
from aotc.compiler.trace.errors import TraceError
from aotc.compiler.trace.repeats import trace_layers
from aotc.compiler.trace.size_one import check_size_one
from aotc.errors import BuildError
from aotc.frontend.families.family import FamilyFrontend, FamilyTrace, ModelSource
from aotc.frontend.families.samples import (
    TEXT,
    ModelPair,
    Sample,
    SampleInputs,
    SamplePrompt,
    text_prompts,
    token_batches,
)
from aotc.frontend.hf.compat import NEEDS_VALUES
from aotc.frontend.hf.experts import implementation_options
from aotc.frontend.hf.long_rope import fix_rope, named_length
from aotc.frontend.hf.sparse_attention import refuse_indexers
from aotc.frontend.hf.spellings import name_sources
from aotc.frontend.hf.stateful_layers import cutting_mixers, layer_options, survey_layers
from aotc.frontend.hf.tasks import generates_with_towers, has_compiled_tower
from aotc.frontend.hf.weightless import instantiate
from aotc.hf.processor_files import processor_template
from aotc.ir.expr import evaluate, render, symbols
from aotc.ir.plan import Return, TensorType
from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.table import footprints_of
from aotc.recipes.recipe import Recipe

_LENGTH_WITHOUT_ATTENTION = 1 << 17  # mixers set no limit of their own


class _FlatForward(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.root = model

    def forward(
        self, token_ids: torch.Tensor, positions: torch.Tensor, logits_at: torch.Tensor
    ) -> torch.Tensor:
        # The whole model's forward, because some scale or cap their logits there. The mask of ones stops it
        # from looking for packed sequences in the positions.
        output = self.root(
            input_ids=token_ids[None],
            position_ids=positions[None],
            attention_mask=torch.ones_like(token_ids)[None],
            logits_to_keep=logits_at,
            use_cache=False,
            return_dict=True,
        )
        return output.logits[0]


def _trace(source: ModelSource, recipe: Recipe) -> FamilyTrace:
    """Each rank's `backbone`, from one trace."""
    config, cls = source.config, source.remote_class or AutoModelForCausalLM
    if config.is_encoder_decoder and not source.remote_class:
        raise BuildError("it is an encoder-decoder, and generate is for decoders", "leave out --task")
    options = layer_options() | implementation_options()
    if source.remote_class or not generates_with_towers(config):
        return trace_backbone(_FlatForward(instantiate(cls, config, recipe.dtype, **options)), recipe, {})
    model = _whole_model(config, recipe, options)
    # transformers lists a few models with no tower under that head.
    traced = trace_backbone(_FlatForward(model), recipe, {}, omits_towers=bool(config.sub_configs))
    if not config.sub_configs:
        return traced
    cause = "--task generate leaves out" if has_compiled_tower(config) else "aotc cannot compile"
    return replace(traced, notes=[*traced.notes, f"it takes only text: {cause} this model's vision tower"])


def _whole_model(config: PreTrainedConfig, recipe: Recipe, options: Mapping[str, str]) -> PreTrainedModel:
    """A multimodal model, whose weights have the checkpoint's names. Ids alone never reach its towers."""
    ours, text = options["attn_implementation"], config.get_text_config()
    # Some towers cannot be made with any attention but transformers' own.
    attention = {name: ours if getattr(config, name) is text else "eager" for name in config.sub_configs}
    choices = {**options, "attn_implementation": {"": ours} | attention}
    return instantiate(AutoModelForImageTextToText, config, recipe.dtype, **choices)


def trace_backbone(
    forward: torch.nn.Module,
    recipe: Recipe,
    rows: Mapping[str, torch.Tensor],
    rope_axes: int = 0,
    omits_towers: bool = False,
) -> FamilyTrace:
    """Traces `forward`, which calls the model `forward.root` on token ids, positions and `logits_at`.

    `rows` has one example row of each further input that it takes.
    """
    model: PreTrainedModel = forward.root
    refuse_indexers(model)
    context = fix_rope(model, plain_text=not rows)
    length, limit_reason = context.length, context.limit_reason
    inputs = {
        "token_ids": torch.zeros(7, dtype=torch.long),
        "positions": torch.arange(7),
        "logits_at": torch.arange(3),
    }
    inputs |= {name: torch.stack([row] * 7) for name, row in rows.items()}
    example = tuple(inputs.values())
    with cutting_mixers(model) as has_mixers:
        surveys = survey_layers(lambda: _run_without_weights(forward, example), length, has_mixers)
        try:
            graph, code = trace_layers(forward, inputs)
        except TraceError as error:
            if not error.where:
                raise
            raise BuildError(f"torch cannot trace a line of its code ({error.message})") from error
    if not any(surveys.values()) and not named_length(model):
        length = _LENGTH_WITHOUT_ATTENTION
    as_traced = graph.copy()
    name_sources(model, [graph])
    normalise(graph)
    counts_tokens = index_by_positions(graph)
    if context.switches:
        add_last_positions(graph, context.switches)
    drop_idle(graph)
    surveyed = match_surveys(graph, surveys)
    logits = _as_flat_batch(graph)
    with cutting_mixers(model):
        check_size_one(as_traced, forward, [tensor[:1] for tensor in example], "one token")
    marks_padding = route_padding(graph)

    vocab_size = model.get_input_embeddings().weight.shape[0]
    ranks, notes = transform(graph, surveyed, vocab_size, recipe)
    notes += [f"the context is limited to {length} tokens: {limit_reason}"] if limit_reason else []
    hidden_size = model.get_input_embeddings().weight.shape[1]
    is_hybrid = any(each.per_sequence for rank in ranks for each in footprints_of(rank.layers))
    spec = BackboneSpec(
        vocab_size,
        hidden_size,
        length,
        limit_reason,
        is_hybrid=is_hybrid,
        rope_axes=rope_axes,
        omits_towers=omits_towers,
        long_rope_from=context.long_rope_from,
        recomputes=context.recomputes,
        counts_tokens=counts_tokens,
        marks_padding=marks_padding,
        logits_dtype=logits.dtype if logits.shape[1] == vocab_size else None,
    )
    return FamilyTrace([{"backbone": _program(rank, spec)} for rank in ranks], code, notes)


def _program(rank: RankGraph, spec: BackboneSpec) -> TracedProgram:
    spec = replace(spec, layers=rank.layers, lora_modules=rank.lora_modules, lora_slots=rank.lora_slots)
    return TracedProgram([rank.graph], spec)


def _run_without_weights(forward: torch.nn.Module, example: tuple[torch.Tensor, ...]) -> None:
    try:
        with torch.no_grad(), quietly(), FakeResults():
            forward(*example)
    except BuildError:
        raise
    except NEEDS_VALUES as error:
        selves = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        name = [type(each).__name__ for each in selves if isinstance(each, torch.nn.Module)][-1]
        raise BuildError(
            f"{name} takes its sizes or its branches from a tensor's values, as a loop over the chosen "
            f"experts does ({error})"
        ) from error
    except Exception as error:
        cause = str(error).partition("\n")[0][:200]
        raise BuildError(
            f"it does not run on a flat batch without weights ({type(error).__name__}: {cause})"
        ) from error


def _as_flat_batch(graph: Graph) -> TensorType:
    """Makes the graph return its logits alone, and checks that it serves any number of unrelated tokens.

    The result is the type of the logits.
    """
    for index, step in enumerate(graph.steps):
        if isinstance(step, Return) and isinstance(step.value, tuple):
            graph.steps[index] = Return(step.value[0])
            logits = step.value[0]
    tokens, positions, wanted, *others = (type.shape[0] for type in graph.inputs.values())
    graph.batch = tuple(symbols(tokens, wanted))
    if op := mixing_op(graph, symbols(tokens, positions, wanted, *others), "logits_at"):
        raise BuildError(f"{op.op} in {op.module or 'its forward'} mixes tokens outside attention")
    if len(graph.batch) != 2 or not all(isinstance(size, str) for size in (positions, *others)):
        raise BuildError("its trace holds for only some numbers of tokens")
    if graph.shape(logits)[0] != wanted:
        raise BuildError("its forward does not take logits_to_keep")
    # Dynamo assumes two tokens or more. One token is checked apart.
    for guard, count in itertools.product(graph.guards, (2, 3, 64, 1 << 14)):
        if not evaluate(guard, dict.fromkeys(symbols(guard), count)):
            raise BuildError(f"its trace holds only where {render(guard)}, for a number of tokens")
    graph.checked = True
    graph.guards = tuple(("ge", name, 1) for name in graph.batch)
    return graph.types[logits.name]


def _samples(pair: ModelPair) -> Iterator[Sample]:
    for ids in token_batches(pair):
        yield SampleInputs({"input_ids": ids})
        if ids.shape[1] > 1:
            # This tries the KV store too.
            yield SamplePrompt(ids[0].tolist())
    template = processor_template(pair.files) if generates_with_towers(pair.eager.config) else None
    has_template = pair.tokenizer is not None and (template or pair.tokenizer.chat_template)
    needs_parts = has_template and getattr(pair.loaded, "template_needs_parts", False)
    yield from text_prompts(pair, [{"type": "text", "text": TEXT}] if needs_parts else TEXT, template)


FRONTEND = FamilyFrontend(_trace, _samples)
