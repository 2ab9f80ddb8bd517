"""`aotc serve`."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import click

from aotc import api
from aotc.api import launch
from aotc.api.finding import find_pretrained
from aotc.cli.common import common_options
from aotc.cli.options import load_options, model_option
from aotc.errors import UsageError
from aotc.families import family_of
from aotc.platform.world import world_rank, world_size
from aotc.server import limits
from aotc.server.settings import KEY_VARIABLE, Settings, allowed_host, allowed_origin, is_loopback, listen
from cache_store import Store

_LOAD_ONLY = ("weights", "max_model_len", "kv_cache_bytes", "kv_cache_fraction", "prefix_caching")
_GPU_FRACTION = 0.9


@click.command()
@model_option
@click.option("--host", default=Settings.host, metavar="ADDRESS", help="Listen here. Default: 127.0.0.1.")
@click.option(
    "--port",
    default=Settings.port,
    metavar="N",
    type=click.IntRange(0, 65535),
    help="Default: 8000. 0 takes any free port.",
)
@click.option("--api-key", metavar="KEY", help=f"The key that clients must send. Default: ${KEY_VARIABLE}.")
@click.option("--no-api-key", is_flag=True, help="Ask for no key, even where other machines can connect.")
@click.option("--served-model-name", metavar="NAME", help="The model's name in requests. Default: --model.")
@click.option(
    "--allowed-host",
    metavar="HOST",
    multiple=True,
    help="Admit requests for this host name, as a proxy sends. May be repeated.",
)
@click.option(
    "--allowed-origin", metavar="ORIGIN", multiple=True, help="Admit this site's web pages. May be repeated."
)
@click.option(
    "--max-queue",
    default=limits.QUEUE,
    metavar="N",
    type=click.IntRange(min=1),
    help=f"Answer 429 while this many sequences are unfinished. Default: {limits.QUEUE}.",
)
@click.option("--kv-cache-bytes", metavar="N", type=click.IntRange(min=1), help="The size of the KV store.")
@click.option(
    "--kv-cache-fraction",
    metavar="F",
    type=click.FloatRange(0, 1, min_open=True),
    help=f"The KV store's share of the free memory. Default on a GPU: {_GPU_FRACTION}.",
)
@click.option(
    "--prefix-caching/--no-prefix-caching",
    default=None,
    help="Reuse the start of earlier prompts. Default: on.",
)
@load_options
@common_options
def serve(store: Store, as_json: bool, lora: str | None, **arguments: Any) -> None:
    """Serve a bundle over HTTP with OpenAI's API, with no compiler.

    Build options such as --dtype select among the cached bundles. With --tp or --pp it starts one process
    for each rank on this machine. Under torchrun it joins the existing process group, and rank 0 listens.
    """
    if as_json:
        raise UsageError("aotc serve prints a log, and no result for --json", "leave it out")
    host = arguments.pop("host")
    key = _key(arguments.pop("api_key"), arguments.pop("no_api_key"), host)
    settings = Settings(
        arguments.pop("served_model_name") or arguments["model"],
        host,
        arguments.pop("port"),
        tuple(map(allowed_host, arguments.pop("allowed_host"))),
        tuple(map(allowed_origin, arguments.pop("allowed_origin"))),
        arguments.pop("max_queue"),
    )
    load = {name: value for name in _LOAD_ONLY if (value := arguments.pop(name)) is not None}
    load |= {**arguments, "cache_dir": str(store.root)}
    if world_rank() == 0:
        listen(settings.host, settings.port).close()
    # Looking up first makes a miss one quick error, before torch is imported or any rank starts.
    recipe, device, bundle, digest = (arguments.pop(name) for name in ("recipe", "device", "key", "digest"))
    _, manifest = find_pretrained(store, arguments, recipe, device, bundle, digest, world_size())
    takes = family_of(manifest.task).options
    if lora and "lora_rank" not in takes:
        raise UsageError(f"--lora is for decoders, and this model's task is {manifest.task}", "leave it out")
    if manifest.target.device != "cpu" and "kv_cache_bytes" in takes and "kv_cache_bytes" not in load:
        load.setdefault("kv_cache_fraction", _GPU_FRACTION)
    load["key"] = manifest.key
    # Ranks get the key from their environment, which other users cannot read.
    os.environ[KEY_VARIABLE] = key
    if "WORLD_SIZE" in os.environ or manifest.recipe.ranks == 1:
        serve_rank(load, lora, asdict(settings))
        return
    # The launcher passes a signal on to the ranks, waits for them, and then raises this.
    with suppress(KeyboardInterrupt):
        launch.launch(manifest.recipe.ranks, serve_rank, load, lora, asdict(settings))


def serve_rank(load: dict[str, Any], lora: str | None, stated: dict[str, Any]) -> None:
    """Does one rank's part of serving. Rank 0 has its port before it reads the weights."""
    settings = replace(Settings(**stated), key=os.environ.pop(KEY_VARIABLE, None) or None)
    listener = listen(settings.host, settings.port) if world_rank() == 0 else None
    model = api.load(**load)
    if lora:
        model.load_lora(lora)
    from aotc.server import process

    if listener is None:
        process.serve_as_follower(model)
    else:
        process.serve(model, settings, listener)


def _key(given: str | None, refused: bool, host: str) -> str:
    """The key that clients must send, which is empty if they need none."""
    if refused:
        if given is not None:
            raise UsageError("both --api-key and --no-api-key are given", "pass one of them")
        return ""
    stated = os.environ.get(KEY_VARIABLE) if given is None else given
    # A secret that was read from a file often ends in a newline.
    key = (stated or "").strip()
    if stated is not None and not (key and key.isascii() and key.isprintable()):
        raise UsageError(
            f"{KEY_VARIABLE if given is None else '--api-key'} is empty, or is not printable ASCII",
            "give a key, or pass --no-api-key to ask for none",
        )
    if not key and not is_loopback(host):
        raise UsageError(
            f"other machines can connect to {host or 'every address'}, so the server needs a key",
            f"set {KEY_VARIABLE} or pass --api-key, or pass --no-api-key to serve anyone who can connect",
        )
    return key
