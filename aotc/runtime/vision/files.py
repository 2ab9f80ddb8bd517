"""Turns image files and PIL images into a processor's tensors. It imports transformers and Pillow."""

from collections.abc import Sequence
from typing import Any

from aotc.errors import InputMismatch, UsageError
from aotc.hf.file_groups import PROCESSOR_TEMPLATE
from aotc.hf.files import ModelFiles
from aotc.ir.specs.vision import TilesSpec, WindowsSpec
from aotc.runtime.io.processors import open_image, processor_class

_PROCESSORS = {
    "idefics3": "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil",
    "smolvlm": "smolvlm.image_processing_pil_smolvlm.SmolVLMImageProcessorPil",
    "qwen2_5_vl": "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil",
}
_AROUND = "<fake_token_around_image>"


def processor_template(files: ModelFiles) -> str | None:
    """The chat template that the model's processor has apart from its tokenizer's. It knows images."""
    if legacy := files.json(PROCESSOR_TEMPLATE):
        return legacy.get("chat_template")
    if files.read("chat_template.jinja"):
        return None
    return (files.json("processor_config.json") or {}).get("chat_template")


class ImageProcessor:
    """transformers' image processor for a model, with the settings in the model's files.

    Not its whole processor, which for some models needs torchvision for the sake of video.
    """

    def __init__(self, files: ModelFiles | None, spec: TilesSpec | WindowsSpec) -> None:
        settings = files and (
            (files.json("processor_config.json") or {}).get("image_processor")
            or files.json("preprocessor_config.json")
        )
        if files is None or not isinstance(settings, dict):
            raise UsageError(
                f"{files.name if files else 'this model'} has no preprocessor_config.json to read images",
                "save the processor beside config.json, or pass the processor's tensors",
            )
        self._spec = spec
        self._processor = processor_class(_PROCESSORS[files.config["model_type"]]).from_dict(settings)

    def process(self, image: Any) -> tuple[dict[str, Any], list[str | int]]:
        """One image's tensors, and what stands for it in a prompt: text, and counts of image tokens."""
        opened, merge = open_image(image), self._spec.merge
        is_tiled = isinstance(self._spec, TilesSpec)
        try:
            options = {"return_row_col_info": True} if is_tiled else {}
            tensors = dict(self._processor([opened], return_tensors="pt", **options))
        except ValueError as error:
            raise InputMismatch(
                f"the image processor refused an image of {opened.width} by {opened.height} pixels: {error}",
                "crop or resize it",
            ) from None
        if not is_tiled:
            return tensors, [len(tensors["pixel_values"]) // merge**2]
        tokens = (tensors["pixel_values"].shape[-1] // self._spec.patch_size // merge) ** 2
        return tensors, _tile_parts(int(tensors.pop("rows")[0][0]), int(tensors.pop("cols")[0][0]), tokens)


def _tile_parts(rows: int, columns: int, tokens: int) -> list[str | int]:
    """Each tile with its place in the image, and then the whole image, as Idefics3 expects them."""
    parts: list[str | int] = []
    gap = ""
    for row in range(1, rows + 1):
        for column in range(1, columns + 1):
            parts += [f"{gap}{_AROUND}<row_{row}_col_{column}>", tokens]
            gap = "\n" if column == columns else ""
    return [*parts, f"{gap * 2}{_AROUND}<global-img>", tokens, _AROUND]


def by_prompt(images: Any, prompts: int) -> list[Sequence[Any]]:
    """The images of each prompt. One prompt takes an image or a list; several take a list of those."""
    listed = images if isinstance(images, list | tuple) else [images]
    if prompts == 1 and not any(isinstance(item, list | tuple) for item in listed):
        return [listed]
    if len(listed) != prompts:
        raise InputMismatch(
            f"there are {prompts} prompts, but images has {len(listed)} items",
            "pass a list of images for each prompt, empty if it has none",
        )
    return [item if isinstance(item, list | tuple) else [item] for item in listed]
