"""What aotc needs to know of one kind of vision tower, to trace it and to feed it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
import torch

from aotc.compat.patches import Patch
from aotc.errors import InputMismatch

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel

AS_GIVEN = "pass what the model's processor gives"


@dataclass(frozen=True)
class Picture:
    """One image or tile, as the tower takes it.

    `patches` has a row of pixels for each patch, and `places` says where each is in the picture. `groups`
    has a row for each image token, with the patches that are merged into it. The tokens make a grid of
    `shape`. `windows` are the lengths of the runs of patches that attend to each other in a windowed block.
    `seen` marks the patches that are not padding.
    """

    patches: torch.Tensor
    places: np.ndarray
    groups: np.ndarray
    shape: tuple[int, int]
    windows: np.ndarray
    seen: np.ndarray


class ProcessedImage(NamedTuple):
    """One image's tensors, and what stands for it in a prompt: pieces of text, and counts of image tokens."""

    tensors: dict[str, torch.Tensor]
    placeholder: list[str | int]


@dataclass(frozen=True)
class VisionArchitecture(ABC):
    """The tower of one model, with its preprocessing, its placeholder and its positions.

    A bundle stores the fields, to which a subclass adds its own. A patch is `patch_size` pixels each way and
    has `patch_values` numbers, and `merge` patches each way make one image token. A build uses `of` and
    `tower`. A loaded model uses the other methods, and has only the fields to go by.
    """

    patch_size: int
    patch_values: int
    merge: int

    # Each `model_type` that this serves, with its image processor's class under `transformers.models`.
    processors: ClassVar[Mapping[str, str]]
    # The tensors that the processor gives beside `pixel_values`.
    companions: ClassVar[tuple[str, ...]]
    # The shape of one row of `Picture.places`.
    place_shape: ClassVar[tuple[int, ...]] = ()
    # How many positions the text model's RoPE takes for each token.
    rope_axes: ClassVar[int] = 1
    # What is changed in transformers while the tower is traced.
    trace_patches: ClassVar[tuple[Patch, ...]] = ()

    @classmethod
    @abstractmethod
    def of(cls, config: "PreTrainedConfig") -> Self:
        """The architecture of the model with this config."""

    @staticmethod
    @abstractmethod
    def tower(
        model: "PreTrainedModel", patches: torch.Tensor, places: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        """The embedding of each image token, from the rows of any number of pictures. This is traced."""

    @abstractmethod
    def process(self, processor: "BaseImageProcessor", image: "Image") -> ProcessedImage:
        """Runs the model's image processor on one image."""

    @abstractmethod
    def join(
        self, is_image: torch.Tensor, images: Sequence[Mapping[str, torch.Tensor]]
    ) -> dict[str, torch.Tensor]:
        """What the model's whole processor gives for a prompt's images. `is_image` marks their tokens."""

    @abstractmethod
    def cut(self, tensors: Mapping[str, object]) -> list[Picture]:
        """Checks a caller's `pixel_values` and whichever companions came with it, and cuts them up."""

    @abstractmethod
    def sample(self) -> dict[str, torch.Tensor]:
        """The tensors of one random image, for `aotc verify`."""

    def position_offsets(self, length: int, indices: np.ndarray, pictures: Sequence[Picture]) -> np.ndarray:
        """How far each token's position is from its index, along each axis of the RoPE.

        The prompt has `length` tokens, and its image tokens are at `indices`. The result has one more row,
        which holds for every token after the prompt.
        """
        return np.zeros((length + 1, self.rope_axes), dtype=np.int64)


def pixels_of(tensors: Mapping[str, object]) -> torch.Tensor:
    """The `pixel_values` among a caller's tensors, which must be floats."""
    given = tensors["pixel_values"]
    pixels = torch.tensor(given) if isinstance(given, np.ndarray) else given
    if not isinstance(pixels, torch.Tensor) or not pixels.is_floating_point():
        came = pixels.dtype if isinstance(pixels, torch.Tensor) else f"a {type(pixels).__name__}"
        raise InputMismatch(
            f"pixel_values is {came}, not a tensor of floats", f'{AS_GIVEN} with return_tensors="pt"'
        )
    return pixels.detach()
