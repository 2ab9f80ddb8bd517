"""Qwen3-VL and Qwen3.5: a table of positions stretched over each image, and features from inner blocks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch.nn.functional import linear

from aotc.compat.patches import Patch, value
from aotc.vision.architecture import Picture, with_features
from aotc.vision.grids import whole_picture
from aotc.vision.qwen_vl import PROCESSOR, QwenImages, flat_attention, rope_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_MODEL_TYPES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def _add_to_every_row(
    text_model: torch.nn.Module, hidden: torch.Tensor, is_image: None, features: torch.Tensor
) -> torch.Tensor:
    return hidden + features


def _dense_deep_stack(model_type: str, cls: str) -> Patch:
    return Patch(
        f"transformers.models.{model_type}.modeling_{model_type}:{cls}._deepstack_process",
        "It picks the images' rows by a mask, which gives a size from data. The features of text are zeros.",
        value(_add_to_every_row),
    )


_PATCHES = (
    *[flat_attention(model_type) for model_type in _MODEL_TYPES],
    _dense_deep_stack("qwen3_vl", "Qwen3VLTextModel"),
    _dense_deep_stack("qwen3_vl_moe", "Qwen3VLMoeTextModel"),
)


@dataclass(frozen=True)
class Qwen3VL(QwenImages):
    """A patch's place is its row and column, and then the height and width of its image.

    A token's features are its embedding, and then what each of the text model's first layers adds to its
    result. transformers calls those the deep stack. Qwen3.5 has none.
    """

    processors: ClassVar = dict.fromkeys(_MODEL_TYPES, PROCESSOR)
    place_shape = (4,)
    trace_patches = _PATCHES

    @classmethod
    def of(cls, config: "PreTrainedConfig") -> Self:
        vision = config.vision_config
        return cls(
            patch_size=vision.patch_size,
            patch_values=vision.in_channels * vision.temporal_patch_size * vision.patch_size**2,
            merge=vision.spatial_merge_size,
        )

    @staticmethod
    def features_per_token(model: "PreTrainedModel") -> int:
        return 1 + len(_tapped_blocks(model.model.visual))

    @staticmethod
    def tower(
        model: "PreTrainedModel", patches: torch.Tensor, places: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        tower = model.model.visual
        conv, tapped = tower.patch_embed.proj, _tapped_blocks(tower)
        hidden = linear(patches, conv.weight.flatten(1), conv.bias)
        hidden = hidden + _stretched(tower.pos_embed, tower.num_grid_per_side, places).to(hidden.dtype)
        rope, deep = rope_of(tower)(hidden, places[:, :2]), []
        for number, block in enumerate(tower.blocks):
            hidden = block(hidden, cu_seqlens=None, max_seqlen=0, position_embeddings=rope)
            if number in tapped:
                deep.append(tower.deepstack_merger_list[tapped.index(number)](hidden[groups]))
        return torch.cat([tower.merger(hidden[groups]), *deep], 1)

    @staticmethod
    def logits(
        model: "PreTrainedModel",
        token_ids: torch.Tensor,
        features: torch.Tensor,
        is_image: torch.Tensor,
        **arguments: object,
    ) -> torch.Tensor:
        text = model.model.language_model
        first, *deep = features.split(text.config.hidden_size, 1)
        embedded = with_features(model, token_ids, first, is_image)
        if not deep:
            return model(inputs_embeds=embedded, **arguments).logits
        # The whole model's forward takes the deep stack only from its own tower.
        rows = arguments.pop("logits_to_keep")
        output = text(inputs_embeds=embedded, deepstack_visual_embeds=deep, **arguments)
        return model.lm_head(output.last_hidden_state[:, rows])

    def picture(self, patches: torch.Tensor, shape: tuple[int, int]) -> Picture:
        places = self.places_of(np.indices(shape).reshape(2, -1).T)
        sizes = np.broadcast_to(np.array(shape) * self.merge, places.shape)
        groups = np.arange(len(patches)).reshape(-1, self.merge**2)
        return whole_picture(patches, np.concatenate([places, sizes], 1), groups, shape)


def _tapped_blocks(tower: torch.nn.Module) -> list[int]:
    """The numbers of the blocks whose results make the deep stack."""
    return list(getattr(tower, "deepstack_visual_indexes", ()))


def _stretched(table: torch.nn.Module, side: int, places: torch.Tensor) -> torch.Tensor:
    """A square table's value at each place, by bilinear interpolation with the corners on the image's."""
    last = side - 1
    at = (places[:, :2].float() * last / (places[:, 2:] - 1).clamp(min=1)).clamp(max=last)
    low = at.floor()
    entries = torch.stack([low, (low + 1).clamp(max=last)], 2).long()
    weights = torch.stack([1 - (at - low), at - low], 2)
    corners = (entries[:, 0, :, None] * side + entries[:, 1, None, :]).flatten(1)
    shares = (weights[:, 0, :, None] * weights[:, 1, None, :]).flatten(1)
    return (table(corners) * shares[:, :, None]).sum(1)
