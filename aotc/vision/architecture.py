"""What aotc needs to know of one kind of vision tower, to trace it and to feed it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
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


class Token(NamedTuple):
    """A token of a placeholder that the config knows by its id."""

    id: int


class TwoWay(Enum):
    """Where in the text model the tokens of an image attend to each other in both directions."""

    NO_LAYER = auto()
    WINDOWED_LAYERS = auto()
    EVERY_LAYER = auto()


class ProcessedImage(NamedTuple):
    """One image's tensors, and what stands for it in a prompt: text, tokens, and counts of image tokens."""

    tensors: dict[str, torch.Tensor]
    placeholder: Sequence[str | Token | int]


@dataclass(frozen=True)
class VisionArchitecture(ABC):
    """The tower of one model, with its preprocessing, its placeholder and its positions.

    A bundle stores the fields, to which a subclass adds its own. A patch is `patch_size` pixels each way and
    has `patch_values` numbers, and `merge` patches each way make one image token. A build uses the class's
    methods and the static ones. A loaded model uses the others, and has only the fields to go by.
    """

    patch_size: int
    patch_values: int
    merge: int

    # Each `model_type` that this serves, with its image processor's class under `transformers.models`.
    # None stands for whichever class the model's files name.
    processors: ClassVar[Mapping[str, str | None]]
    # The tensors that the processor gives beside `pixel_values`.
    companions: ClassVar[tuple[str, ...]] = ()
    # The tensor in which the processor marks image tokens. Without it transformers treats them as text, so
    # `position_offsets` and `two_way` apply only where it is given.
    token_types: ClassVar[str | None] = None
    # The shape of one row of `Picture.places`.
    place_shape: ClassVar[tuple[int, ...]] = ()
    # How many positions the text model's RoPE takes for each token.
    rope_axes: ClassVar[int] = 1
    # What is changed in transformers while the model is traced.
    trace_patches: ClassVar[tuple[Patch, ...]] = ()

    @classmethod
    def serves(cls, config: "PreTrainedConfig") -> bool:
        """Whether the model with this config has this kind of tower."""
        return config.model_type in cls.processors

    @classmethod
    @abstractmethod
    def of(cls, config: "PreTrainedConfig") -> Self:
        """The architecture of the model with this config."""

    @staticmethod
    @abstractmethod
    def tower(
        model: "PreTrainedModel", patches: torch.Tensor, places: torch.Tensor, groups: torch.Tensor
    ) -> torch.Tensor:
        """The features of each image token, from the rows of any number of pictures. This is traced."""

    @staticmethod
    def features_per_token(model: "PreTrainedModel") -> int:
        """How many vectors of the text model's width `tower` gives for a token. Its embedding is first."""
        return 1

    @staticmethod
    def logits(
        model: "PreTrainedModel",
        token_ids: torch.Tensor,
        features: torch.Tensor,
        is_image: torch.Tensor,
        **arguments: object,
    ) -> torch.Tensor:
        """Calls the model with these `arguments`, on a row for each token. This is traced.

        `features` has what `tower` gave where `is_image` is set, and zeros elsewhere.
        """
        return model(inputs_embeds=with_features(model, token_ids, features, is_image), **arguments).logits

    @property
    def channels(self) -> int:
        """How many numbers a pixel has."""
        return self.patch_values // self.patch_size**2

    def two_way(self) -> TwoWay:
        """Where an image's tokens also attend to those of it that follow them."""
        return TwoWay.NO_LAYER

    def spell_out(self, text: str) -> str:
        """A prompt's text with one image token for each image, where a chat template marks it otherwise."""
        return text

    @abstractmethod
    def process(self, processor: "BaseImageProcessor", image: "Image") -> ProcessedImage:
        """Runs the model's image processor on one image."""

    def join(self, images: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """The tensors of one or more images of a prompt, as those of one call."""
        return {name: torch.cat([image[name] for image in images]) for name in images[0]}

    def call_tensors(
        self, is_image: torch.Tensor, images: Sequence[Mapping[str, torch.Tensor]]
    ) -> dict[str, torch.Tensor]:
        """What the model's whole processor gives for a prompt's images. `is_image` marks their tokens."""
        tensors = self.join(images) if images else {}
        return tensors | ({self.token_types: is_image.int()} if self.token_types else {})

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


def integers_of(tensors: Mapping[str, object], name: str, dims: int) -> np.ndarray:
    """A companion that must be among a caller's tensors, and hold integers in `dims` dimensions."""
    given = tensors.get(name)
    if given is None:
        raise InputMismatch(f"pixel_values is given without {name}", AS_GIVEN)
    try:
        array = np.asarray(given.tolist() if isinstance(given, torch.Tensor) else given)
    except (ValueError, TypeError, RuntimeError):
        array = None
    if array is None or array.ndim != dims or array.dtype.kind not in "iu" or not array.size:
        raise InputMismatch(f"{name} is not a row of integers for each image", AS_GIVEN)
    return array.astype(np.int64)


def with_features(
    model: "PreTrainedModel", token_ids: torch.Tensor, features: torch.Tensor, is_image: torch.Tensor
) -> torch.Tensor:
    """The model's `inputs_embeds`: each token's embedding, or its features if it is an image's."""
    return torch.where(is_image[:, None], features, model.get_input_embeddings()(token_ids))[None]
