"""`aotc bench`."""

from typing import Any

import click

from aotc.api.finding import find_pretrained
from aotc.bench.race import PEERS, Load, make_jobs, race, warmed
from aotc.cache.remote_sources import has_remote_code
from aotc.cli.common import common_options, print_json
from aotc.cli.options import build_options, model_option, pin_options, trust_option
from aotc.cli.progress import show_progress
from aotc.cli.text import printable, size, table
from aotc.errors import UsageError
from aotc.families import CAUSAL_LM, task_of
from cache_store import Store

_COUNT = click.IntRange(1)


@click.command()
@model_option
@click.option(
    "--peer",
    "peers",
    type=click.Choice(PEERS),
    multiple=True,
    help="What to compare with. May be repeated. Default: eager and compile.",
)
@click.option("--batch", type=_COUNT, default=1, show_default=True, help="Prompts in each call.")
@click.option("--prompt-tokens", type=_COUNT, default=128, show_default=True, help="Tokens in each prompt.")
@click.option(
    "--max-new-tokens",
    type=_COUNT,
    default=256,
    show_default=True,
    help="Tokens to generate for each prompt.",
)
@click.option(
    "--rounds",
    type=_COUNT,
    default=3,
    show_default=True,
    help="How many times to measure. The median is shown.",
)
@click.option("--random-weights", is_flag=True, help="Use random weights, so that no checkpoint is needed.")
@build_options
@pin_options
@trust_option
@common_options
def bench(store: Store, as_json: bool, trust_remote_code: bool, **flags: Any) -> None:
    """Time a decoder's bundle beside transformers, eager and under torch.compile.

    Build options such as --dtype select among the cached bundles.
    """
    load = Load(flags.pop("batch"), flags.pop("prompt_tokens"), flags.pop("max_new_tokens"))
    peers, rounds, random = flags.pop("peers") or PEERS[:2], flags.pop("rounds"), flags.pop("random_weights")
    recipe, device, key, digest = (flags.pop(name) for name in ("recipe", "device", "key", "digest"))
    model, manifest = find_pretrained(store, flags, recipe, device, key, digest)
    if has_remote_code(manifest) and not trust_remote_code:
        raise UsageError(
            f"the peers of bundle {manifest.key[:12]} would run the model's own code",
            "read that code, then pass --trust-remote-code",
        )
    if manifest.task != task_of(CAUSAL_LM) or manifest.recipe.ranks > 1:
        raise UsageError(
            f"bench times decoders on one rank, and bundle {manifest.key[:12]} is not one",
            "scripts/benchmarks in aotc's repository has other benchmarks",
        )
    jobs = make_jobs(model.spec, store, manifest, peers, random, trust_remote_code)
    # With this, a call that the context would cut short is refused, and is not counted in full.
    jobs["aotc"]["load"]["max_model_len"] = load.prompt + load.new
    with show_progress() as progress:
        progress.stage(f"warming up {', '.join(jobs)}")
        with warmed(jobs, load) as contenders:
            progress.stage("timing")
            rates = race(contenders, load, rounds)
    memory = {name: contender.loaded_bytes for name, contender in contenders.items()}
    if as_json:
        print_json({"key": manifest.key, **vars(load), "tokens_per_second": rates, "loaded_bytes": memory})
        return
    click.echo(
        printable(f"{model.name} on {manifest.target}: batch {load.batch}, {load.prompt} in, {load.new} out")
    )
    rows = [
        (name, f"{rate:.1f}", f"{rates['aotc'] / rate:.2f}", size(memory[name]))
        for name, rate in rates.items()
    ]
    click.echo(table(("", "TOK/S", "AOTC'S SPEED-UP", "MEMORY WHEN LOADED"), rows))
