"""`aotc run`."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from aotc import api
from aotc.api import launch
from aotc.api.finding import find_pretrained
from aotc.cli import completion
from aotc.cli.common import common_options, print_json
from aotc.cli.options import load_options, model_option
from aotc.cli.text import printable
from aotc.errors import UsageError
from aotc.platform.world import world_rank, world_size
from aotc.runtime.tasks.family import SAMPLING_FLAGS, Flags, RunResult, runtime_of
from cache_store import Store

if TYPE_CHECKING:
    from aotc.runtime.io.completion import Completion

_GIVEN = ("prompt", "pair", "context", "images", "audio", "language", "lora", *SAMPLING_FLAGS)
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}


@click.command()
@model_option
@click.option("--prompt", metavar="TEXT", help="The text to continue, answer, embed, classify or label.")
@click.option("--pair", metavar="TEXT", help="A second text, for a reranker or a classifier of pairs.")
@click.option("--context", metavar="TEXT", help="The text in which to find the answer to --prompt.")
@click.option(
    "--image",
    "images",
    metavar="F",
    shell_complete=completion.files,
    multiple=True,
    help="An image file. May be repeated.",
)
@click.option(
    "--audio",
    metavar="F",
    shell_complete=completion.files,
    help="A sound file to transcribe: WAV, FLAC, MP3 or Ogg.",
)
@click.option("--language", metavar="CODE", help="The language of --audio, such as en. Default: detected.")
@click.option("--chat", is_flag=True, help="Put the prompt in the model's chat template.")
@click.option(
    "--max-new-tokens",
    metavar="N",
    type=click.IntRange(min=1),
    help="The most tokens to generate. "
    "Default: the model's setting, else 128; with --audio, the whole recording.",
)
@click.option(
    "--min-new-tokens", metavar="N", type=click.IntRange(min=0), help="Do not stop before N new tokens."
)
@click.option(
    "--temperature",
    metavar="T",
    type=click.FloatRange(min=0),
    help="0 is greedy. Default: the model's setting, else 0.",
)
@click.option(
    "--top-k",
    metavar="K",
    type=click.IntRange(min=0),
    help="Sample from the K likeliest tokens. 0 means all of them.",
)
@click.option("--top-p", metavar="P", type=click.FloatRange(0, 1, min_open=True), help="Nucleus sampling.")
@click.option(
    "--min-p",
    metavar="P",
    type=click.FloatRange(0, 1),
    help="Sample from tokens at least P times as likely as the best.",
)
@click.option(
    "--repetition-penalty",
    metavar="R",
    type=click.FloatRange(min=0, min_open=True),
    help="Above 1, discourages tokens that came before.",
)
@click.option(
    "--num-beams",
    metavar="N",
    type=click.IntRange(min=1),
    help="Beams to search with, for an encoder-decoder. Default: the model's setting.",
)
@click.option("--seed", metavar="N", type=int, help="Makes sampling repeatable.")
@click.option(
    "--set",
    metavar="NAME=JSON",
    multiple=True,
    help="Override any other setting of generation_config.json. May be repeated.",
)
@load_options
@common_options
def run(
    store: Store, as_json: bool, weights: str | None, max_model_len: int | None, **arguments: Any
) -> None:
    """Run a bundle on text, images or sound, with no compiler.

    Build options such as --dtype select among the cached bundles. With --tp or --pp it starts one process
    for each rank on this machine. Under torchrun it joins the existing process group.
    """
    given = {name: value for name in _GIVEN if (value := arguments.pop(name)) not in (None, ())}
    given |= {"chat": True} if arguments.pop("chat") else {}
    if "set" in given:
        given["set"] = _settings(given["set"])
    if not given.keys() & {"prompt", "images", "audio"}:
        raise UsageError("there is nothing to run the model on", "pass --prompt, --image or --audio")
    load = {**arguments, "cache_dir": str(store.root), "weights": weights, "max_model_len": max_model_len}
    if "WORLD_SIZE" in os.environ or world_size() > 1:
        run_rank(load, given, as_json)
        return
    # Looking up first makes a miss one quick error, before torch is imported or any rank starts.
    recipe, device, key, digest = (arguments.pop(name) for name in ("recipe", "device", "key", "digest"))
    _, manifest = find_pretrained(store, arguments, recipe, device, key, digest)
    load["key"] = manifest.key
    if manifest.recipe.ranks == 1:
        run_rank(load, given, as_json)
    else:
        launch.launch(manifest.recipe.ranks, run_rank, load, given, as_json)


def run_rank(load: dict[str, Any], given: Flags, as_json: bool) -> None:
    """Does one rank's part of a run. Every rank gets the result, and rank 0 prints it."""
    model = api.load(**load)
    answer = runtime_of(model.manifest.task).run(model, given)
    if isinstance(answer, list):
        _print_results(answer, as_json)
    else:
        _print_answer(answer, as_json)


def _print_results(results: list[RunResult], as_json: bool) -> None:
    if as_json:
        fields = [result.fields for result in results]
        print_json(fields[0] if len(fields) == 1 else {"results": fields})
        return
    for result in results:
        if len(results) > 1:
            click.echo(printable(f"{result.input}:"))
        for line in result.lines:
            click.echo(printable(line))


def _print_answer(parts: Iterator["Completion"], as_json: bool) -> None:
    if as_json or world_rank() != 0:
        listed = list(parts)
        if world_rank() == 0:
            print_json(_joined(listed))
    else:
        for part in parts:
            click.echo(part.text, nl=False)
        click.echo()


def _joined(parts: list["Completion"]) -> dict[str, object]:
    """The text and the ids of an answer, and the log-probabilities that were asked for."""
    fields: dict[str, object] = {
        "text": "".join(part.text or "" for part in parts),
        "token_ids": [token for part in parts for token in part.token_ids],
    }
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(parts[0], name) is not None:
            fields[name] = [each and asdict(each) for part in parts for each in getattr(part, name) or ()]
    return fields


def _settings(pairs: tuple[str, ...]) -> dict[str, object]:
    settings = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        try:
            settings[name.replace("-", "_")] = json.loads(_PYTHON_WORDS.get(text, text))
        except ValueError:
            raise UsageError(
                f"--set takes NAME=JSON, not {pair!r}", "write it as in --set 'suppress_tokens=[1, 2]'"
            ) from None
    return settings
