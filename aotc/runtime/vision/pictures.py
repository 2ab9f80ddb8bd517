"""Checks the tensors that an image processor gives, and cuts each image into the rows that a tower takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from aotc.errors import InputMismatch
from aotc.ir.specs.vision import TilesSpec, WindowsSpec
from aotc.runtime.tasks.decoder.inputs import integers

_AS_GIVEN = "pass what the model's processor gives"


@dataclass(frozen=True)
class Picture:
    """One image or tile: its patches, their places, and for each of its tokens the patches merged into it.

    The tokens make a grid of `shape`. `windows` are the lengths of the runs of patches that attend to each
    other in a windowed block. `seen` marks the patches that are not padding.
    """

    patches: torch.Tensor
    places: np.ndarray
    groups: np.ndarray
    shape: tuple[int, int]
    windows: np.ndarray
    seen: np.ndarray


def cut_tiles(spec: TilesSpec, pixel_values: Any, pixel_attention_mask: Any) -> list[Picture]:
    """The tiles of Idefics3 and SmolVLM, less those of all zeros, which pad a batch."""
    size, merge = spec.patch_size, spec.merge
    channels, unit = spec.patch_values // size**2, size * merge
    pixels = _floats(pixel_values)
    shape = list(pixels.shape)
    if len(shape) != 5 or shape[2] != channels or shape[3] != shape[4] or shape[3] % unit or not shape[3]:
        raise InputMismatch(
            f"pixel_values has shape {shape}, not [batch, tiles, {channels}, side, side] "
            f"with a side that is a multiple of {unit}",
            _AS_GIVEN,
        )
    side = shape[3] // size
    masks = _patch_masks(pixel_attention_mask, [*shape[:2], *shape[3:]], size)
    tiles = pixels.flatten(0, 1)
    tokens = side // merge
    groups = np.arange(side**2).reshape(tokens, merge, tokens, merge).swapaxes(1, 2).reshape(tokens**2, -1)
    pictures = []
    for tile, mask, is_real in zip(tiles, masks, tiles.flatten(1).any(1).tolist(), strict=True):
        if is_real:
            patches = (
                tile.reshape(channels, side, size, side, size).permute(1, 3, 0, 2, 4).reshape(side**2, -1)
            )
            places = _stretched_places(mask, spec.side)
            pictures.append(
                Picture(patches, places, groups, (tokens, tokens), np.array([side**2]), mask.ravel())
            )
    return pictures


def cut_windows(spec: WindowsSpec, pixel_values: Any, image_grid_thw: Any) -> list[Picture]:
    """The images of Qwen2.5-VL, each with its patches in the order of its windows."""
    merge, window = spec.merge, spec.window
    pixels = _floats(pixel_values)
    if image_grid_thw is None:
        raise InputMismatch("pixel_values is given without image_grid_thw", _AS_GIVEN)
    grids = integers(image_grid_thw, "image_grid_thw", 2).tolist()
    for grid in grids:
        if len(grid) != 3 or grid[0] != 1 or any(side < 1 or side % merge for side in grid[1:]):
            raise InputMismatch(
                f"image_grid_thw holds {grid}, not [1, height, width] with sides divisible by {merge}",
                _AS_GIVEN,
            )
    counts = [height * width for _, height, width in grids]
    if list(pixels.shape) != [sum(counts), spec.patch_values]:
        raise InputMismatch(
            f"pixel_values has shape {list(pixels.shape)}, "
            f"but image_grid_thw and the model call for {[sum(counts), spec.patch_values]}",
            _AS_GIVEN,
        )
    pictures = []
    for (_, height, width), patches in zip(grids, pixels.split(counts), strict=True):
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
        pictures.append(Picture(patches.index_select(0, taken), places, groups, shape, lengths, seen))
    return pictures


def _floats(pixel_values: Any) -> torch.Tensor:
    pixels = torch.tensor(pixel_values) if isinstance(pixel_values, np.ndarray) else pixel_values
    if not isinstance(pixels, torch.Tensor) or not pixels.is_floating_point():
        came = pixels.dtype if isinstance(pixels, torch.Tensor) else f"a {type(pixels).__name__}"
        raise InputMismatch(
            f"pixel_values is {came}, not a tensor of floats", f'{_AS_GIVEN} with return_tensors="pt"'
        )
    return pixels.detach()


def _patch_masks(mask: Any, shape: list[int], size: int) -> np.ndarray:
    """For each tile, which of its patches have a pixel that is not padding."""
    side = shape[2] // size
    if mask is None:
        return np.ones((shape[0] * shape[1], side, side), dtype=bool)
    if not isinstance(mask, torch.Tensor | np.ndarray) or list(mask.shape) != shape:
        raise InputMismatch(f"pixel_attention_mask is not a tensor of shape {shape}", _AS_GIVEN)
    return torch.as_tensor(mask).bool().reshape(-1, side, size, side, size).any(4).any(2).cpu().numpy()


def _stretched_places(mask: np.ndarray, table_side: int) -> np.ndarray:
    """Each patch's entry in a square table of positions, with the unpadded part stretched over all of it."""
    if not mask[0, 0]:
        raise InputMismatch("pixel_attention_mask masks the top left corner of a tile", _AS_GIVEN)
    # In float32 and in transformers' order of operations, since many fractions fall exactly on a boundary.
    boundaries = torch.arange(1 / table_side, 1.0, 1 / table_side, dtype=torch.float32, device="cpu")
    steps = np.float32(1) / np.array([mask[:, 0].sum(), mask[0].sum()], dtype=np.float32)
    fractions = np.minimum(np.arange(len(mask), dtype=np.float32) * steps[:, None], np.float32(1 - 1e-6))
    rows, columns = np.searchsorted(boundaries.numpy(), fractions, side="right")
    return np.where(mask, rows[:, None] * table_side + columns, 0).ravel()
