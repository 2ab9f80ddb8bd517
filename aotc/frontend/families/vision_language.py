"""The vision-language family: a `backbone` that also takes image embeddings, and the `vision` tower."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from transformers import AutoModelForImageTextToText, PreTrainedModel

from aotc.compat.patches import patched
from aotc.compiler.build import TracedProgram
from aotc.errors import BuildError
from aotc.frontend.families.decoder import trace_backbone
from aotc.frontend.families.family import FamilyFrontend, FamilyTrace, ModelSource
from aotc.frontend.families.samples import (
    TEXT,
    ModelPair,
    Sample,
    SampleInputs,
    random_tokens,
    text_prompts,
    token_batches,
)
from aotc.frontend.families.towers import trace_tower
from aotc.frontend.hf.experts import implementation_options
from aotc.frontend.hf.stateful_layers import layer_options
from aotc.frontend.hf.weightless import instantiate
from aotc.hf.processor_files import processor_template
from aotc.ir.specs.programs import BackboneSpec
from aotc.ops.dispatch import find_dtype
from aotc.recipes.recipe import Recipe
from aotc.vision.architecture import VisionArchitecture
from aotc.vision.table import find_architecture


class _FlatForwardWithImages(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, architecture: VisionArchitecture) -> None:
        super().__init__()
        self.root, self.logits = model, architecture.logits

    def forward(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        logits_at: torch.Tensor,
        features: torch.Tensor,
        is_image: torch.Tensor,
        offsets: torch.Tensor,
    ) -> torch.Tensor:
        axes = (positions[:, None] + offsets).transpose(0, 1)
        logits = self.logits(
            self.root,
            token_ids,
            features,
            is_image,
            position_ids=axes if len(axes) == 1 else axes[:, None],
            attention_mask=torch.ones_like(token_ids)[None],
            logits_to_keep=logits_at,
            use_cache=False,
            return_dict=True,
        )
        return logits[0]


def _trace(source: ModelSource, recipe: Recipe) -> FamilyTrace:
    """Each rank's part of `backbone`, and the whole of `vision`."""
    config = source.config
    architecture = find_architecture(config)
    if architecture is None:
        raise BuildError(
            f"aotc cannot compile the vision tower of this {config.model_type} model",
            "leave out --task to generate from text alone",
        )
    options = layer_options() | implementation_options()
    model = instantiate(AutoModelForImageTextToText, config, recipe.dtype, **options)
    count = architecture.features_per_token(model)
    rows = {
        "features": torch.zeros(count * config.text_config.hidden_size, dtype=find_dtype(recipe.dtype)),
        "is_image": torch.tensor(False),
        "offsets": torch.zeros(architecture.rope_axes, dtype=torch.long),
    }
    with patched(architecture.trace_patches):
        forward = _FlatForwardWithImages(model, architecture)
        text = trace_backbone(forward, recipe, rows, architecture.rope_axes)
        vision, code = trace_tower(model, architecture, recipe)
    notes = ["the vision tower runs whole on each rank"] if recipe.ranks > 1 else []
    notes += ["the vision tower is not quantized"] if recipe.quantize else []
    ranks = [{"backbone": _taking(rank["backbone"], count), "vision": vision} for rank in text.ranks]
    return FamilyTrace(ranks, text.code + code, text.notes + notes)


def _taking(backbone: TracedProgram, features_per_token: int) -> TracedProgram:
    assert isinstance(backbone.spec, BackboneSpec)
    return replace(backbone, spec=replace(backbone.spec, features_per_token=features_per_token))


def _samples(pair: ModelPair) -> Iterator[Sample]:
    for ids in token_batches(pair):
        yield SampleInputs({"input_ids": ids})
    if architecture := find_architecture(pair.eager.config):
        yield SampleInputs(_with_image(pair, architecture))
    yield from text_prompts(pair, [{"type": "text", "text": TEXT}], processor_template(pair.files))


def _with_image(pair: ModelPair, architecture: VisionArchitecture) -> dict[str, torch.Tensor]:
    config = pair.eager.config
    image = architecture.sample()
    count = sum(len(picture.groups) for picture in architecture.cut(image))
    marks = torch.full((1, count), config.image_token_id)
    ids = torch.cat([random_tokens(pair, 1, 2), marks, random_tokens(pair, 1, 3)], 1)
    return {"input_ids": ids} | architecture.call_tensors(ids == config.image_token_id, [image])


FRONTEND = FamilyFrontend(_trace, _samples)
