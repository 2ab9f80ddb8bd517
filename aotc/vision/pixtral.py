"""Mistral 3 and Pixtral: images of any size with RoPE by row and column, and a token after each row."""

from collections.abc import Mapping, Sequence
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
    VisionArchitecture,
    integers_of,
    pixels_of,
)
from aotc.vision.grids import chosen_states, patches_of, square_groups, whole_picture

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel

_PROCESSOR = "pixtral.image_processing_pil_pixtral.PixtralImageProcessorPil"
_SAMPLE_SHAPE = (3, 4)  # in image tokens


@dataclass(frozen=True)
class Pixtral(VisionArchitecture):
    """Mistral 3 merges the tower's patches. Pixtral itself, whose model type is `llava`, does not."""

    processors: ClassVar = {"mistral3": _PROCESSOR, "llava": _PROCESSOR}
    companions = ("image_sizes",)
    place_shape = (2,)

    @classmethod
    def serves(cls, config: "PreTrainedConfig") -> bool:
        if not super().serves(config) or config.vision_config.model_type != "pixtral":
            return False
        return config.model_type == "mistral3" or config.vision_feature_select_strategy == "full"

    @classmethod
    def of(cls, config: "PreTrainedConfig") -> Self:
        vision = config.vision_config
        return cls(
            patch_size=vision.patch_size,
            patch_values=vision.num_channels * vision.patch_size**2,
            merge=config.spatial_merge_size if config.model_type == "mistral3" else 1,
        )

    @staticmethod
    def tower(
        model: "PreTrainedModel", patches: torch.Tensor, places: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        tower, projector = model.model.vision_tower, model.model.multi_modal_projector
        hidden = tower.ln_pre(linear(patches, tower.patch_conv.weight.flatten(1)))
        # Its name differs between releases of transformers.
        rope = tower.rotary_emb if hasattr(tower, "rotary_emb") else tower.patch_positional_embedding
        blocks, numbers = tower.transformer.layers, model.config.vision_feature_layer
        chosen = chosen_states(blocks, hidden, numbers, position_embeddings=rope(hidden, places))
        if model.config.model_type != "mistral3":
            return projector(chosen[groups].flatten(1))
        merged = projector.patch_merger.merging_layer(
            projector.norm(chosen)[groups].transpose(1, 2).flatten(1)
        )
        return projector.linear_2(projector.act(projector.linear_1(merged)))

    def process(self, processor: "BaseImageProcessor", image: "Image") -> ProcessedImage:
        unit = self.patch_size * self.merge
        tensors = dict(processor([image], patch_size=unit, return_tensors="pt"))
        rows, columns = (tensors["image_sizes"][0] // unit).tolist()
        return ProcessedImage(tensors, [*[columns, "[IMG_BREAK]"] * (rows - 1), columns, "[IMG_END]"])

    def join(self, images: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        sizes = torch.cat([image["image_sizes"] for image in images])
        height, width = sizes.amax(0).tolist()
        pixels = [image["pixel_values"] for image in images]
        padded = [pad(each, (0, width - each.shape[3], 0, height - each.shape[2])) for each in pixels]
        return {"pixel_values": torch.cat(padded), "image_sizes": sizes}

    def cut(self, tensors: Mapping[str, object]) -> list[Picture]:
        """A picture for each image, without the padding below it and to its right."""
        pixels, sizes = pixels_of(tensors), integers_of(tensors, "image_sizes", 2)
        shape, unit = list(pixels.shape), self.patch_size * self.merge
        if (
            len(shape) != 4
            or shape[1] != self.channels
            or sizes.shape != (shape[0], 2)
            or ((sizes < unit) | (sizes > shape[2:])).any()
        ):
            raise InputMismatch(
                f"pixel_values has shape {shape}, but image_sizes and the model call for images of "
                f"{self.channels} channels and the sizes {sizes.tolist()}, each {unit} pixels or more",
                AS_GIVEN,
            )
        pairs = zip(pixels, sizes.tolist(), strict=True)
        return [self._picture(image[:, :height, :width]) for image, (height, width) in pairs]

    def sample(self) -> dict[str, torch.Tensor]:
        size = [side * self.merge * self.patch_size for side in _SAMPLE_SHAPE]
        return {"pixel_values": torch.randn(1, self.channels, *size), "image_sizes": torch.tensor([size])}

    def _picture(self, image: torch.Tensor) -> Picture:
        rows, columns = image.shape[1] // self.patch_size, image.shape[2] // self.patch_size
        places = np.indices((rows, columns)).reshape(2, -1).T
        groups, shape = square_groups(rows, columns, self.merge), (rows // self.merge, columns // self.merge)
        return whole_picture(patches_of(image, self.patch_size), places, groups, shape)
