"""`aotc run`."""

import os
from typing import Any

import click

from aotc import api
from aotc.bundle.errors import Error
from aotc.bundle.source import open_model
from aotc.bundle.wanted import find_bundle, one_build, pretrained_request
from aotc.bundle.world import world_rank, world_size
from aotc.cli.common import common_options, print_json
from aotc.cli.options import MODEL_HELP, choice_options, pin_options
from cache_store import Store

_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")


@click.command()
@click.option("--model", metavar="X", required=True, help=MODEL_HELP)
@click.option("--prompt", metavar="TEXT", required=True, help="The text to continue or, with --chat, answer.")
@click.option("--chat", is_flag=True, help="Put the prompt in the model's chat template.")
@click.option("--max-new-tokens", metavar="N", type=click.IntRange(min=1), default=128, show_default=True)
@click.option("--temperature", metavar="T", type=click.FloatRange(min=0), help="Sample. Default: greedy.")
@click.option("--top-k", metavar="K", type=click.IntRange(min=1), help="Sample from the K likeliest tokens.")
@click.option("--top-p", metavar="P", type=click.FloatRange(0, 1, min_open=True), help="Nucleus sampling.")
@click.option("--seed", metavar="N", type=int, help="Makes sampling repeatable.")
@click.option("--weights", metavar="DIR", help="Take the weights from this folder.")
@click.option("--max-model-len", metavar="N", type=click.IntRange(min=1), help="Cap the context length.")
@click.option("--target", metavar="T", help="Take only a bundle that this target runs.")
@choice_options
@pin_options
@common_options
def run(
    store: Store,
    as_json: bool,
    prompt: str,
    chat: bool,
    weights: str | None,
    max_model_len: int | None,
    **arguments: Any,
) -> None:
    """Generate text from a bundle, with no compiler.

    With --tp it starts the ranks on this machine. Under torchrun it joins the group that is there.
    """
    sampling = {name: value for name in _SAMPLING if (value := arguments.pop(name)) is not None}
    job: dict[str, Any] = {"prompt": prompt, "chat": chat, "sampling": sampling, "as_json": as_json}
    load = {**arguments, "cache_dir": str(store.root), "weights": weights, "max_model_len": max_model_len}
    if "WORLD_SIZE" in os.environ or world_size() > 1:
        generate(load=load, **job)
        return
    # Looking up first makes a miss one quick error, before torch is imported or any rank starts.
    key, ranks = _look_up(store, **arguments)
    if ranks == 1:
        generate(load={**load, "key": key}, **job)
        return
    from aotc.cli.launch import launch

    launch(ranks, {"load": {**load, "key": key}, **job}, click.get_current_context().params["verbose"])


def generate(load: dict[str, Any], prompt: str, chat: bool, sampling: dict[str, Any], as_json: bool) -> None:
    """Does one rank's part of a run. Every rank gets the tokens, and rank 0 prints them."""
    model = api.load(**load)
    if not hasattr(model, "stream"):
        raise Error(f"{load['model']} does not generate text", "call it from Python, with aotc.load")
    stream = model.stream(model.encode(prompt, chat=chat), **sampling)
    if as_json or world_rank() != 0:
        token_ids = list(stream)
        if world_rank() == 0:
            print_json({"text": model.decode(token_ids), "token_ids": token_ids})
    else:
        for part in model.text_stream(stream):
            click.echo(part, nl=False)
        click.echo()


def _look_up(
    store: Store,
    recipe: str | None,
    device: str | None,
    key: str | None,
    digest: str | None,
    **flags: Any,
) -> tuple[str, int]:
    choices = one_build(flags, recipe)
    files = open_model(choices["model"])
    request = pretrained_request(files, choices, device, 1, key, digest)
    return find_bundle(store, request, files.spec, recipe).key, request.ranks
