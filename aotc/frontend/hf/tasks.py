"""Reads a model's task from its config, and picks the transformers class that does it."""

from collections.abc import Iterable

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from aotc.errors import BuildError
from aotc.families import CAUSAL_LM, IMAGE_TEXT_TO_TEXT, family_of, task_heads, task_of
from aotc.vision.table import find_architecture

_BASE, _MASKED_LM = "", "FOR_MASKED_LM"
# A checkpoint that was saved with one of these heads is used for the encoder under it.
_PRETRAINING = (_MASKED_LM, "FOR_PRETRAINING", "FOR_MASKED_IMAGE_MODELING")


def detect_task(config: PreTrainedConfig) -> str:
    """The task of the class that the config names. With none named, what its model_type usually does."""
    named, is_encoder_decoder = _named(config), bool(config.is_encoder_decoder)
    if generates_with_towers(config) and not is_encoder_decoder:
        return task_of(IMAGE_TEXT_TO_TEXT if has_compiled_tower(config) else CAUSAL_LM)
    # With no class named, BERT and its kin are taken for their base model, though they have other heads too.
    is_bare_encoder = (
        named is None
        and not is_encoder_decoder
        and _classes(config, (_MASKED_LM, _BASE))
        and not _usually_generates(config)
    )
    for task, heads in task_heads().items():
        if family_of(task).encoder_decoder not in (None, is_encoder_decoder):
            continue
        if is_bare_encoder and _BASE not in heads:
            continue
        classes = _classes(config, heads)
        if named in classes or (named is None and classes):
            return task
    if named in _classes(config, _PRETRAINING):
        return task_of(_BASE)
    # Old checkpoints name classes that transformers has since renamed or split, such as LLaMAForCausalLM.
    if (
        named
        and (named.endswith("ForCausalLM") or not hasattr(transformers, named))
        and _usually_generates(config)
    ):
        return task_of(CAUSAL_LM)
    raise BuildError(f"{named or config.model_type} does none of the tasks {', '.join(task_heads())}")


def generates_with_towers(config: PreTrainedConfig) -> bool:
    """Whether the config is for its type's image-text-to-text class, and not for another of its classes."""
    named, classes = _named(config), _classes(config, (IMAGE_TEXT_TO_TEXT,))
    return bool(classes) and (named is None or named in classes or not hasattr(transformers, named))


def has_compiled_tower(config: PreTrainedConfig) -> bool:
    """Whether aotc can compile this model's vision tower."""
    return find_architecture(config) is not None


def class_name(config: PreTrainedConfig, task: str) -> str:
    """The class that does `task`: the one that the config names if it does, else the usual one."""
    classes = _classes(config, task_heads()[task])
    if not classes:
        raise BuildError(f"transformers has no class that does the task {task} for it", "leave out --task")
    return next((name for name in classes if name == _named(config)), classes[0])


def masked_lm_name(config: PreTrainedConfig) -> str | None:
    """The class that the config names, if it predicts masked tokens."""
    return next((name for name in _classes(config, (_MASKED_LM,)) if name == _named(config)), None)


def _named(config: PreTrainedConfig) -> str | None:
    names = config.architectures
    return str(names[0]) if isinstance(names, list) and names else None


def _usually_generates(config: PreTrainedConfig) -> bool:
    # BERT and its kin have a causal head too, which is seldom what is meant.
    is_encoder = _classes(config, (_MASKED_LM,)) and not getattr(config, "is_decoder", False)
    return bool(_classes(config, (CAUSAL_LM,))) and not is_encoder


def _classes(config: PreTrainedConfig, heads: Iterable[str]) -> list[str]:
    tables = ["_".join(filter(None, ("MODEL", head, "MAPPING_NAMES"))) for head in heads]
    found = [getattr(modeling_auto, table).get(config.model_type, ()) for table in tables]
    return [name for entry in found for name in ([entry] if isinstance(entry, str) else entry)]
