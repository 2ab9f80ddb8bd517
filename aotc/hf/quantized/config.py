"""Finds out how a checkpoint is quantized, from its config and the files beside it."""

import contextlib
import importlib
from collections.abc import Mapping
from typing import Any

from aotc.errors import BuildError
from aotc.hf.files import ModelFiles
from aotc.hf.hub import NotFetched
from aotc.hf.quantized.fields import OTHER_CHECKPOINT, Fields
from aotc.hf.quantized.rules import Rule

FIELD = "quantization_config"
# Set if only the config of the text model has the field, so that towers may have been left alone.
TEXT_ONLY = "text_config_only"
# Each `quant_method`, and the module whose `read` gives its rule.
METHODS = {
    "fp8": "aotc.hf.quantized.fp8",
    "compressed-tensors": "aotc.hf.quantized.compressed_tensors",
    "modelopt": "aotc.hf.quantized.modelopt",
    "awq": "aotc.hf.quantized.awq",
    "gptq": "aotc.hf.quantized.gptq",
    "mxfp4": "aotc.hf.quantized.mxfp4",
}
# The file in which a library keeps its settings. A config need not repeat them.
_FILES = {"modelopt": "hf_quant_config.json", "gptq": "quantize_config.json", "awq": "quant_config.json"}
# compressed-tensors once used the second name.
_NAMES = (FIELD, "compression_config")


def with_quantization(config: dict[str, Any], files: ModelFiles) -> dict[str, Any]:
    """`config`, with all that says how `files` are quantized in one field, and in one form.

    That form has only what changes the weights' meaning, so it is the same wherever a library wrote it.
    """
    given = _given(files)
    if given is None:
        return config
    try:
        settings, _ = _read(given)
    except BuildError as error:
        raise BuildError(f"{files.spec} is quantized, and {error.message}", error.hint) from error
    plain = _without(config)
    if isinstance(config.get("text_config"), dict):
        plain["text_config"] = _without(config["text_config"])
    return plain | {FIELD: settings}


def rule_of(settings: Mapping[str, Any]) -> Rule:
    """The rule of the field that `with_quantization` made."""
    return _read(settings)[1]


def method_of(config: Mapping[str, Any]) -> str | None:
    """The `quant_method` of a config from `with_quantization`, if it has one."""
    return config[FIELD].get("quant_method") if isinstance(config.get(FIELD), dict) else None


def _read(given: Mapping[str, Any]) -> tuple[dict[str, Any], Rule]:
    fields = Fields(given, FIELD)
    method = fields.choice("quant_method", METHODS, None)
    fields.take(TEXT_ONLY, bool, False)
    return fields.kept, importlib.import_module(METHODS[method]).read(fields)


def _without(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in _NAMES}


def _given(files: ModelFiles) -> dict[str, Any] | None:
    """The config's settings, over those of their library's file."""
    config, text = files.config, files.config.get("text_config")
    inner = text if isinstance(text, dict) else {}
    outer = next((config[name] for name in _NAMES if config.get(name)), None)
    given = outer or next((inner[name] for name in _NAMES if inner.get(name)), None)
    if isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]:
        raise BuildError(f"{files.spec} is quantized with MLX, which aotc does not read", OTHER_CHECKPOINT)
    if given is None:
        return _any_beside(files)
    settings = _flat(given, files.spec)
    method = str(settings.get("quant_method") or _implied_method(settings, files)).lower()
    if method not in METHODS:
        raise BuildError(
            f"{files.spec} is quantized with {method:.80}, a format that aotc does not read",
            f"{OTHER_CHECKPOINT}: {', '.join(METHODS)}",
        )
    beside = _beside(files, method) if method in _FILES else None
    return {**(beside or {}), **settings, "quant_method": method, **({} if outer else {TEXT_ONLY: True})}


def _implied_method(settings: dict[str, Any], files: ModelFiles) -> str:
    """Older configs have no `quant_method`."""
    if "quant_algo" in settings:
        return "modelopt"
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    if beside := _any_beside(files):
        return beside["quant_method"]
    raise BuildError(
        f"{files.spec} is quantized, and its {FIELD} has no quant_method",
        f"add the one that it was made with; aotc reads {', '.join(METHODS)}",
    )


def _any_beside(files: ModelFiles) -> dict[str, Any] | None:
    return next(filter(None, (_beside(files, method) for method in _FILES)), None)


def _beside(files: ModelFiles, method: str) -> dict[str, Any] | None:
    # If the file was needed after all, the load names a tensor that is quantized.
    with contextlib.suppress(NotFetched):
        if found := files.json(_FILES[method]):
            return {"quant_method": method, **_flat(found, _FILES[method])}
    return None


def _flat(settings: object, origin: str) -> dict[str, Any]:
    if not isinstance(settings, dict):
        raise BuildError(f"{origin} is quantized with {settings!r:.80}, which is no config", OTHER_CHECKPOINT)
    # ModelOpt's file has its settings one level down.
    return settings["quantization"] if isinstance(settings.get("quantization"), dict) else settings
