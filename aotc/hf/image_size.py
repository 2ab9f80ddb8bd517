"""Works out the size of the images that a vision model is given, without transformers."""

from typing import Any

from aotc.errors import Error
from aotc.hf.files import ModelFiles

_USUAL = 224
_LARGEST = 1 << 14


def image_size(files: ModelFiles) -> tuple[int, int]:
    """The height and width that the model's preprocessor gives, else those of its config."""
    preprocessor = files.json("preprocessor_config.json")
    if isinstance(preprocessor, dict):
        crops = preprocessor.get("do_center_crop", True) and preprocessor.get("crop_size")
        resizes = preprocessor.get("do_resize", True) and preprocessor.get("size")
        if size := crops or resizes:
            return _pair(size, f"the preprocessor_config.json of {files.spec}")
    return _configured(files)


def config_with_image_size(files: ModelFiles) -> dict[str, Any]:
    """The config, plus the preprocessor's size if that is another, since it changes the graph too."""
    config = files.config
    takes_only_images = "num_channels" in config and "vocab_size" not in config
    if takes_only_images and image_size(files) != _configured(files):
        return config | {"preprocessor_size": list(image_size(files))}
    return config


def _configured(files: ModelFiles) -> tuple[int, int]:
    return _pair(files.config.get("image_size") or _USUAL, f"the config.json of {files.spec}")


def _pair(size: Any, where: str) -> tuple[int, int]:
    sides = size
    if isinstance(size, dict):
        sides = [size.get(side) or size.get("shortest_edge") for side in ("height", "width")]
    elif not isinstance(size, list):
        sides = [size, size]
    if len(sides) != 2 or not all(isinstance(side, int) and 0 < side <= _LARGEST for side in sides):
        raise Error(f"{where} gives {size!r} as the size of an image", "give a height and a width in pixels")
    return sides[0], sides[1]
