"""`aotc build`."""

from dataclasses import asdict
from typing import Any

import click

from aotc import api
from aotc.cli.common import common_options, print_json
from aotc.cli.options import build_options, describe_recipe, models_option, targets_option, trust_option
from aotc.cli.progress import show_progress
from aotc.cli.text import plural, printable, size
from cache_store import Store


@click.command()
@models_option
@targets_option(
    "The hardware to compile for: x86-64-v2, -v3, -v4, aarch64, sm_NN, cpu or cuda. "
    "May be repeated. Default: this machine."
)
@build_options
@click.option("-j", "--jobs", metavar="N", help="How many compile workers run at once.")
@click.option(
    "--shard", metavar="I/N", help="Split the builds into N parts and do only part I, counting from 1."
)
@click.option(
    "--dump",
    metavar="DIR",
    type=click.Path(file_okay=False),
    help="Write the traced graphs and generated code to this folder.",
)
@click.option(
    "--dry-run", is_flag=True, help="Trace the model and count its pieces, but compile and write nothing."
)
@trust_option
@common_options
def build(store: Store, as_json: bool, **arguments: Any) -> None:
    """Compile a model into the cache. Only its config is needed, not its weights."""
    with show_progress() as progress:
        result = api.build(cache_dir=store.root, progress=progress, **arguments)
    dry_run = arguments["dry_run"]
    if as_json:
        builds = [_record(each) for each in result.builds]
        print_json({**vars(result), "builds": builds, "cache_dir": str(store.root), "dry_run": dry_run})
        return
    for each in result.builds:
        click.echo("\n".join(map(printable, _summary(each, dry_run))))
    verb = "Checked" if dry_run else "Finished"
    count = plural(len(result.builds), "bundle")
    click.echo(printable(f"{verb} {count} in {result.seconds:.1f} s. Cache: {store.root}"))


def _record(build: api.Build) -> dict[str, object]:
    outcome, manifest = build.outcome, build.outcome.manifest
    return {
        "model": build.model,
        "target": build.target.name,
        **asdict(build.recipe),
        "key": manifest.key if manifest else None,
        "digest": manifest.digest if manifest else None,
        "present": build.present,
        "pieces": None if build.present else outcome.pieces,
        "distinct": None if build.present else outcome.distinct,
        "compiled": outcome.compiled,
        "reused": outcome.reused,
        "notes": outcome.notes,
    }


def _summary(build: api.Build, dry_run: bool) -> list[str]:
    outcome, manifest = build.outcome, build.outcome.manifest
    state = "Up to date:" if build.present else "Would build" if dry_run else "Built"
    lines = [f"{state} {build.model} for {build.target} ({describe_recipe(build.recipe)})"]
    if not build.present:
        lines.append(f"  pieces     {outcome.pieces}, of which {outcome.distinct} distinct")
    counts = f"{outcome.compiled} {'to compile' if dry_run else 'compiled'}, {outcome.reused} reused"
    lines.append(f"  artifacts  {counts if build.recipe.level else 'none at -O0'}")
    if manifest:
        lines += [
            f"  size       {size(manifest.stored.bytes)}",
            f"  key        {manifest.key}",
            f"  digest     {manifest.digest}",
        ]
    notes = dict.fromkeys([*outcome.notes, *(manifest.notes if manifest else ())])
    return lines + [f"  note       {note}" for note in notes]
