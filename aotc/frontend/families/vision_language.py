# mypy: ignore-errors
"""The vision-language family: a `backbone` that also takes image features, and the `vision` tower."""

from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from aotc.errors import BuildError
from aotc.frontend.families.decoder import trace_backbone
from aotc.frontend.families.family import FamilyTrace
from aotc.frontend.families.towers import TOWERS, trace_tower
from aotc.frontend.hf.causal_attention import IMPLEMENTATION, use_cut
from aotc.frontend.hf.weightless import instantiate
from aotc.ops.dispatch import find_dtype
from aotc.recipes.recipe import Recipe


class _Step(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.root = model

    def forward(
        self, token_ids: Any, positions: Any, logits_at: Any, features: Any, is_image: Any, offsets: Any
    ) -> Any:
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


def trace_vision_language(config: Any, recipe: Recipe) -> FamilyTrace:
    """Each rank's part of `backbone`, and the whole of `vision`."""
    if config.model_type not in TOWERS:
        raise BuildError(f"aotc knows how {', '.join(TOWERS)} lay out their images, and no other model")
    use_cut()
    model = instantiate(AutoModelForImageTextToText, config, recipe.dtype, attn_implementation=IMPLEMENTATION)
    tower = TOWERS[config.model_type](model)
    rows = {
        "features": torch.zeros(config.text_config.hidden_size, dtype=find_dtype(recipe.dtype)),
        "is_image": torch.tensor(False),
        "offsets": torch.zeros(tower.rope_axes, dtype=torch.long),
    }
    text = trace_backbone(_Step(model), recipe, rows, tower.rope_axes)
    vision, code = trace_tower(tower, recipe)
    notes = ["the vision tower runs whole on each rank"] if recipe.ranks > 1 else []
    notes += ["the vision tower is not quantized"] if recipe.quantize else []
    return FamilyTrace(
        [rank | {"vision": vision} for rank in text.ranks], text.code + code, text.notes + notes
    )
