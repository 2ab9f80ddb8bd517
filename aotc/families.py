"""The table of model families. It names their code by string, so a lookup imports none and a load one."""

from collections.abc import Mapping
from dataclasses import dataclass

from aotc.errors import Error

# The head of the only models that can be built from remote code, or timed by `aotc bench`.
CAUSAL_LM = "FOR_CAUSAL_LM"
# The head of a multimodal checkpoint, which generates from text alone where its tower is not compiled.
IMAGE_TEXT_TO_TEXT = "FOR_IMAGE_TEXT_TO_TEXT"

# The options of a build or a load that only some families take, each with its value when it is not set.
_UNSET = {
    "tp": 1,
    "pp": 1,
    "quantize": None,
    "lora_rank": 0,
    "max_model_len": None,
    "kv_cache_bytes": None,
    "kv_cache_fraction": None,
    "prefix_caching": True,
    "attention": None,
}


@dataclass(frozen=True)
class Family:
    """Models that are traced into the same programs and served by the same class.

    `tasks` gives each task's heads, as in the names of transformers' `MODEL_<head>_MAPPING_NAMES` tables.
    The empty head is the base model. `frontend` names the module that has the family's `FRONTEND`, and
    `runtime` the one that has its `RUNTIME`. `encoder_decoder` is what a config's `is_encoder_decoder` must
    be for the family to be picked without `--task`, or None if it may be either. `padded` says whether the
    programs are given padding, so that the config's `pad_token_id` can change their results.
    """

    tasks: Mapping[str, tuple[str, ...]]
    frontend: str | None
    runtime: str
    options: tuple[str, ...] = ()
    encoder_decoder: bool | None = None
    padded: bool = True

    def refused(self, options: Mapping[str, object]) -> list[str]:
        """The names of those among `options` that are set, though only other families take them."""
        others = [name for name in _UNSET if name not in self.options]
        return [name for name in others if options.get(name) not in (None, _UNSET[name])]


# Where one class does the tasks of two rows, the earlier row has it.
FAMILIES = (
    Family(
        {"vision-language": (IMAGE_TEXT_TO_TEXT,)},
        "aotc.frontend.families.vision_language",
        "aotc.runtime.tasks.vision_language.family",
        options=tuple(_UNSET),
        encoder_decoder=False,
        padded=False,
    ),
    Family(
        {"generate": (IMAGE_TEXT_TO_TEXT, CAUSAL_LM)},
        "aotc.frontend.families.decoder",
        "aotc.runtime.tasks.decoder.family",
        options=tuple(_UNSET),
        encoder_decoder=False,
        padded=False,
    ),
    Family(
        {"seq2seq": ("FOR_SEQ_TO_SEQ_CAUSAL_LM", "FOR_SPEECH_SEQ_2_SEQ")},
        "aotc.frontend.families.seq2seq",
        "aotc.runtime.tasks.seq2seq.family",
        encoder_decoder=True,
    ),
    Family({"ctc": ("FOR_CTC",)}, "aotc.frontend.families.ctc", "aotc.runtime.tasks.ctc"),
    Family(
        {"dual-encoder": ("FOR_ZERO_SHOT_IMAGE_CLASSIFICATION",)},
        "aotc.frontend.families.dual_encoder",
        "aotc.runtime.tasks.dual_encoder",
    ),
    Family(
        {
            "classify": (
                "FOR_SEQUENCE_CLASSIFICATION",
                "FOR_IMAGE_CLASSIFICATION",
                "FOR_TOKEN_CLASSIFICATION",
                "FOR_QUESTION_ANSWERING",
                "FOR_NEXT_SENTENCE_PREDICTION",
            ),
            "embed": ("FOR_TEXT_ENCODING", ""),
        },
        "aotc.frontend.families.encoder",
        "aotc.runtime.tasks.encoder.family",
    ),
    # A user's module has no config. frontend/module/ traces the live object, on the user's example calls.
    Family({"module": ()}, None, "aotc.runtime.tasks.module"),
)


def task_heads() -> dict[str, tuple[str, ...]]:
    """The tasks that a Hugging Face model can be built for, with the heads that do each."""
    return {task: heads for family in FAMILIES for task, heads in family.tasks.items() if heads}


def task_of(head: str) -> str:
    """The task that models with this head do."""
    return next(task for task, heads in task_heads().items() if head in heads)


def family_of(task: str) -> Family:
    """The family that does this task."""
    for family in FAMILIES:
        if task in family.tasks:
            return family
    raise Error(f"this aotc does not know the task {task!r:.80}", "upgrade aotc, or build the model again")
