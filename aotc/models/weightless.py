"""Makes a transformers model from its config, with real buffers and no memory for its parameters."""

import contextlib
import copy
import json
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers

from aotc.bundle.errors import BuildError
from aotc.bundle.source import ModelFiles
from aotc.compiler.dynamo import fake_parameters
from aotc.ops.dispatch import find_dtype


def read_config(files: ModelFiles) -> tuple[Any, dict[str, Any]]:
    """The model's config as transformers reads it, and as it would save it again."""
    given = files.config
    kind = given.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in given:
            raise BuildError(
                f"{files.spec} needs its own code (trust_remote_code), which aotc does not run",
                "load it yourself, and pass the module to aotc.build",
            )
        raise BuildError(
            f"transformers {transformers.__version__} does not know the model_type {kind!r} of {files.spec}",
            "check config.json, or upgrade transformers",
        )
    if quantized := given.get("quantization_config"):
        method = quantized.get("quant_method", "bitsandbytes") if isinstance(quantized, dict) else quantized
        raise BuildError(
            f"{files.spec} is quantized with {method}, a format that aotc does not read",
            "use the model's unquantized checkpoint",
        )
    with _refusing(f"the config of {files.spec} is not valid"):
        cls = transformers.CONFIG_MAPPING[kind]
        # A saved config spells infinity as {"__float__": "Infinity"}, which from_dict does not read.
        config = cls.from_dict(cls._decode_special_floats(copy.deepcopy(given)))
    return config, json.loads(config.to_json_string())


def instantiate(auto_class: Any, config: Any, dtype: str, **options: Any) -> Any:
    """The model that `auto_class` makes of `config`, in eval mode, with fake parameters."""
    register = torch.nn.Module.register_parameter

    def register_on_meta(module: torch.nn.Module, name: str, parameter: Any) -> None:
        if parameter is not None and not parameter.is_meta:
            parameter = torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
        register(module, name, parameter)

    # Buffers such as `inv_freq` are in no checkpoint, so only the parameters may go without values.
    on_meta = mock.patch.object(torch.nn.Module, "register_parameter", register_on_meta)
    with on_meta, _refusing(f"transformers cannot make a {config.model_type} model for aotc"):
        model = auto_class.from_config(copy.deepcopy(config), dtype=find_dtype(dtype), **options)
    fake_parameters(model)
    return model.eval()


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise BuildError(f"{what}: {type(error).__name__}: {cause}", "check config.json") from error
