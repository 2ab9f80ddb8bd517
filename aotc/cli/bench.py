"""`aotc bench`."""

from collections.abc import Sequence
from typing import Any

import click

from aotc.api.finding import find_pretrained
from aotc.bench.race import PEERS, Job, Load, make_jobs, race, warmed
from aotc.cache.manifest import Manifest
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
@click.option(
    "--limits",
    is_flag=True,
    help="In place of peers, set steps, sampling, prompts and starts beside what the machine allows.",
)
@click.option(
    "--batch",
    "batches",
    type=_COUNT,
    multiple=True,
    help="Prompts in each call. Default: 1. With --limits it may be repeated, and is 1, 8 and 32.",
)
@click.option(
    "--prompt-tokens",
    "lengths",
    type=_COUNT,
    multiple=True,
    help="Tokens in each prompt. Default: 128. With --limits it may be repeated, and is 128 and 2048.",
)
@click.option("--max-new-tokens", type=_COUNT, help="Tokens to generate for each prompt. Default: 256.")
@click.option(
    "--rounds",
    type=_COUNT,
    default=3,
    show_default=True,
    help="How many times to measure. The median is shown, or with --limits the best.",
)
@click.option("--random-weights", is_flag=True, help="Use random weights, so that no checkpoint is needed.")
@build_options
@pin_options
@trust_option
@common_options
def bench(
    store: Store,
    as_json: bool,
    trust_remote_code: bool,
    peers: tuple[str, ...],
    limits: bool,
    batches: tuple[int, ...],
    lengths: tuple[int, ...],
    max_new_tokens: int | None,
    rounds: int,
    random_weights: bool,
    **flags: Any,
) -> None:
    """Time a decoder's bundle beside transformers, eager and under torch.compile, or beside its limits.

    Build options such as --dtype select among the cached bundles.
    """
    if limits and (peers or max_new_tokens):
        raise UsageError("--limits has no peers, and sets its own number of new tokens", "leave those out")
    if not limits and max(len(batches), len(lengths)) > 1:
        raise UsageError("peers race at one --batch and one --prompt-tokens", "add --limits to time several")
    recipe, device, key, digest = (flags.pop(name) for name in ("recipe", "device", "key", "digest"))
    model, manifest = find_pretrained(store, flags, recipe, device, key, digest)
    if has_remote_code(manifest) and not trust_remote_code and not limits:
        raise UsageError(
            f"the peers of bundle {manifest.key[:12]} would run the model's own code",
            "read that code, then pass --trust-remote-code",
        )
    if manifest.task != task_of(CAUSAL_LM) or manifest.recipe.ranks > 1:
        raise UsageError(
            f"bench times decoders on one rank, and bundle {manifest.key[:12]} is not one",
            "scripts/benchmarks in aotc's repository has other benchmarks",
        )
    title = printable(f"{model.name} on {manifest.target}")
    jobs = make_jobs(model.spec, store, manifest, peers or PEERS[:2], random_weights, trust_remote_code)
    if limits:
        _beside_limits(title, store, manifest, jobs["aotc"], batches, lengths, rounds, as_json)
    else:
        load = Load((*batches, 1)[0], (*lengths, 128)[0], max_new_tokens or 256)
        _race(title, jobs, load, rounds, as_json)


def _race(title: str, jobs: dict[str, Job], load: Load, rounds: int, as_json: bool) -> None:
    # With this, a call that the context would cut short is refused, and is not counted in full.
    jobs["aotc"]["load"]["max_model_len"] = load.prompt + load.new
    with show_progress() as progress:
        progress.stage(f"warming up {', '.join(jobs)}")
        with warmed(jobs, load) as contenders:
            progress.stage("timing")
            rates = race(contenders, load, rounds)
    memory = {name: contender.loaded_bytes for name, contender in contenders.items()}
    if as_json:
        key = jobs["aotc"]["load"]["key"]
        print_json({"key": key, **vars(load), "tokens_per_second": rates, "loaded_bytes": memory})
        return
    click.echo(f"{title}: batch {load.batch}, {load.prompt} in, {load.new} out")
    rows = [
        (name, f"{rate:.1f}", f"{rates['aotc'] / rate:.2f}", size(memory[name]))
        for name, rate in rates.items()
    ]
    click.echo(table(("", "TOK/S", "AOTC'S SPEED-UP", "MEMORY WHEN LOADED"), rows))


def _beside_limits(
    title: str,
    store: Store,
    manifest: Manifest,
    job: Job,
    batches: Sequence[int],
    lengths: Sequence[int],
    rounds: int,
    as_json: bool,
) -> None:
    from aotc.bench.shares import HEADER
    from aotc.bench.survey import survey

    with show_progress() as progress:
        shares, not_measured = survey(job, store, manifest, batches or (1, 8, 32), lengths, rounds, progress)
    if as_json:
        rows = [share._asdict() for share in shares]
        print_json({"key": manifest.key, "rows": rows, "not_measured": not_measured})
        return
    click.echo(title)
    click.echo(table([name.upper() for name in HEADER], [share.cells() for share in shares]))
    for name, reason in not_measured.items():
        click.echo(printable(f"The {name} was not measured: {reason}."))
