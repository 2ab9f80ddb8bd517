"""The Qwen VLs: images of any size with RoPE by row and column, where most blocks attend within windows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch.nn.functional import linear

from aotc.compat.patches import Patch, returning
from aotc.errors import InputMismatch
from aotc.vision.architecture import AS_GIVEN, Picture, ProcessedImage, VisionArchitecture, pixels_of
from aotc.vision.segments import IMAGES, WINDOWS

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel

_SAMPLE_SIDE = 4  # in image tokens
_PATCHES = (
    Patch(
        "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl:is_flash_attention_requested",
        "Otherwise its attention reads the lengths of the windows, and splits the batch in Python.",
        returning(True),
    ),
)


@dataclass(frozen=True)
class QwenVL(VisionArchitecture):
    """`window` is the side of a window, in image tokens."""

    window: int

    processors: ClassVar = {"qwen2_5_vl": "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil"}
    companions = ("image_grid_thw",)
    place_shape = (2,)
    rope_axes = 3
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
        # Its name differs between releases of transformers.
        rope = (tower.rotary_emb if hasattr(tower, "rotary_emb") else tower.rotary_pos_emb)(hidden, places)
        for number, block in enumerate(tower.blocks):
            reach = IMAGES if number in tower.fullatt_block_indexes else WINDOWS
            hidden = block(hidden, cu_seqlens=None, max_seqlen=0, position_embeddings=rope, reach=reach)
        return tower.merger(hidden[groups])

    def process(self, processor: "BaseImageProcessor", image: "Image") -> ProcessedImage:
        tensors = dict(processor([image], return_tensors="pt"))
        return ProcessedImage(tensors, [len(tensors["pixel_values"]) // self.merge**2])

    def join(
        self, is_image: torch.Tensor, images: Sequence[Mapping[str, torch.Tensor]]
    ) -> dict[str, torch.Tensor]:
        names = images[0] if images else ()
        tensors = {name: torch.cat([image[name] for image in images]) for name in names}
        return tensors | {"mm_token_type_ids": is_image.int()}

    def cut(self, tensors: Mapping[str, object]) -> list[Picture]:
        """A picture for each image, with its patches in the order of its windows."""
        pixels = pixels_of(tensors)
        grids = _grids(tensors.get("image_grid_thw"), self.merge)
        counts = [height * width for height, width in grids]
        if list(pixels.shape) != [sum(counts), self.patch_values]:
            raise InputMismatch(
                f"pixel_values has shape {list(pixels.shape)}, "
                f"but image_grid_thw and the model call for {[sum(counts), self.patch_values]}",
                AS_GIVEN,
            )
        pairs = zip(pixels.split(counts), grids, strict=True)
        return [self._in_windows(patches, *grid) for patches, grid in pairs]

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

    def _in_windows(self, patches: torch.Tensor, height: int, width: int) -> Picture:
        merge, window = self.merge, self.window
        # The processor lists tokens by row, and the patches of each token together.
        shape, within = (height // merge, width // merge), np.arange(merge**2)
        rows, columns = np.indices(shape).reshape(2, -1)
        windows = rows // window * shape[1] + columns // window
        order = np.argsort(windows, kind="stable")
        corners = np.stack([rows, columns], 1)[order] * merge
        places = (corners[:, None] + np.stack(np.divmod(within, merge), 1)).reshape(-1, 2)
        taken = torch.from_numpy((order[:, None] * merge**2 + within).ravel()).to(patches.device)
        groups = np.argsort(order)[:, None] * merge**2 + within
        lengths = np.unique(windows, return_counts=True)[1] * merge**2
        seen = np.ones(len(patches), dtype=bool)
        return Picture(patches.index_select(0, taken), places, groups, shape, lengths, seen)


def _grids(image_grid_thw: object, merge: int) -> list[tuple[int, int]]:
    """The height and width of each image, in patches."""
    if image_grid_thw is None:
        raise InputMismatch("pixel_values is given without image_grid_thw", AS_GIVEN)
    try:
        grids = np.asarray(
            image_grid_thw.tolist() if isinstance(image_grid_thw, torch.Tensor) else image_grid_thw
        )
    except (ValueError, TypeError, RuntimeError):
        grids = None
    if grids is None or grids.ndim != 2 or grids.dtype.kind not in "iu" or not grids.size:
        raise InputMismatch("image_grid_thw is not a row of integers for each image", AS_GIVEN)
    for grid in grids.tolist():
        if len(grid) != 3 or grid[0] != 1 or any(side < 1 or side % merge for side in grid[1:]):
            raise InputMismatch(
                f"image_grid_thw holds {grid}, not [1, height, width] with sides divisible by {merge}",
                AS_GIVEN,
            )
    return [(height, width) for _, height, width in grids.tolist()]
