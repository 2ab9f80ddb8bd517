"""The private parts of transformers that the frontend uses, and its patch of torch for making a model."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightTransform, revert_weight_conversion

from aotc.compat.patches import Patch, around

# What a model without weights raises when its code needs a tensor's values.
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


def _register_on_meta(
    register: Callable[..., None], module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None
) -> None:
    if parameter is not None and not parameter.is_meta:
        parameter = torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
    register(module, name, parameter)


PARAMETERS_ON_META = Patch(
    "torch.nn:Module.register_parameter",
    "only parameters may go without values, since buffers such as `inv_freq` are in no checkpoint",
    around(_register_on_meta),
)


def constructor_of(cls: type[PreTrainedModel]) -> Callable[..., PreTrainedModel]:
    """What an auto class's `from_config` calls. Unlike `cls` itself, it takes a dtype and kernel options."""
    return cls._from_config


def set_attention(config: PreTrainedConfig, name: str) -> None:
    """Chooses the attention of one part of a model. The public method may decline, with a warning."""
    config._attn_implementation = name


def float32_patterns(model: PreTrainedModel, dtype: str) -> list[str]:
    """Patterns of the tensors that `from_pretrained` loads in float32, though `dtype` was asked for."""
    also = model._keep_in_fp32_modules if dtype == "float16" else None
    return [*(model._keep_in_fp32_modules_strict or ()), *(also or ())]


def unsaved_keys(model: PreTrainedModel) -> Iterable[str]:
    """The names of the tensors that `save_pretrained` leaves out."""
    return model._keys_to_ignore_on_save or ()


def optional_key_patterns(model: PreTrainedModel) -> Iterable[str]:
    """Patterns of the tensors that `from_pretrained` does not miss if a checkpoint lacks them."""
    return model._keys_to_ignore_on_load_missing or ()


def as_saved(
    model: PreTrainedModel, state: dict[str, torch.Tensor], transforms: Iterable[WeightTransform]
) -> dict[str, torch.Tensor]:
    """What `save_pretrained` would write for `state`, had the model been loaded through `transforms`."""
    loaded = copy.copy(model)
    loaded._weight_conversions = list(transforms)
    return revert_weight_conversion(loaded, dict(state))


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    """The gated activation of a module of experts, which each model may define in its own way."""
    return experts._apply_gate(gate_and_up)


def apply_post_expert_norm(experts: Any, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """The norm of each expert's result, in a module that `has_post_expert_norm`."""
    return experts._apply_post_expert_norm(rows, ids)
