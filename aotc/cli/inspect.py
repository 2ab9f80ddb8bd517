"""`aotc inspect`."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

import click

from aotc.cache.checks import GRAPH, NOT_CHECKED, RUN, Check, artifact_checks
from aotc.cache.location import open_store
from aotc.cache.manifest import Manifest, rank_programs, read_manifest, read_program, scan_manifests
from aotc.cache.miss import rebuild_command
from aotc.cli import completion
from aotc.cli.common import common_options, print_json, warn
from aotc.cli.contents import CodeFile, ProgramContents, program_contents, ranges
from aotc.cli.options import describe_recipe
from aotc.cli.text import plural, printable, size, table
from aotc.errors import Error
from aotc.hf.quantized.config import method_of
from cache_store import Store

_MODULES_SHOWN = 6
_CHECKS = {RUN: "run beside its steps", GRAPH: "graph run on the CPU", NOT_CHECKED: "unchecked"}


@click.command()
@click.argument("what", metavar="[cache|DIR|KEY]", required=False, shell_complete=completion.keys_or_files)
@common_options
def inspect(store: Store, as_json: bool, what: str | None) -> None:
    """List the cache's bundles, or show how one of them was compiled.

    The word `cache` means ./cache if that folder is an aotc cache and --cache-dir is not given, and otherwise
    the usual cache.
    """
    named = open_store(what)
    if what == "cache" and click.get_current_context().params["cache_dir"]:
        _show_cache(store, as_json)
    elif what and named.is_cache():
        _show_cache(named, as_json)
    elif not what or what == "cache":
        _show_cache(store, as_json)
    elif re.fullmatch(r"[0-9a-fA-F]+", what.strip()):
        _show_bundle(store, read_manifest(store, store.resolve(what)), as_json)
    elif os.path.isdir(named.root):
        raise Error(f"{named.root} is not an aotc cache", "name the folder that was given to --cache-dir")
    else:
        raise Error(f"{what} is neither a folder nor a key", f"`{store.command('inspect')}` lists the keys")


def _record(manifest: Manifest) -> dict[str, object]:
    return {
        "key": manifest.key,
        "digest": manifest.digest,
        "model": manifest.identity.name,
        "target": manifest.target.name,
        **asdict(manifest.recipe),
        "checkpoint_format": method_of(manifest.identity.given),
        "task": manifest.task,
        "artifacts": len(manifest.artifacts),
        "bytes": manifest.stored.bytes,
        "versions": manifest.versions,
        "requires": manifest.requires,
        "checked": manifest.checked,
        "notes": manifest.notes,
    }


def _show_cache(store: Store, as_json: bool) -> None:
    manifests, unreadable = scan_manifests(store)
    manifests.sort(key=lambda each: (each.identity.name, each.target.name, each.recipe.ranks))
    # Bundles share objects, so their sizes add up to more than this.
    total = sum({name: file.size for each in manifests for name, file in each.stored.files.items()}.values())
    for error in unreadable:
        warn(error.message)
    if as_json:
        listing = {"cache_dir": str(store.root), "bundles": list(map(_record, manifests)), "bytes": total}
        print_json({**listing, "unreadable": [error.message for error in unreadable]})
        return
    click.echo(printable(f"Cache: {store.root}"))
    if not manifests:
        click.echo("No bundles. `aotc build --model X` makes one.")
        return
    header = ("KEY", "MODEL", "TARGET", "DTYPE", "TP", "PP", "LEVEL", "BATCH SIZES", "TORCH", "SIZE")
    click.echo(table(header, map(_row, manifests)))
    summary = f"{plural(len(manifests), 'bundle')}, {size(total)}."
    click.echo(printable(f"{summary} `{store.command('inspect', 'KEY')}` shows one."))
    for manifest in manifests:
        if not manifest.checked:
            click.echo(printable(f"{manifest.key[:12]} is {_unchecked(store, manifest)}"))


def _unchecked(store: Store, manifest: Manifest) -> str:
    # A manifest holds no path, so a local model is named by its folder alone.
    model = manifest.identity.name if manifest.identity.kind == "transformers" else ""
    return (
        f"unchecked, as an older aotc built it. To build it again: {rebuild_command(store, manifest, model)}"
    )


def _row(manifest: Manifest) -> tuple[object, ...]:
    recipe = manifest.recipe
    return (
        manifest.key[:12],
        manifest.identity.name,
        manifest.target,
        "+".join(filter(None, (recipe.dtype, recipe.quantize, method_of(manifest.identity.given)))),
        recipe.tp,
        recipe.pp,
        f"O{recipe.level}",
        ",".join(map(str, recipe.batch_sizes)),
        manifest.versions.get("torch", ""),
        size(manifest.stored.bytes),
    )


def _show_bundle(store: Store, manifest: Manifest, as_json: bool) -> None:
    ranks = [
        {
            name: program_contents(manifest, read_program(store, manifest, rank, name))
            for name in rank_programs(manifest, rank)
        }
        for rank in range(manifest.recipe.ranks)
    ]
    if as_json:
        details = [{"rank": rank, "programs": programs} for rank, programs in enumerate(ranks)]
        print_json({"cache_dir": str(store.root), "bundles": [{**_record(manifest), "ranks": details}]})
        return
    click.echo(table((), _facts(store, manifest)))
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, programs in enumerate(ranks):
        for name, contents in programs.items():
            alike.setdefault((name, "\n".join(_program_lines(contents))), []).append(rank)
    for (name, text), numbers in alike.items():
        noun = "Ranks" if len(numbers) > 1 else "Rank"
        click.echo(f"\n{noun} {ranges(numbers)}, program {printable(name)}\n{text}")


def _facts(store: Store, manifest: Manifest) -> Iterator[tuple[str, object]]:
    yield "model", f"{manifest.identity.name} ({manifest.task})"
    yield "cache", store.root
    yield "key", manifest.key
    yield "digest", manifest.digest
    yield "target", manifest.target
    yield "recipe", describe_recipe(manifest.recipe)
    if method := method_of(manifest.identity.given):
        yield "checkpoint", f"quantized with {method}"
    yield "built with", ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    if manifest.requires:
        yield "needs", ", ".join(f"{name} {version} or later" for name, version in manifest.requires.items())
    yield "size", f"{size(manifest.stored.bytes)}, {plural(len(manifest.artifacts), 'artifact')}"
    if not manifest.checked:
        yield "checks", _unchecked(store, manifest)
    elif counts := Counter(check.how for check in artifact_checks(manifest).values()):
        yield "checks", "; ".join(f"{_CHECKS.get(how, how)}: {count}" for how, count in counts.items())
    yield from (("note", note) for note in manifest.notes)


def _program_lines(contents: ProgramContents) -> Iterator[str]:
    yield f"  {plural(contents['weights'], 'weight')}, {plural(contents['setup_steps'], 'setup step')}"
    yield from (f"  takes {printable(contract)}" for contract in contents["variants"])
    for piece in contents["pieces"]:
        yield f"  piece {piece['piece'][:12]}: {plural(piece['ops'], 'op')}, {plural(piece['calls'], 'call')}"
        rows = _module_rows(piece["modules"])
        rows += [("artifact", f"{_sizes(each['sizes'])}, {_artifact(each)}") for each in piece["artifacts"]]
        if piece["rejected"]:
            rows.append(
                ("no code", f"torch's kernels run it, as its code failed its check: {piece['rejected']}")
            )
        yield from _indented(rows)
    for cut in contents["cuts"]:
        yield f"  cut {printable(cut['op'])}: {plural(cut['count'], 'call')}"
        reason = [("reason", cut["reason"])] if cut["reason"] else []
        yield from _indented(reason + _module_rows(cut["modules"]))
    yield from (
        f"  kernel {printable(each['kernel'])}: {printable(_artifact(each))}" for each in contents["kernels"]
    )


def _artifact(artifact: CodeFile) -> str:
    check = Check.of(artifact["check"])
    text = f"{size(artifact['bytes'])}, {_CHECKS.get(check.how, check.how)}"
    text += f" ({check.why})" if check.why else ""
    return f"{text}, with safer settings, as the first code failed: {check.safer}" if check.safer else text


def _indented(rows: list[tuple[str, str]]) -> Iterator[str]:
    return (f"    {label:<9} {printable(text)}" for label, text in rows)


def _module_rows(modules: list[str]) -> list[tuple[str, str]]:
    hidden = len(modules) - _MODULES_SHOWN
    shown = [*modules[:_MODULES_SHOWN], f"and {hidden} more, which --json lists"] if hidden > 1 else modules
    return [("" if number else "modules", module) for number, module in enumerate(shown)]


def _sizes(sizes: dict[str, int]) -> str:
    return " ".join(f"{symbol}={value}" for symbol, value in sizes.items()) or "dynamic"
