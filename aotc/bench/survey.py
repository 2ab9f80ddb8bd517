"""Takes every kind of measurement of `aotc bench --limits`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import aotc
from aotc.bench.limits import Machine
from aotc.bench.race import Job
from aotc.bench.shares import MANY, USUAL_LENGTHS, Share, Shares
from aotc.bench.starts import PROMPT, NotEvicted, cold_start, warm_start
from aotc.cache.manifest import Manifest, read_program
from aotc.errors import UsageError
from aotc.events import Progress
from aotc.hf.files import open_model
from aotc.ir.specs.programs import BackboneSpec
from cache_store import Store

_COLD = "cold start"
_NAMES = ("step", "top_p step", "prompt", _COLD, "warmup()")


class Survey(NamedTuple):
    """The rows, and for each kind of row that could not be measured, the reason."""

    rows: list[Share]
    not_measured: dict[str, str]


def survey(
    job: Job,
    store: Store,
    manifest: Manifest,
    batches: Sequence[int],
    lengths: Sequence[int],
    rounds: int,
    progress: Progress,
) -> Survey:
    """Each batch follows the first length of prompt, and each other length is timed for one request."""
    context = read_program(store, manifest, 0, "backbone").spec_as(BackboneSpec).max_model_len
    lengths = lengths or sorted({min(tokens, max(context - MANY, 1)) for tokens in USUAL_LENGTHS})
    if max(lengths) + MANY > context:
        raise UsageError(
            f"{max(lengths)} tokens in and {MANY} out are more than the context of {context}",
            "give a smaller --prompt-tokens",
        )
    options: dict[str, Any] = {"model": job["model"], "device": job["device"], **job["load"]}
    options |= {"weights": "random"} if job["random"] else {}
    # These come first. Once this process has the model, it holds the device's memory or the mapped files.
    progress.stage("timing starts")
    rows, not_measured = _from_disk(job, options, rounds)
    start = warm_start(options, rounds)
    machine = Machine(job["device"], job["dtype"])
    with aotc.load(**options) as model:
        model.warmup()
        shares = Shares(model, store, machine, rounds)
        rows.append(shares.warmup(start))
        for batch in batches:
            progress.stage(f"timing steps at batch {batch}")
            rows += shares.step(batch, lengths[0], top_p=True)
        for tokens in lengths:
            progress.stage(f"timing prompts of {tokens} tokens")
            rows += [*(shares.step(1, tokens) if tokens != lengths[0] else ()), shares.prompt(tokens)]
    return Survey(sorted(rows, key=lambda row: _NAMES.index(row.name)), not_measured)


def _from_disk(job: Job, options: dict[str, Any], rounds: int) -> Survey:
    if job["random"]:
        return Survey([], {_COLD: "random weights have no file to read"})
    try:
        cold = cold_start(options, open_model(job["model"]).checkpoint(), rounds)
    except NotEvicted as error:
        return Survey([], {_COLD: f"{error.message}; {error.hint}"})
    limited_by = "reading the files" if cold.reading > cold.torch_start else "torch's start"
    return Survey([Share(_COLD, 1, len(PROMPT), cold.first_token, cold.limit, limited_by)], {})
