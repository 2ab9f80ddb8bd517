"""What towers have in common: a grid of patches, and blocks that each attend over a whole picture."""

from collections.abc import Sequence

import numpy as np
import torch

from aotc.vision.architecture import Picture


def patches_of(image: torch.Tensor, size: int) -> torch.Tensor:
    """The patches of `[channels, height, width]` by row. As in a convolution, a partial one is dropped."""
    return image.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4).flatten(2).flatten(0, 1)


def square_groups(rows: int, columns: int, merge: int) -> np.ndarray:
    """The patches in each whole square of `merge` each way, in a grid that is listed by row."""
    grid = np.arange(rows * columns).reshape(rows, columns)[
        : rows - rows % merge, : columns - columns % merge
    ]
    return grid.reshape(rows // merge, merge, columns // merge, merge).swapaxes(1, 2).reshape(-1, merge**2)


def whole_picture(
    patches: torch.Tensor, places: np.ndarray, groups: np.ndarray, shape: tuple[int, int]
) -> Picture:
    """A picture with no windows and no padding."""
    return Picture(
        patches, places, groups, shape, np.array([len(patches)]), np.ones(len(patches), dtype=bool)
    )


def chosen_states(
    blocks: torch.nn.ModuleList, hidden: torch.Tensor, numbers: int | Sequence[int], **arguments: object
) -> torch.Tensor:
    """The hidden states with these numbers, side by side. As in transformers, number 0 is `hidden` itself."""
    listed = [numbers] if isinstance(numbers, int) else numbers
    wanted = [number if number >= 0 else len(blocks) + 1 + number for number in listed]
    states = [hidden[None]]
    for number, block in enumerate(blocks):
        if number < max(wanted):
            states.append(block(states[-1], attention_mask=None, **arguments))
    return torch.cat([states[number][0] for number in wanted], 1)
