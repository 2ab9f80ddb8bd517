"""The vision-language family: a `backbone` that also takes image embeddings, and the `vision` tower."""

from collections.abc import Iterator

import torch
from transformers import AutoModelForImageTextToText, PreTrainedModel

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
from aotc.frontend.hf.stateful_layers import layer_options
from aotc.frontend.hf.weightless import instantiate
from aotc.hf.processor_files import processor_template
from aotc.ops.dispatch import find_dtype
from aotc.recipes.recipe import Recipe
from aotc.vision.table import architecture_class


class _FlatForwardWithImages(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.root = model

    def forward(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        logits_at: torch.Tensor,
        features: torch.Tensor,
        is_image: torch.Tensor,
        offsets: torch.Tensor,
    ) -> torch.Tensor:
        embedded = torch.where(is_image[:, None], features, self.root.get_input_embeddings()(token_ids))
        axes = (positions[:, None] + offsets).transpose(0, 1)
        output = self.root(
            inputs_embeds=embedded[None],
            position_ids=axes if len(axes) == 1 else axes[:, None],
            attention_mask=torch.ones_like(token_ids)[None],
            logits_to_keep=logits_at,
            use_cache=False,
            return_dict=True,
        )
        return output.logits[0]


def _trace(source: ModelSource, recipe: Recipe) -> FamilyTrace:
    """Each rank's part of `backbone`, and the whole of `vision`."""
    config = source.config
    cls = architecture_class(config.model_type)
    model = instantiate(AutoModelForImageTextToText, config, recipe.dtype, **layer_options())
    architecture = cls.of(model.config)
    rows = {
        "features": torch.zeros(config.text_config.hidden_size, dtype=find_dtype(recipe.dtype)),
        "is_image": torch.tensor(False),
        "offsets": torch.zeros(architecture.rope_axes, dtype=torch.long),
    }
    text = trace_backbone(_FlatForwardWithImages(model), recipe, rows, architecture.rope_axes)
    vision, code = trace_tower(model, architecture, recipe)
    notes = ["the vision tower runs whole on each rank"] if recipe.ranks > 1 else []
    notes += ["the vision tower is not quantized"] if recipe.quantize else []
    return FamilyTrace(
        [rank | {"vision": vision} for rank in text.ranks], text.code + code, text.notes + notes
    )


def _samples(pair: ModelPair) -> Iterator[Sample]:
    for ids in token_batches(pair):
        yield SampleInputs({"input_ids": ids})
    yield SampleInputs(_with_image(pair))
    yield from text_prompts(pair, [{"type": "text", "text": TEXT}], processor_template(pair.files))


def _with_image(pair: ModelPair) -> dict[str, torch.Tensor]:
    config = pair.eager.config
    architecture = architecture_class(config.model_type).of(config)
    image = architecture.sample()
    count = sum(len(picture.groups) for picture in architecture.cut(image))
    marks = torch.full((1, count), config.image_token_id)
    ids = torch.cat([random_tokens(pair, 1, 2), marks, random_tokens(pair, 1, 3)], 1)
    return {"input_ids": ids} | architecture.join(ids == config.image_token_id, [image])


FRONTEND = FamilyFrontend(_trace, _samples)
