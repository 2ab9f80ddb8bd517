"""All that a model's files say about its graph, in the form of a config."""

from typing import Any

from aotc.hf.files import ModelFiles
from aotc.hf.image_size import config_with_image_size
from aotc.hf.quantized.config import with_quantization


def whole_config(files: ModelFiles) -> dict[str, Any]:
    """The config, with what the files beside it add: the size of images, and how weights are quantized."""
    return with_quantization(config_with_image_size(files), files)
