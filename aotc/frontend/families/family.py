"""The frontend's half of a family: how its models are traced, and what `aotc verify` tries on them."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING

from aotc.families import family_of
from aotc.frontend.families.samples import ModelPair, Sample
from aotc.hf.files import ModelFiles
from aotc.recipes.recipe import Recipe

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from aotc.compiler.build import TracedProgram


@dataclass(frozen=True)
class ModelSource:
    """The model to trace, and its task. `remote_class` is its class if that comes from remote code."""

    config: "PreTrainedConfig"
    files: ModelFiles
    task: str
    remote_class: "type[PreTrainedModel] | None"


@dataclass(frozen=True)
class FamilyTrace:
    """Each rank's programs by name, the code objects that Dynamo ran, and notes for the user."""

    ranks: list[dict[str, "TracedProgram"]]
    code: list[CodeType]
    notes: list[str]


@dataclass(frozen=True)
class FamilyFrontend:
    """What the module that a row of `aotc.families` names as `frontend` holds as `FRONTEND`.

    `trace` makes the programs, each with the spec that the runtime's half reads. `samples` yields what to
    try on the loaded model and the eager one. It should reach the code for each of `batch_sizes`.
    """

    trace: Callable[[ModelSource, Recipe], FamilyTrace]
    samples: Callable[[ModelPair], Iterator[Sample]]


def frontend_of(task: str) -> FamilyFrontend:
    """Imports the frontend's half of the family that does this task, which is one of `task_heads`."""
    module = family_of(task).frontend
    assert module is not None
    return importlib.import_module(module).FRONTEND
