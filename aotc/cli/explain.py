"""`aotc explain`."""

from collections.abc import Iterator

import click

from aotc.api.finding import Explanation, explain_load
from aotc.cache.lookup import Difference
from aotc.cache.manifest import Manifest
from aotc.cache.miss import show
from aotc.cache.query import list_builds
from aotc.cli.common import common_options, print_json
from aotc.cli.options import build_options, describe_recipe, models_option, pin_options, targets_option
from aotc.cli.text import plural, printable, table
from aotc.errors import CacheMiss
from aotc.hf.config import ABSENT
from cache_store import Store

_NEAR_SHOWN = 5


@click.command()
@models_option
@targets_option("Answer for this hardware, not this machine.")
@build_options
@pin_options
@common_options
def explain(
    store: Store,
    as_json: bool,
    recipe: str | None,
    device: str | None,
    key: str | None,
    digest: str | None,
    **flags: object,
) -> None:
    """Show which bundle a load would take, or why none matches.

    Exits with 1 if none matches. Build options such as --dtype select among the cached bundles. Given
    several models or targets, or a recipe that lists them, it checks each.
    """
    answers = [
        explain_load(store, options, recipe, device, key, digest) for options in list_builds(flags, recipe)
    ]
    errors = [answer.error for answer in answers if answer.error]
    if as_json:
        keys = [answer.taken.key for answer in answers if answer.taken]
        lookups = list(map(_record, answers))
        print_json({"cache_dir": str(store.root), "hit": not errors, "keys": keys, "lookups": lookups})
    else:
        click.echo("\n\n".join("\n".join(_lines(answer)) for answer in answers))
    if errors:
        count = f"{len(errors)} of {len(answers)} lookups failed; the first: " if len(answers) > 1 else ""
        raise CacheMiss(count + errors[0].message, errors[0].hint)


def _record(answer: Explanation) -> dict[str, object]:
    query, taken = answer.lookup.query, answer.taken
    return {
        "model": query.identity.name,
        "hardware": [target.name for target in query.hardware],
        "ranks": query.ranks,
        "hit": taken is not None,
        "key": taken.key if taken else None,
        "digest": taken.digest if taken else None,
        "checked": taken.checked if taken else None,
        "error": answer.error.message if answer.error else None,
        "hint": answer.error.hint if answer.error else answer.rebuild,
        "matches": [match.key for match in answer.lookup.matches],
        "refused": [
            {"key": manifest.key, "differences": list(map(_difference, found))}
            for manifest, found in answer.lookup.refused
        ],
    }


def _difference(difference: Difference) -> dict[str, object]:
    return {name: value for name, value in vars(difference).items() if value is not ABSENT}


def _lines(answer: Explanation) -> Iterator[str]:
    lookup, query = answer.lookup, answer.lookup.query
    place = f"{' or '.join(map(str, query.hardware))}, {plural(query.ranks, 'rank')}"
    yield printable(f"{'Hit' if answer.taken else 'Miss'}: {query.identity.name} on {place}")
    for match in lookup.matches[:_NEAR_SHOWN]:
        yield _title("takes" if match is answer.taken else "could take", match)
        if match is answer.taken:
            yield f"    digest {match.digest}"
        if match is answer.taken and answer.rebuild:
            yield "    unchecked: an older aotc built it, and did not compare its artifacts with their steps"
            yield printable(f"    hint: to build it again, run {answer.rebuild}")
    if answer.taken:
        return
    for manifest, found in lookup.refused[:_NEAR_SHOWN]:
        yield _title("refuses", manifest)
        rows = [(each.field, show(each.built), show(each.wanted)) for each in found]
        yield table(("FIELD", "BUILT", "HERE"), rows, indent="    ")
    if len(lookup.refused) > _NEAR_SHOWN:
        yield f"  and {len(lookup.refused) - _NEAR_SHOWN} more, which --json lists"
    yield from (printable(f"  cannot read: {error.message}") for error in lookup.unreadable)


def _title(verb: str, manifest: Manifest) -> str:
    what = f"{manifest.identity.name} for {manifest.target} ({describe_recipe(manifest.recipe)})"
    return printable(f"  {verb} {manifest.key[:12]}: {what}")
