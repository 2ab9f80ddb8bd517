"""Reads a model's task from its config, and picks the transformers class that does it."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from aotc.errors import BuildError

# The kinds of head that serve each task, as transformers' auto classes name them.
_HEADS = {
    "generate": ("FOR_CAUSAL_LM",),
    "seq2seq": ("FOR_SEQ_TO_SEQ_CAUSAL_LM", "FOR_SPEECH_SEQ_2_SEQ"),
    "vision-language": ("FOR_IMAGE_TEXT_TO_TEXT",),
    "classify": (
        "FOR_SEQUENCE_CLASSIFICATION",
        "FOR_IMAGE_CLASSIFICATION",
        "FOR_TOKEN_CLASSIFICATION",
        "FOR_QUESTION_ANSWERING",
        "FOR_NEXT_SENTENCE_PREDICTION",
    ),
    "embed": ("FOR_TEXT_ENCODING", ""),
}
# A checkpoint that was saved with one of these heads is used for the encoder under it.
_PRETRAINING = ("FOR_MASKED_LM", "FOR_PRETRAINING", "FOR_MASKED_IMAGE_MODELING")


def detect_task(config: Any) -> str:
    """The task of the class that the config names. With none named, what its model_type usually does."""
    named = _named(config)
    if config.is_encoder_decoder:
        order = ["seq2seq", "classify", "embed"]
    elif named is None and _classes(config, ("FOR_MASKED_LM", "")) and not _usually_generates(config):
        order = ["vision-language", "embed"]
    else:
        order = ["vision-language", "generate", "classify", "embed"]
    for task in order:
        classes = _classes(config, _HEADS[task])
        if named in classes or (named is None and classes):
            return task
    if named in _classes(config, _PRETRAINING):
        return "embed"
    # Old checkpoints name classes that transformers has since renamed or split, such as LLaMAForCausalLM.
    if (
        named
        and (named.endswith("ForCausalLM") or not hasattr(transformers, named))
        and _usually_generates(config)
    ):
        return "generate"
    raise BuildError(f"{named or config.model_type} does none of the tasks {', '.join(_HEADS)}")


def class_name(config: Any, task: str) -> str:
    """The class that does `task`: the one that the config names if it does, else the usual one."""
    classes = _classes(config, _HEADS[task])
    if not classes:
        raise BuildError(f"transformers has no class that does the task {task} for it", "leave out --task")
    return next((name for name in classes if name == _named(config)), classes[0])


def masked_lm_name(config: Any) -> str | None:
    """The class that the config names, if it predicts masked tokens."""
    return next((name for name in _classes(config, ("FOR_MASKED_LM",)) if name == _named(config)), None)


def _named(config: Any) -> str | None:
    names = config.architectures
    return str(names[0]) if isinstance(names, list) and names else None


def _usually_generates(config: Any) -> bool:
    # BERT and its kin have a causal head too, which is seldom what is meant.
    is_encoder = _classes(config, ("FOR_MASKED_LM",)) and not getattr(config, "is_decoder", False)
    return bool(_classes(config, _HEADS["generate"])) and not is_encoder


def _classes(config: Any, heads: tuple[str, ...]) -> list[str]:
    tables = ["_".join(filter(None, ("MODEL", head, "MAPPING_NAMES"))) for head in heads]
    found = [getattr(modeling_auto, table).get(config.model_type, ()) for table in tables]
    return [name for entry in found for name in ([entry] if isinstance(entry, str) else entry)]
