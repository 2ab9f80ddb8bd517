"""Finds the settings of a vision-language model's processor, which releases of transformers save apart."""

from typing import Any

from aotc.hf.file_groups import PROCESSOR_TEMPLATE
from aotc.hf.files import ModelFiles


def processor_template(files: ModelFiles) -> str | None:
    """The chat template that the model's processor has apart from its tokenizer's. It knows images."""
    if legacy := files.json(PROCESSOR_TEMPLATE):
        return legacy.get("chat_template")
    if files.read("chat_template.jinja"):
        return None
    return (files.json("processor_config.json") or {}).get("chat_template")


def image_processor_settings(files: ModelFiles) -> dict[str, Any] | None:
    """The settings of the model's image processor, if it has any."""
    nested = (files.json("processor_config.json") or {}).get("image_processor")
    settings = nested or files.json("preprocessor_config.json")
    return settings if isinstance(settings, dict) else None
