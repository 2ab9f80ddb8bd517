"""Prepares images and sound with the model's processor. It imports transformers, on first use."""

import importlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from aotc.errors import InputMismatch, UsageError
from aotc.hf.as_folder import as_folder
from aotc.hf.file_groups import PROCESSOR
from aotc.hf.files import ModelFiles
from aotc.hf.processor_files import image_processor_settings

if TYPE_CHECKING:
    import PIL.Image
    from transformers import BaseImageProcessor

_AUTO_IMAGE_PROCESSOR = "auto.image_processing_auto.AutoImageProcessor"


class ImageProcessor:
    """Turns files or PIL images into `pixel_values`."""

    def __init__(self, files: ModelFiles) -> None:
        self._processor = _load(_AUTO_IMAGE_PROCESSOR, files, "pixel_values")

    def __call__(self, images: Sequence[object]) -> torch.Tensor:
        opened = [open_image(image).convert("RGB") for image in images]
        return self._processor(opened, return_tensors="pt")["pixel_values"]


class AudioProcessor:
    """Turns samples, `rate` a second, into the model's `argument`. Features fill at least one window."""

    def __init__(self, files: ModelFiles, argument: str = "input_features") -> None:
        self._argument = argument
        self._processor = _load("auto.feature_extraction_auto.AutoFeatureExtractor", files, argument)
        self.rate: int = self._processor.sampling_rate

    def __call__(self, samples: np.ndarray) -> torch.Tensor:
        made = self._processor(samples, sampling_rate=self.rate, truncation=False, return_tensors="pt")
        return made[self._argument]


def bare_image_processor(files: ModelFiles, path: str | None) -> "BaseImageProcessor":
    """The image processor of the class at `path`, with the settings in a vision-language model's files.

    With no `path`, the class is the one that those files name. The model's whole processor is not used,
    because some need torchvision for the sake of video.
    """
    settings = image_processor_settings(files)
    if settings is None:
        raise UsageError(
            f"{files.name} has no preprocessor_config.json to read images",
            "save the processor beside config.json, or pass the processor's tensors",
        )
    if path is None:
        return _load(_AUTO_IMAGE_PROCESSOR, files, "the processor's tensors")
    return processor_class(path).from_dict(settings)


def processor_class(path: str) -> Any:
    """The class at this path under `transformers.models`.

    Under its top-level name, transformers 5.17 asks for torchvision even where Pillow would do.
    """
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"transformers.models.{module}"), name)


def _load(auto_class: str, files: ModelFiles, argument: str) -> Any:
    if not any(map(files.read, PROCESSOR)):
        raise UsageError(
            f"{files.name} has no preprocessor_config.json",
            f"save its processor beside config.json with save_pretrained, or pass {argument}",
        )
    with as_folder(files, PROCESSOR) as folder:
        try:
            return processor_class(auto_class).from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers raises whatever a processor's class does
            cause = " ".join(str(error).split())[:200]
            raise UsageError(
                f"cannot make a processor from the preprocessor_config.json of {files.name}: {cause}",
                f"pass {argument}",
            ) from error


def open_image(image: object) -> "PIL.Image.Image":
    """A PIL image as it is, or a file's as transformers' `load_image` reads it."""
    from PIL import Image, ImageOps

    if isinstance(image, Image.Image):
        return image
    if not isinstance(image, str | os.PathLike):
        raise InputMismatch(
            f"an image is a {type(image).__name__}, not a file's path or a PIL image",
            "pass tensors as pixel_values, as the model's processor gives them",
        )
    try:
        with Image.open(os.path.expanduser(image)) as opened:
            # Cameras save a photo as the sensor saw it, with a note of which way is up.
            return ImageOps.exif_transpose(opened).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputMismatch(f"cannot read the image {image}: {cause}", "pass a PNG or JPEG file") from None
