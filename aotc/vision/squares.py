"""LLaVA and Gemma 3: a CLIP or SigLIP tower, which takes square images of one size."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch.nn.functional import linear, pad

from aotc.errors import InputMismatch
from aotc.vision.architecture import (
    AS_GIVEN,
    Picture,
    ProcessedImage,
    TwoWay,
    VisionArchitecture,
    pixels_of,
)
from aotc.vision.grids import chosen_states, patches_of, square_groups, whole_picture

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel

_CLIP, _SIGLIP = "clip_vision_model", "siglip_vision_model"
_GEMMA_START = "<start_of_image>"


@dataclass(frozen=True)
class Squares(VisionArchitecture):
    """An image is `image_size` pixels each way. A patch's place is its entry in the table of positions."""

    image_size: int

    def sample(self) -> dict[str, torch.Tensor]:
        return {"pixel_values": torch.randn(1, self.channels, self.image_size, self.image_size)}

    @property
    def side(self) -> int:
        """How many patches an image has each way."""
        return self.image_size // self.patch_size

    def patches(self, tensors: Mapping[str, object]) -> list[torch.Tensor]:
        """The patches of each image."""
        pixels, wanted = pixels_of(tensors), [self.channels, self.image_size, self.image_size]
        if list(pixels.shape[1:]) != wanted:
            raise InputMismatch(
                f"pixel_values has shape {list(pixels.shape)}, but each image must be {wanted}", AS_GIVEN
            )
        return [patches_of(image, self.patch_size) for image in pixels]


@dataclass(frozen=True)
class Llava(Squares):
    """Each row of the tower makes a token, but for the first `dropped`.

    CLIP has `class_rows` before its patches, which are given as patches of zeros.
    """

    class_rows: int
    dropped: int

    # Its checkpoints come with CLIP's processor, SigLIP's or its own.
    processors: ClassVar = {"llava": None}

    @classmethod
    def serves(cls, config: "PreTrainedConfig") -> bool:
        return super().serves(config) and config.vision_config.model_type in (_CLIP, _SIGLIP)

    @classmethod
    def of(cls, config: "PreTrainedConfig") -> Self:
        vision = config.vision_config
        return cls(
            patch_size=vision.patch_size,
            patch_values=vision.num_channels * vision.patch_size**2,
            merge=1,
            image_size=vision.image_size,
            class_rows=int(vision.model_type == _CLIP),
            dropped=int(config.vision_feature_select_strategy == "default"),
        )

    @staticmethod
    def tower(
        model: "PreTrainedModel", patches: torch.Tensor, places: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        tower = model.model.vision_tower
        hidden = _embedded(tower, patches, places)
        chosen = chosen_states(tower.encoder.layers, hidden, model.config.vision_feature_layer)
        return model.model.multi_modal_projector(chosen[groups].flatten(1))

    def process(self, processor: "BaseImageProcessor", image: "Image") -> ProcessedImage:
        pixels = processor([image], return_tensors="pt")["pixel_values"]
        return ProcessedImage({"pixel_values": pixels}, [self.class_rows + self.side**2 - self.dropped])

    def cut(self, tensors: Mapping[str, object]) -> list[Picture]:
        places = np.arange(self.class_rows + self.side**2)
        groups = places[self.dropped :, None]
        return [
            whole_picture(pad(patches, (0, 0, self.class_rows, 0)), places, groups, (1, len(groups)))
            for patches in self.patches(tensors)
        ]


@dataclass(frozen=True)
class Gemma3(Squares):
    """A token is the mean of a square of patches."""

    processors: ClassVar = {"gemma3": "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil"}
    token_types = "token_type_ids"

    @classmethod
    def serves(cls, config: "PreTrainedConfig") -> bool:
        return super().serves(config) and config.vision_config.model_type == _SIGLIP

    @classmethod
    def of(cls, config: "PreTrainedConfig") -> Self:
        vision = config.vision_config
        return cls(
            patch_size=vision.patch_size,
            patch_values=vision.num_channels * vision.patch_size**2,
            merge=vision.image_size // vision.patch_size // int(config.mm_tokens_per_image**0.5),
            image_size=vision.image_size,
        )

    @staticmethod
    def tower(
        model: "PreTrainedModel", patches: torch.Tensor, places: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        tower, projector = model.model.vision_tower, model.model.multi_modal_projector
        hidden = chosen_states(tower.encoder.layers, _embedded(tower, patches, places), -1)
        pooled = tower.post_layernorm(hidden)[groups].mean(1)
        return projector.mm_soft_emb_norm(pooled) @ projector.mm_input_projection_weight

    def two_way(self) -> TwoWay:
        return TwoWay.EVERY_LAYER

    def spell_out(self, text: str) -> str:
        """The blank lines make one token with any line break beside them."""
        return text.replace(_GEMMA_START, f"\n\n{_GEMMA_START}<image_soft_token><end_of_image>\n\n")

    def process(self, processor: "BaseImageProcessor", image: "Image") -> ProcessedImage:
        # The model's whole processor overrides these two settings of its files.
        made = processor([image], do_convert_rgb=True, do_pan_and_scan=False, return_tensors="pt")
        return ProcessedImage({"pixel_values": made["pixel_values"]}, [(self.side // self.merge) ** 2])

    def cut(self, tensors: Mapping[str, object]) -> list[Picture]:
        side, tokens = self.side, self.side // self.merge
        places, groups = np.arange(side**2), square_groups(side, side, self.merge)
        return [whole_picture(patches, places, groups, (tokens, tokens)) for patches in self.patches(tensors)]


def _embedded(tower: "PreTrainedModel", patches: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """What the first block of a CLIP or SigLIP tower is given."""
    embeddings = tower.embeddings
    conv, positions = embeddings.patch_embedding, embeddings.position_embedding(places)
    hidden = linear(patches, conv.weight.flatten(1), conv.bias)
    if tower.config.model_type == _SIGLIP:
        return hidden + positions
    return tower.pre_layrnorm(
        torch.where(places[:, None] == 0, embeddings.class_embedding, hidden) + positions
    )
