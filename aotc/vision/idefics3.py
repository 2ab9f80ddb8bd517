"""Idefics3 and SmolVLM: square tiles with learned positions, whose patches a pixel shuffle merges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch.nn.functional import linear

from aotc.errors import InputMismatch
from aotc.vision.architecture import AS_GIVEN, Picture, ProcessedImage, VisionArchitecture, pixels_of
from aotc.vision.grids import patches_of, square_groups

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel

_AROUND = "<fake_token_around_image>"


@dataclass(frozen=True)
class Idefics3(VisionArchitecture):
    """`side` is that of the square table of positions."""

    side: int

    processors: ClassVar = {
        "idefics3": "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil",
        "smolvlm": "smolvlm.image_processing_pil_smolvlm.SmolVLMImageProcessorPil",
    }
    companions = ("pixel_attention_mask",)

    @classmethod
    def of(cls, config: "PreTrainedConfig") -> Self:
        vision = config.vision_config
        return cls(
            patch_size=vision.patch_size,
            patch_values=vision.num_channels * vision.patch_size**2,
            merge=config.scale_factor,
            side=vision.image_size // vision.patch_size,
        )

    @staticmethod
    def tower(
        model: "PreTrainedModel", patches: torch.Tensor, places: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        tower = model.model.vision_model
        conv, table = tower.embeddings.patch_embedding, tower.embeddings.position_embedding
        hidden = linear(patches, conv.weight.flatten(1), conv.bias) + table(places)
        hidden = tower.post_layernorm(tower.encoder(inputs_embeds=hidden[None]).last_hidden_state[0])
        return model.model.connector.modality_projection(hidden[groups].flatten(1))

    def process(self, processor: "BaseImageProcessor", image: "Image") -> ProcessedImage:
        tensors = dict(processor([image], return_tensors="pt", return_row_col_info=True))
        rows, columns = int(tensors.pop("rows")[0][0]), int(tensors.pop("cols")[0][0])
        tokens = (tensors["pixel_values"].shape[-1] // self.patch_size // self.merge) ** 2
        return ProcessedImage(tensors, _placeholder(rows, columns, tokens))

    def join(self, images: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return {name: torch.cat([image[name] for image in images], 1) for name in images[0]}

    def cut(self, tensors: Mapping[str, object]) -> list[Picture]:
        """A picture for each tile, less those of all zeros, which pad a batch."""
        size, merge, channels = self.patch_size, self.merge, self.channels
        pixels, unit = pixels_of(tensors), size * merge
        shape = list(pixels.shape)
        if len(shape) != 5 or shape[2] != channels or shape[3] != shape[4] or shape[3] % unit or not shape[3]:
            raise InputMismatch(
                f"pixel_values has shape {shape}, not [batch, tiles, {channels}, side, side] "
                f"with a side that is a multiple of {unit}",
                AS_GIVEN,
            )
        side = shape[3] // size
        masks = _patch_masks(tensors.get("pixel_attention_mask"), [*shape[:2], *shape[3:]], size)
        tiles = pixels.flatten(0, 1)
        tokens, groups = side // merge, square_groups(side, side, merge)
        pictures = []
        for tile, mask, is_real in zip(tiles, masks, tiles.flatten(1).any(1).tolist(), strict=True):
            if is_real:
                patches, places = patches_of(tile, size), _stretched_places(mask, self.side)
                pictures.append(
                    Picture(patches, places, groups, (tokens, tokens), np.array([side**2]), mask.ravel())
                )
        return pictures

    def sample(self) -> dict[str, torch.Tensor]:
        side = self.side * self.patch_size
        return {"pixel_values": torch.randn(1, 1, self.channels, side, side)}


def _placeholder(rows: int, columns: int, tokens: int) -> list[str | int]:
    """Each tile with its place in the image, and then the whole image."""
    parts: list[str | int] = []
    gap = ""
    for row in range(1, rows + 1):
        for column in range(1, columns + 1):
            parts += [f"{gap}{_AROUND}<row_{row}_col_{column}>", tokens]
            gap = "\n" if column == columns else ""
    return [*parts, f"{gap * 2}{_AROUND}<global-img>", tokens, _AROUND]


def _patch_masks(mask: object, shape: list[int], size: int) -> np.ndarray:
    """For each tile, which of its patches have a pixel that is not padding."""
    side = shape[2] // size
    if mask is None:
        return np.ones((shape[0] * shape[1], side, side), dtype=bool)
    if not isinstance(mask, torch.Tensor | np.ndarray) or list(mask.shape) != shape:
        raise InputMismatch(f"pixel_attention_mask is not a tensor of shape {shape}", AS_GIVEN)
    return torch.as_tensor(mask).bool().reshape(-1, side, size, side, size).any(4).any(2).cpu().numpy()


def _stretched_places(mask: np.ndarray, table_side: int) -> np.ndarray:
    """Each patch's entry in a square table of positions, with the unpadded part stretched over all of it."""
    if not mask[0, 0]:
        raise InputMismatch("pixel_attention_mask masks the top left corner of a tile", AS_GIVEN)
    # In float32 and in transformers' order of operations, since many fractions fall exactly on a boundary.
    boundaries = torch.arange(1 / table_side, 1.0, 1 / table_side, dtype=torch.float32, device="cpu")
    steps = np.float32(1) / np.array([mask[:, 0].sum(), mask[0].sum()], dtype=np.float32)
    fractions = np.minimum(np.arange(len(mask), dtype=np.float32) * steps[:, None], np.float32(1 - 1e-6))
    rows, columns = np.searchsorted(boundaries.numpy(), fractions, side="right")
    return np.where(mask, rows[:, None] * table_side + columns, 0).ravel()
