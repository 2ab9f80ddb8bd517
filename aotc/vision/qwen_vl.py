"""The Qwen VLs: images of any size, with RoPE by row and column in the tower and in the text model."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch.nn.functional import linear

from aotc.compat.patches import Patch, returning
from aotc.errors import InputMismatch
from aotc.vision.architecture import (
    AS_GIVEN,
    Picture,
    ProcessedImage,
    VisionArchitecture,
    integers_of,
    pixels_of,
)
from aotc.vision.segments import IMAGES, WINDOWS

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel

PROCESSOR = "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil"
_SAMPLE_SIDE = 4  # in image tokens


def flat_attention(model_type: str) -> Patch:
    """Makes the tower of this model type hand its whole batch of patches to one call of attention."""
    return Patch(
        f"transformers.models.{model_type}.modeling_{model_type}:is_flash_attention_requested",
        "Otherwise its attention reads the lengths of the windows, and splits the batch in Python.",
        returning(True),
    )


def rope_of(tower: "PreTrainedModel") -> torch.nn.Module:
    """A tower's rotary embedding, whose name differs between releases of transformers."""
    return tower.rotary_emb if hasattr(tower, "rotary_emb") else tower.rotary_pos_emb


_PATCHES = (flat_attention("qwen2_5_vl"),)


@dataclass(frozen=True)
class QwenImages(VisionArchitecture):
    """How every Qwen VL is given its images, and where its text model puts their tokens."""

    companions = ("image_grid_thw",)
    token_types = "mm_token_type_ids"
    rope_axes = 3

    @abstractmethod
    def picture(self, patches: torch.Tensor, shape: tuple[int, int]) -> Picture:
        """The picture of an image whose tokens make a grid of `shape`.

        The processor lists the tokens by row, and the patches of each token together.
        """

    def process(self, processor: "BaseImageProcessor", image: "Image") -> ProcessedImage:
        tensors = dict(processor([image], return_tensors="pt"))
        return ProcessedImage(tensors, [len(tensors["pixel_values"]) // self.merge**2])

    def cut(self, tensors: Mapping[str, object]) -> list[Picture]:
        pixels, merge = pixels_of(tensors), self.merge
        grids = _grids(integers_of(tensors, "image_grid_thw", 2), merge)
        counts = [height * width for height, width in grids]
        if list(pixels.shape) != [sum(counts), self.patch_values]:
            raise InputMismatch(
                f"pixel_values has shape {list(pixels.shape)}, "
                f"but image_grid_thw and the model call for {[sum(counts), self.patch_values]}",
                AS_GIVEN,
            )
        pairs = zip(pixels.split(counts), grids, strict=True)
        return [
            self.picture(patches, (height // merge, width // merge)) for patches, (height, width) in pairs
        ]

    def sample(self) -> dict[str, torch.Tensor]:
        side = _SAMPLE_SIDE * self.merge
        pixels = torch.randn(side**2, self.patch_values)
        return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, side, side]])}

    def position_offsets(self, length: int, indices: np.ndarray, pictures: Sequence[Picture]) -> np.ndarray:
        """An image's tokens take their time, row and column, and the text goes on from the greatest."""
        offsets = super().position_offsets(length, indices, pictures)
        for picture in pictures:
            count = len(picture.groups)
            start, last, indices = indices[0], indices[count - 1], indices[count:]
            if last - start != count - 1:
                raise InputMismatch(
                    "the tokens of an image are not all together", "pass the processor's input_ids"
                )
            places = np.indices((1, *picture.shape)).reshape(3, -1).T
            offsets[start : last + 1] += places - np.arange(count)[:, None]
            offsets[last + 1 :] += max(picture.shape) - count
        return offsets

    def places_of(self, tokens: np.ndarray) -> np.ndarray:
        """The row and column of each patch of the tokens that are at these rows and columns."""
        within = np.indices((self.merge, self.merge)).reshape(2, -1).T
        return (tokens[:, None] * self.merge + within).reshape(-1, 2)


@dataclass(frozen=True)
class QwenVL(QwenImages):
    """Qwen2.5-VL, most of whose blocks attend within windows. `window` is their side, in image tokens."""

    window: int

    processors: ClassVar = {"qwen2_5_vl": PROCESSOR}
    place_shape = (2,)
    trace_patches = _PATCHES

    @classmethod
    def of(cls, config: "PreTrainedConfig") -> Self:
        vision = config.vision_config
        return cls(
            patch_size=vision.patch_size,
            patch_values=vision.in_channels * vision.temporal_patch_size * vision.patch_size**2,
            merge=vision.spatial_merge_size,
            window=vision.window_size // vision.spatial_merge_size // vision.patch_size,
        )

    @staticmethod
    def tower(
        model: "PreTrainedModel", patches: torch.Tensor, places: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        tower = model.model.visual
        hidden = linear(patches, tower.patch_embed.proj.weight.flatten(1))
        rope = rope_of(tower)(hidden, places)
        for number, block in enumerate(tower.blocks):
            reach = IMAGES if number in tower.fullatt_block_indexes else WINDOWS
            hidden = block(hidden, cu_seqlens=None, max_seqlen=0, position_embeddings=rope, reach=reach)
        return tower.merger(hidden[groups])

    def picture(self, patches: torch.Tensor, shape: tuple[int, int]) -> Picture:
        """Its patches are in the order of its windows."""
        taken, places, groups, lengths = _in_windows(self, shape)
        ordered = patches.index_select(0, torch.from_numpy(taken).to(patches.device))
        return Picture(ordered, places, groups, shape, lengths, np.ones(len(patches), dtype=bool))


# A GPU is idle while the host works this out, and a service's images mostly have a few shapes.
@lru_cache(16)
def _in_windows(tower: QwenVL, shape: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """The patches in the order of their windows, and the `places`, `groups` and `windows` of that picture."""
    unit, window = tower.merge**2, tower.window
    rows, columns = np.indices(shape).reshape(2, -1)
    windows = rows // window * shape[1] + columns // window
    order, within = np.argsort(windows, kind="stable"), np.arange(unit)
    places = tower.places_of(np.stack([rows, columns], 1)[order])
    taken, groups = (each[:, None] * unit + within for each in (order, np.argsort(order)))
    return taken.ravel(), places, groups, np.unique(windows, return_counts=True)[1] * unit


def _grids(grids: np.ndarray, merge: int) -> list[tuple[int, int]]:
    """The height and width of each image, in patches."""
    for grid in grids.tolist():
        if len(grid) != 3 or grid[0] != 1 or any(side < 1 or side % merge for side in grid[1:]):
            raise InputMismatch(
                f"image_grid_thw holds {grid}, not [1, height, width] with sides divisible by {merge}",
                AS_GIVEN,
            )
    return [(height, width) for _, height, width in grids.tolist()]
