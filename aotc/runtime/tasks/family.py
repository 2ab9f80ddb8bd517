"""The runtime's half of a family: how its model is loaded, and what `aotc run` does with it."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

from aotc.errors import UsageError
from aotc.families import family_of
from aotc.hf.files import ModelFiles

if TYPE_CHECKING:
    from aotc.runtime.closing import Closable
    from aotc.runtime.io.completion import Completion
    from aotc.runtime.rank import Rank

# The flags of `aotc run` that were given, by the names of their parameters.
Flags: TypeAlias = Mapping[str, Any]

SAMPLING_FLAGS = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "min_new_tokens",
    "num_beams",
    "seed",
    "set",
)


class RunResult(NamedTuple):
    """What `aotc run` prints for one input: `fields` with `--json`, and `lines` without."""

    input: str
    fields: dict[str, object]
    lines: list[str]


def _cannot_run(model: Any, flags: Flags) -> NoReturn:
    raise UsageError(f"aotc run does not serve the task {model.manifest.task}", "call it after aotc.load")


@dataclass(frozen=True)
class FamilyRuntime:
    """What the module that a row of `aotc.families` names as `runtime` holds as `RUNTIME`.

    `load` makes the model from a rank and the options that the row lists. `hold_files` reads the small files
    that the model will need beside config.json, so that a later call needs neither the hub nor the folder.
    `run` returns a result for each input, or an iterator of the parts of one answer.
    """

    load: Callable[..., "Closable"]
    hold_files: Callable[["Rank", ModelFiles], None] = lambda rank, files: None
    run: Callable[[Any, Flags], list[RunResult] | Iterator["Completion"]] = _cannot_run


def runtime_of(task: str) -> FamilyRuntime:
    """Imports the runtime's half of the family that does this task."""
    return importlib.import_module(family_of(task).runtime).RUNTIME


def check_flags(flags: Flags, needed: str, optional: tuple[str, ...] = ()) -> None:
    """Refuses a run without the flag `needed`, or with one that is not among `optional`."""

    def spelt(name: str) -> str:
        return "--image" if name == "images" else f"--{name.replace('_', '-')}"

    if needed not in flags:
        raise UsageError(f"this model needs {spelt(needed)}", f"pass {spelt(needed)}")
    if others := [name for name in flags if name not in (needed, *optional)]:
        raise UsageError(f"this model does not take {spelt(others[0])}", "leave it out")


def sampling_options(flags: Flags) -> dict[str, Any]:
    """The options of `generate` that the flags give, with those of `--set` last."""
    options = {name: flags[name] for name in SAMPLING_FLAGS if name in flags and name != "set"}
    return options | flags.get("set", {})
