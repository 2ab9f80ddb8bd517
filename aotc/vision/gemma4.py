"""Gemma 4: images of any shape as a padded list of patches, of which a token is the mean of a square."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch.nn.functional import embedding

from aotc.errors import InputMismatch
from aotc.vision.architecture import (
    AS_GIVEN,
    Picture,
    ProcessedImage,
    Token,
    TwoWay,
    VisionArchitecture,
    integers_of,
    pixels_of,
    with_features,
)
from aotc.vision.grids import chosen_states, square_groups, whole_picture

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel

_PADDING = -1  # the column and the row of a patch that is not there
_SAMPLE_SHAPE = (2, 3)  # in image tokens


@dataclass(frozen=True)
class Gemma4(VisionArchitecture):
    """A patch's place is its column and its row, each less than `longest`.

    An image's tokens lie between `start_token` and `end_token`. `is_two_way` differs between models.
    """

    longest: int
    start_token: int
    end_token: int
    is_two_way: bool

    processors: ClassVar = {"gemma4": "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil"}
    companions = ("image_position_ids",)
    token_types = "mm_token_type_ids"
    place_shape = (2,)

    @classmethod
    def serves(cls, config: "PreTrainedConfig") -> bool:
        return super().serves(config) and config.vision_config is not None

    @classmethod
    def of(cls, config: "PreTrainedConfig") -> Self:
        vision = config.vision_config
        return cls(
            patch_size=vision.patch_size,
            patch_values=3 * vision.patch_size**2,
            merge=vision.pooling_kernel_size,
            longest=vision.position_embedding_size,
            start_token=config.boi_token_id,
            end_token=config.eoi_token_id,
            is_two_way=config.text_config.use_bidirectional_attention == "vision",
        )

    @staticmethod
    def tower(
        model: "PreTrainedModel", patches: torch.Tensor, places: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        tower = model.model.vision_tower
        tables = tower.patch_embedder.position_embedding_table
        positions = embedding(places[:, 0], tables[0]) + embedding(places[:, 1], tables[1])
        hidden = tower.patch_embedder.input_proj(patches) + positions
        rope = tower.encoder.rotary_emb(hidden, places[None])
        hidden = chosen_states(
            tower.encoder.layers, hidden, -1, position_embeddings=rope, position_ids=places[None]
        )
        # In float32, since the scaled values can be too large for float16 until they are standardized.
        pooled = hidden[groups].mean(1).float() * tower.pooler.root_hidden_size
        if tower.config.standardize:
            pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
        return model.model.embed_vision(pooled.to(hidden.dtype))

    @staticmethod
    def logits(
        model: "PreTrainedModel",
        token_ids: torch.Tensor,
        features: torch.Tensor,
        is_image: torch.Tensor,
        **arguments: object,
    ) -> torch.Tensor:
        """The tokens of every medium are embedded as padding, in each layer's own table too."""
        text = model.model.language_model
        image, video, audio = model.model.get_placeholder_mask(token_ids)
        token_ids = torch.where(image | video | audio, text.config.pad_token_id, token_ids)
        if text.config.hidden_size_per_layer_input:
            arguments["per_layer_inputs"] = text.get_per_layer_inputs(token_ids[None], None)
        return model(inputs_embeds=with_features(model, token_ids, features, is_image), **arguments).logits

    def two_way(self) -> TwoWay:
        return TwoWay.WINDOWED_LAYERS if self.is_two_way else TwoWay.NO_LAYER

    def process(self, processor: "BaseImageProcessor", image: "Image") -> ProcessedImage:
        tensors = dict(processor([image], return_tensors="pt"))
        count = int(tensors.pop("num_soft_tokens_per_image")[0])
        return ProcessedImage(tensors, [Token(self.start_token), count, Token(self.end_token)])

    def cut(self, tensors: Mapping[str, object]) -> list[Picture]:
        pixels, places = pixels_of(tensors), integers_of(tensors, "image_position_ids", 3)
        wanted = [*places.shape[:2], self.patch_values]
        if list(pixels.shape) != wanted:
            raise InputMismatch(
                f"pixel_values has shape {list(pixels.shape)}, "
                f"but image_position_ids and the model call for {wanted}",
                AS_GIVEN,
            )
        return [self._picture(*pair) for pair in zip(pixels, places, strict=True)]

    def sample(self) -> dict[str, torch.Tensor]:
        places = torch.from_numpy(_places(*[side * self.merge for side in _SAMPLE_SHAPE]))
        pixels = torch.rand(len(places), self.patch_values)
        return {"pixel_values": pixels[None], "image_position_ids": places[None]}

    def _picture(self, patches: torch.Tensor, padded: np.ndarray) -> Picture:
        """Leaves out the padding, which no patch attends to."""
        columns, rows, merge = int(padded[:, 0].max()) + 1, int(padded[:, -1].max()) + 1, self.merge
        count = rows * columns
        if (
            any(not 0 < side <= self.longest or side % merge for side in (rows, columns))
            or count > len(padded)
            or not np.array_equal(padded[:count], _places(rows, columns))
            or (padded[count:] != _PADDING).any()
        ):
            raise InputMismatch(
                "image_position_ids does not list an image's patches row by row and then its padding, "
                f"with sides that are divisible by {merge} and at most {self.longest}",
                AS_GIVEN,
            )
        groups, shape = square_groups(rows, columns, merge), (rows // merge, columns // merge)
        # Here, because transformers centres the pixels before it rounds them to the model's dtype.
        return whole_picture(2 * (patches[:count] - 0.5), padded[:count], groups, shape)


def _places(rows: int, columns: int) -> np.ndarray:
    row, column = np.indices((rows, columns)).reshape(2, -1)
    return np.stack([column, row], 1)
